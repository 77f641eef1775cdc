"""A user's file as text."""

from pathlib import Path

from patchlens import PatchlensError


def read_text(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise PatchlensError(
            f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8 (CSV UTF-8)."
        ) from None
    except OSError as error:
        raise PatchlensError(f"Could not read {path}: {error.strerror}.") from None
