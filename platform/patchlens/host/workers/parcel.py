"""What a driver sends to its Ray workers, so that they run the very code that the run's identity describes.

Loose plugins travel as they are in memory. Installed ones are loaded by each worker, and compared with the driver's.
"""

import io
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

from pydantic import BaseModel
from ray import cloudpickle

from patchlens.contracts.method import Method
from patchlens.contracts.metric import Metric
from patchlens.contracts.task import Task
from patchlens.engine.scheduling.executor import NUMERICS
from patchlens.errors import PatchlensError
from patchlens.host.discovery.registry import Registry
from patchlens.host.identity import modules
from patchlens.host.identity.fingerprint import code_of, fingerprint
from patchlens.host.identity.modules import Source
from patchlens.host.running.job import Job
from patchlens.host.running.loading import ModelRequest

_CACHED = type(lru_cache(len))
# A worker's installed plugins as it first found them, before any run filled their caches. By kind and name.
_first_found: dict[tuple[str, str], str | None] = {}


@dataclass(frozen=True)
class WantedModel:
    target: str
    options: dict[str, Any]
    device: str | None
    files: str | None  # A digest of the weights, tokenizer and families.
    source: str | None  # A digest of the model source, if it is not built in.


@dataclass(frozen=True)
class Parcel:
    method: Method
    task: Task | None
    model: WantedModel | None
    loose: list[Any]
    helpers: dict[str, ModuleType]  # That the loose plugins import within their functions.
    installed: dict[tuple[str, str], str | None]  # The digest of each that the run may use, by kind and name.
    numerics: int
    stayed: dict[str, str | None] = field(default_factory=dict)  # The digest of each module that could not travel.


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """A function under `functools.cache` would travel as a name, which a worker would look up on its own disk."""
        is_cached = type(value) is _CACHED
        if is_cached and not modules.is_library(value.__module__) and not modules.is_built_in(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def pack(job: Job, registry: Registry) -> bytes:
    used = [type(part) for part in (job.method, job.task, job.request and job.request.source) if part]
    entries = {(kind, name): entry for kind, named in registry.entries.items() for name, entry in named.items()}
    loose = [entry.plugin for entry in entries.values() if entry.loose]
    installed = {
        key: entry.plugin
        for key, entry in entries.items()
        if not entry.loose and (entry.plugin in used or isinstance(entry.plugin, Metric))
    }
    travelling, helpers = _own_modules([*loose, *(cls for cls in used if cls not in installed.values())])
    digests = {key: _digest(plugin) for key, plugin in installed.items()}
    parcel = Parcel(job.method, job.task, _wanted(job.request), loose, helpers, digests, NUMERICS)
    _build([*loose, *job.method.tables, *(value for module in travelling for value in vars(module).values())])
    with suppress(PatchlensError):
        return _dump(parcel, travelling)
    # A whole package may hold something that cannot travel. The workers then import the packages themselves.
    files = {module for module in travelling if not module.__package__}
    stayed = {module.__name__: _module_digest(module.__name__) for module in travelling - files}
    helpers = {name: module for name, module in helpers.items() if module in files}
    return _dump(replace(parcel, helpers=helpers, stayed=stayed), files)


def _dump(parcel: Parcel, travelling: set[ModuleType]) -> bytes:
    payload = io.BytesIO()
    for module in travelling:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(payload).dump(parcel)
    except Exception as error:
        raise PatchlensError(f"The plugins could not be sent to Ray's workers: {error}") from error
    finally:
        for module in travelling:
            cloudpickle.unregister_pickle_by_value(module)
    return payload.getvalue()


def unpack(payload: bytes) -> tuple[Parcel, Registry]:
    try:
        parcel: Parcel = cloudpickle.loads(payload)
        for name in parcel.stayed:
            import_module(name)
    except ModuleNotFoundError as error:
        raise PatchlensError(f"A worker cannot import {error.name}. Install it on every machine.") from None
    sys.modules.update(parcel.helpers)
    registry = Registry(parcel.loose)
    if parcel.numerics != NUMERICS:
        raise PatchlensError("A worker has another version of patchlens. Install the same one on every machine.")
    for name, digest in parcel.stayed.items():
        if ("module", name) not in _first_found:
            _first_found["module", name] = _module_digest(name)
        if _first_found["module", name] != digest:
            raise PatchlensError(f"A worker's copy of the module {name} differs from the driver's, in text or globals.")
    for (kind, name), digest in parcel.installed.items():
        if (kind, name) not in _first_found and name in registry.all(kind):
            _first_found[kind, name] = _digest(registry.get(kind, name))
        if digest and _first_found.get((kind, name)) != digest:
            raise PatchlensError(
                f"A worker's {kind} {name!r} differs from the driver's. Install the same packages on every machine, "
                "and start again after editing one. Workers do not see a global that the program has set."
            )
    return parcel, registry


def files_of(request: ModelRequest) -> str | None:
    """A digest of what a model's name resolves to on this machine."""
    return fingerprint({key: value for key, value in request.resolve().items() if key != "source"}, (), quiet=True)


def _wanted(request: ModelRequest | None) -> WantedModel | None:
    if request is None:
        return None
    if not isinstance(request.target, str):
        raise PatchlensError("Ray workers load the model themselves. Name it, and do not pass a loaded one.")
    target = os.path.abspath(request.target) if os.path.isdir(request.target) else request.target
    return WantedModel(target, request.options, request.device, files_of(request), request.resolve().get("source"))


def _build(values: list[Any]) -> None:
    """Pydantic builds a class when it is first used. One that is sent unbuilt would wreck a worker's built copy."""
    for value in values:
        if isinstance(value, type) and issubclass(value, BaseModel) and value is not BaseModel:
            value.model_rebuild(raise_errors=False)


def _module_digest(name: str) -> str | None:
    """The text of a module, and the data among its globals."""
    names = vars(import_module(name))
    source = Source.of(names)
    data = {
        key: _digest(value)
        for key, value in sorted(names.items())
        if not (key.startswith("__") or callable(value) or isinstance(value, ModuleType))
    }
    return fingerprint([source and source.outline().digest, data], ())


def _digest(thing: object) -> str | None:
    code = code_of(thing)
    try:
        return fingerprint([code.describe(thing), code.finish()], ())
    except Exception:  # As in `fingerprint`.
        return None


def _own_modules(plugins: list[Any]) -> tuple[set[ModuleType], dict[str, ModuleType]]:
    """The modules of some plugins that a worker may not have, and those among them that functions import."""
    found: set[Source] = set()
    lazy: set[str] = set()
    for plugin in plugins:
        code = code_of(plugin)
        with suppress(Exception):  # The run then has no identity to keep to.
            code.describe(plugin)
            code.finish()
        home = sys.modules.get(getattr(plugin, "compute", plugin).__module__)
        if home and (source := Source.of(vars(home))):
            found.add(source)
        found |= code.sources
        lazy |= code.lazy_imports
    own = [source for source in found if not modules.is_built_in(source.name)]
    names = lazy | {source.name for source in modules.closure(own, ()) if not modules.is_library(source.name)}
    loaded = {name: sys.modules[name] for name in names if name in sys.modules and not modules.is_built_in(name)}
    return set(loaded.values()), {name: module for name, module in loaded.items() if name in lazy}
