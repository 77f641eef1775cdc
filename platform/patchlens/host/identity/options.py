"""Options and code, with the contents of the files and folders that they name at any depth."""

import sys
from collections.abc import Callable, Collection
from pathlib import Path

from patchlens.host.identity import mentions, modules
from patchlens.host.identity.code import Code
from patchlens.host.identity.files import contents
from patchlens.host.identity.syntax import IMPORTERS


class CodeAndFiles(Code):
    """What an option names is described with it. What any other text or path names is left to `mentioned_files`."""

    def __init__(self, packages: Collection[str]) -> None:
        super().__init__(packages)
        self.files_found = 0
        self._texts: set[str] = set()  # Among all values so far, with the paths.
        self._in_options: set[Path] = set()
        self._names_files: Callable[[str], bool] | None = None  # Set while an option is described.

    def describe_option(self, value: object, names_files: Callable[[str], bool]) -> object:
        """Every `Path` in it is looked up, and so is each text that `names_files` accepts."""
        self._names_files = names_files
        try:
            return self.describe(value)
        finally:
            self._names_files = None

    def mentioned_files(self, plugin_name: str) -> object:
        """The state of all that the code's texts and values could name, and that no option has accounted for."""
        files = [source.file for source in self.sources if not modules.is_built_in(source.name)]
        if not files:
            return []
        texts = self.constants | (self._texts - {plugin_name})  # A folder of results often has the plugin's name.
        paths = mentions.mentioned(texts, files, climbs=bool(self.names & mentions.CLIMBING))
        new = [path for path in paths if self._in_options.isdisjoint([path, *path.parents])]
        here = Path.cwd()  # A project keeps its runs when it is moved.
        named = {(path.relative_to(here) if path.is_relative_to(here) else path).as_posix(): path for path in new}
        return [(name, mentions.state(named[name])) for name in sorted(named)]

    def refresh_modules_in_texts(self) -> None:
        """Code that imports by a name which is in a variable gets the module as it is written, too."""
        if not self.names.isdisjoint(IMPORTERS):
            names = (self.constants | self._texts) & sys.modules.keys()
            found = [modules.Source.find(name) for name in sorted(names) if not modules.is_library(name, self.packages)]
            modules.refresh(filter(None, found), spared=modules.closure(self.sources, self.packages, lazy=False))

    def describe_text(self, text: str) -> object:
        self._texts.add(text)
        held = self._look_up(text) if self._names_files and self._names_files(text) else None
        return text if held is None else {"text": text, "holds": held}

    def describe_path(self, path: str) -> object:
        self._texts.add(path)
        return {"path": path, "holds": self._look_up(path) if self._names_files else None}

    def _look_up(self, name: str) -> object:
        held = contents(name)
        if held is not None:
            self.files_found += 1
            self._in_options.add(Path(name).expanduser().resolve())
        return held
