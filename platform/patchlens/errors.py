"""The error that users see, and how it suggests a fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class PatchlensError(Exception):
    """Input that cannot be used. The message names the cause and, where there is one, the way round it."""


def unknown(kind: str, name: object, known: Iterable[str]) -> PatchlensError:
    """The error for a name that is not among `known`, with the nearest one."""
    names = sorted(known)
    nearest = get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return PatchlensError(f"Unknown {kind} {name!r}.{hint} Known: {listed or 'none'}.")
