"""A run's identity: a digest of all that decides its numbers."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable
from typing import Any

from patchlens.contracts.adapter import Family
from patchlens.contracts.method import Method
from patchlens.contracts.metric import Metric
from patchlens.contracts.options import Plugin
from patchlens.contracts.standing import StandingEdit
from patchlens.contracts.task import Example, Task
from patchlens.host.identity import Unknowable, modules
from patchlens.host.identity.code import Code
from patchlens.host.identity.files import cache_folder, contents, digest_files
from patchlens.host.identity.options import CodeAndFiles
from patchlens.host.progress import say

__all__ = ["UNKNOWABLE", "cache_folder", "code_of", "digest_files", "fingerprint"]

UNKNOWABLE = object()  # Among the parts of an identity, it stands for something that cannot be known.


def fingerprint(parts: object, metrics: Iterable[Metric], *, quiet: bool = False) -> str | None:
    """The digest of plugins, their code and options, and plain data. It covers each metric that they may use.

    It is None if any of that cannot be known.
    """
    identity = _Identity()
    try:
        text = identity.text(parts)
        used = [metric for metric in metrics if identity.may_use(metric, text)]
        text += identity.text(sorted(used, key=lambda metric: metric.name))
    except Exception as error:  # A user's objects can fail in any way when they are looked into.
        reason = str(error) if isinstance(error, Unknowable) else f"identifying it raised {error!r}"
        if reason and not quiet:
            say(f"This run is stored, but will not be returned or resumed: {reason}.")
        return None
    return hashlib.sha256(text.encode()).hexdigest()


def code_of(thing: object) -> CodeAndFiles:
    """A walk that takes the packages of a plugin's class or a metric for its own code, even if they are installed."""
    if isinstance(thing, Metric):
        homes = [getattr(thing.compute, "func", thing.compute)]  # It may be a `partial`.
    else:
        homes = [cls for cls in getattr(thing, "__mro__", ()) if issubclass(cls, Plugin)]
    return CodeAndFiles({modules.top(home.__module__) for home in homes})


class _Identity:
    def __init__(self) -> None:
        self._strings: set[str] = set()  # In the plugins' code.
        self._has_own_method = False

    def text(self, parts: object) -> str:
        try:
            return json.dumps(parts, default=self._plain)
        except TypeError:  # JSON has no form for some key.
            return json.dumps(_with_plain_keys(parts), default=lambda value: _with_plain_keys(self._plain(value)))

    def may_use(self, metric: Metric, text: str) -> bool:
        """Built-in methods spell a metric's name out, or take it from an option. Others may compute the name."""
        return self._has_own_method or metric.name in self._strings or json.dumps(metric.name) in text

    def _plain(self, value: Any) -> object:
        if value is UNKNOWABLE:
            raise Unknowable
        if type(value) in (Example, Family):
            return vars(value)
        if isinstance(value, Plugin):
            return self._plugin(value)
        if isinstance(value, Metric):
            code = code_of(value)
            described = code.describe(vars(value)), code.finish()
            code.refresh_modules_in_texts()
            _check_reads(code, None, ())
            return described, code.mentioned_files(value.name)
        return self._other(value)

    def _other(self, value: object) -> object:
        code = CodeAndFiles(())
        return code.describe_option(value, names_files=lambda text: False), code.finish()

    def _plugin(self, plugin: Plugin) -> object:
        cls, code = type(plugin), code_of(type(plugin))
        described = [plugin.name, code.describe(cls), code.finish()]
        if modules.is_built_in(cls.__module__):
            described += [(name, _built_in_option(getattr(plugin, name))) for name in cls.model_fields]
        else:
            described += self._own(plugin, code)
        self._strings |= code.strings
        return described

    def _own(self, plugin: Plugin, code: CodeAndFiles) -> list[object]:
        """The state and options of a plugin that did not come with patchlens."""
        private = {name: value for name, value in (plugin.__pydantic_private__ or {}).items() if name != "_prepared"}
        described = [code.describe(private)]
        safe_to_read = set()
        for name, value in {**vars(plugin), **(plugin.__pydantic_extra__ or {})}.items():
            if isinstance(value, Task):
                described.append((name, value, _examples(value)))
                continue
            if name == "edits" and isinstance(plugin, Method):  # Plugins in their own right.
                described.append((name, value))
                continue
            is_read = any(read.option == name for _, read in code.reads)
            files_before = code.files_found
            described.append((name, code.describe_option(value, names_files=bool if is_read else _has_a_word)))
            if name in type(plugin).model_fields and (code.files_found > files_before or _is_empty(value)):
                safe_to_read.add(name)
        described.append(code.finish())  # An option may have brought more code.
        code.refresh_modules_in_texts()
        # What a task reads shows in its examples. A model source answers for its reads, and a trainer for its folder.
        if isinstance(plugin, Method | StandingEdit):
            self._has_own_method |= getattr(plugin, "needs_model", True)
            _check_reads(code, type(plugin), safe_to_read)
            described.append(code.mentioned_files(plugin.name))
        elif isinstance(plugin, Task) and type(plugin).reference is not Task.reference:
            described.append(_examples(plugin, of_reference=True))
        return described


def _with_plain_keys(value: object) -> object:
    if isinstance(value, dict):
        return {"items": [_with_plain_keys(item) for item in value.items()]}
    return [_with_plain_keys(item) for item in value] if isinstance(value, list | tuple) else value


def _built_in_option(value: object) -> object:
    """Built-ins give the type `Path` to what they read, so the text within their rows need not be looked up."""
    if isinstance(value, Task):
        return value, _examples(value)
    if isinstance(value, str) and os.path.isfile(os.path.expanduser(value.replace("\0", ""))):
        return value, contents(value)
    return value


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _has_a_word(text: str) -> bool:
    """An option such as "." or "/" is far more often a separator than a folder."""
    return any(map(str.isalnum, text))


def _examples(task: Task, of_reference: bool = False) -> list[Example]:
    try:
        return list((task.reference() if of_reference else task).examples())
    except Exception:  # If the run needs them, it will meet the same error and report it.
        raise Unknowable from None


def _check_reads(code: Code, plugin: type | None, options: Collection[str]) -> None:
    """Refuse code that reads anything but the files and folders that its `options` name."""
    classes = [cls.__qualname__ for cls in plugin.__mro__] if plugin else []
    for function, read in code.reads:
        if read.option not in options or function.co_qualname.rpartition(".")[0] not in classes:
            raise Unknowable(
                f"`{read.name}` in line {read.line} of {function.co_filename} reads something that no option names. "
                "Read it at import, or straight from an option, as in `open(self.path)`"
            )
