"""Edits that a user can type, and that stand throughout any method's run."""

from __future__ import annotations

import shlex
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainSerializer, PrivateAttr

from patchlens.contracts.inputs import Components
from patchlens.contracts.options import Plugin, Resolved, option, required
from patchlens.errors import PatchlensError

if TYPE_CHECKING:
    from patchlens import Context, Edit, Model, Prompt


class StandingEdit(Plugin):
    """A kind of edit. It is typed as its name, its places and any options: `scale 9.6,10.0 by=2 at=all`."""

    places: Components = required("`9.6,mlp_out:3`, or a query of places.")
    at: str = option("last", "Where: last, all, an index or a span. For `generate` also prompt or generated.")

    _prepared: Any = PrivateAttr(None)

    @property
    def prepared(self) -> Any:
        """What `prepare` returned."""
        return self._prepared

    def prepare(self, context: Context) -> Any:
        """Runs once, on the model without any standing edit."""

    @abstractmethod
    def edits(self, model: Model, prompts: Sequence[Prompt]) -> Sequence[Edit]:
        """The edits for any prompts of the run, corrupt and reference prompts too. `model` has no standing edit."""


def _resolve(value: Any, lab: Any) -> object:
    """Text with `;` between edits, or a list of texts, of dicts with a `kind`, or of instances."""
    items = [value] if isinstance(value, str | Mapping | StandingEdit) else value
    edits = []
    for item in items:
        for given in _parse(item) if isinstance(item, str) else [item]:
            options = dict(given) if isinstance(given, Mapping) else {"kind": given}
            if "kind" not in options:
                raise PatchlensError(f"The edit {options} needs a `kind`, such as zero.")
            edits.append(lab.configure("edit", options.pop("kind"), options))
    return edits


def _parse(text: str) -> list[dict[str, str]]:
    lexer = shlex.shlex(text, posix=True, punctuation_chars=";")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        sentences = [list(words) for is_end, words in groupby(lexer, lambda word: word == ";") if not is_end]
    except ValueError as error:
        raise PatchlensError(f"The edits {text!r} cannot be read: {error}.") from None
    edits = []
    for kind, *words in sentences:
        pairs = [word.partition("=") for word in words[1:]]
        options = {key: value for key, equals, value in pairs if equals and key not in ("kind", "places")}
        if not words or len(options) < len(pairs):
            raise PatchlensError(
                f"Write an edit as its kind, its places and each option once, as in `scale 9.6,10.0 by=2`, and put a "
                f"query in quotes. This is not: {' '.join([kind, *words])}"
            )
        edits.append({"kind": kind, "places": words[0], **options})
    return edits


def _describe(edits: Sequence[StandingEdit]) -> object:
    return [{"kind": edit.name, **edit.model_dump(mode="json")} for edit in edits]


StandingEdits = Annotated[tuple[StandingEdit, ...], Resolved(_resolve), PlainSerializer(_describe)]
