"""Options, with the contents of the files and folders that they name at any depth."""

from collections.abc import Callable, Collection

from patchlens.host.identity.code import Code
from patchlens.host.identity.files import contents


class CodeAndFiles(Code):
    """Outside an option, as in a module's globals, a path is only a name."""

    def __init__(self, packages: Collection[str]) -> None:
        super().__init__(packages)
        self.files_found = 0
        self._names_files: Callable[[str], bool] | None = None  # Set while an option is described.

    def describe_option(self, value: object, names_files: Callable[[str], bool]) -> object:
        """Every `Path` in it is looked up, and so is each text that `names_files` accepts."""
        self._names_files = names_files
        try:
            return self.describe(value)
        finally:
            self._names_files = None

    def describe_text(self, text: str) -> object:
        held = self._look_up(text) if self._names_files and self._names_files(text) else None
        return text if held is None else {"text": text, "holds": held}

    def describe_path(self, path: str) -> object:
        return {"path": path, "holds": self._look_up(path) if self._names_files else None}

    def _look_up(self, name: str) -> object:
        held = contents(name)
        self.files_found += held is not None
        return held
