"""A place in a model, and how users name one in text and in the rows of a query."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from patchlens.errors import PatchlensError

if TYPE_CHECKING:
    from patchlens import Model

UNITS = ("head", "neuron")
_COLUMNS = ("site", "layer", *UNITS, "subset", "set_name")
_REMARKS = ("run_id", "n")  # With fractions, such as an effect, these describe a row and cannot change what it names.


class Address(NamedTuple):
    """A site at one layer: one of its heads or neurons or, with no `unit`, all of it. As text, `z:9.6`."""

    site: str
    layer: int
    unit: int | None = None

    def __str__(self) -> str:
        return f"{self.site}:{self.layer}" + ("" if self.unit is None else f".{self.unit}")

    def columns(self, model: Model) -> dict[str, Any]:
        """For a result row: `site`, `layer`, and the unit in the column of its kind."""
        kind = model.site(self.site).unit
        return {"site": self.site, "layer": self.layer} | {unit: self.unit if unit == kind else None for unit in UNITS}


class Component(NamedTuple):
    """A place as a user named it, for one subset or for all. `address` checks it against a model."""

    layer: int
    index: int | None = None  # type: ignore[assignment]
    subset: str | None = None
    site: str | None = None  # Left open, it is the method's.
    set_name: str | None = None  # To give several sets at once.
    unit: str | None = None  # The column that gave the index: `head` or `neuron`.

    def address(self, model: Model, site: str = "z") -> Address:
        """The place in this model. `site` serves if none was named, unless a neuron was and it has none."""
        is_elsewhere = self.unit == "neuron" and model.site(site).unit != "neuron"
        address = Address(self.site or ("mlp_post" if is_elsewhere else site), self.layer, self.index)
        found = model.site(address.site)
        if self.index is not None and (not found.unit or self.unit not in (None, found.unit)):
            has = f"{found.unit}s" if found.unit else "no heads or neurons"
            raise PatchlensError(f"{address} names a {self.unit or 'unit'}, but {address.site} has {has}.")
        if self.layer not in model.layers(address.site) or not 0 <= (self.index or 0) < found.shape[0]:
            raise PatchlensError(f"This model has no {str(address).partition(':')[2]} at {address.site}.")
        return address


def from_text(text: str) -> Component:
    """`9.6`, `9` for a whole layer, or either after a site, as in `mlp_out:9`."""
    if not (match := re.fullmatch(r"(?:(\w+):)?(\d+)(?:\.(\d+))?", text)):
        raise ValueError(f"{text!r} is not a head: write layer.head, such as 9.6, or an SQL query")
    return Component(int(match[2]), None if match[3] is None else int(match[3]), site=match[1])


def from_row(row: Mapping[str, Any]) -> Component:
    """A row of a query. A column that might say more about the place is refused, since it would be lost."""
    row = {name.lower(): value for name, value in row.items()}
    says_unit = any(name in row for name in ("site", *UNITS))
    for name, value in row.items():
        is_remark = says_unit and (value is None or isinstance(value, float))
        if name not in _COLUMNS + _REMARKS and not is_remark:
            cause = "an edge cannot be used here" if name.startswith("to_") else f"{name!r} would be ignored"
            raise ValueError(f"{cause}: select only those of {', '.join(_COLUMNS)} that you need")
    units = [unit for unit in UNITS if row.get(unit) is not None]
    if len(units) > 1:
        raise ValueError(f"a row names both a head and a neuron: {row}")
    layer = 0 if row.get("site") == "embed" and row.get("layer") is None else row.get("layer")
    if layer is None:
        raise ValueError(f"the query needs a column `layer` without nulls, but gave {row}")
    subset, set_name = (None if row.get(name) is None else str(row[name]) for name in ("subset", "set_name"))
    unit = units[0] if units else None
    return Component(layer, row[unit] if unit else None, subset, row.get("site"), set_name, unit)
