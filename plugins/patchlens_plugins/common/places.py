"""The places that an option names, checked against the model and the task."""

from collections.abc import Iterable, Sequence

from patchlens import Address, Component, Example, Model, PatchlensError


class Selection(dict[str | None, Sequence[Address]]):
    """The places that apply to the examples of each subset, in the order given. Subsets that have none are left out."""

    common: Sequence[Address] = ()  # For a subset that the task lacks, as one of a reference task may.

    @classmethod
    def everywhere(cls, subsets: Iterable[str | None], places: Sequence[Address]) -> "Selection":
        return cls(dict.fromkeys(subsets, places))

    def of(self, subset: str | None) -> Sequence[Address]:
        return self.get(subset, self.common)


def all_units(model: Model, site: str, layers: Sequence[int] = ()) -> list[Address]:
    """Each head or neuron of a site or, if it has none, each layer."""
    found = model.site(site)
    units = range(found.shape[0]) if found.unit else [None]
    return [Address(site, layer, unit) for layer in model.layers(site, layers) for unit in units]


def units_of(
    model: Model, components: Iterable[Component], site: str = "z", whole_layers: bool = False
) -> list[Address]:
    """Each place once. Unless `whole_layers` stay as they are, each is spelled out as its heads or neurons."""
    units: list[Address] = []
    for component in components:
        address = component.address(model, site)
        is_spelled_out = address.unit is None and not whole_layers
        units += all_units(model, address.site, [address.layer]) if is_spelled_out else [address]
    return list(dict.fromkeys(units))


def by_subset(
    model: Model,
    components: Sequence[Component],
    examples: Sequence[Example],
    site: str = "z",
    whole_layers: bool = False,
) -> Selection:
    subsets = dict.fromkeys(example.subset for example in examples)
    for component in components:
        if component.subset is not None and component.subset not in subsets:
            known = ", ".join(repr(subset) for subset in subsets if subset is not None) or "none"
            raise PatchlensError(f"A row is for the subset {component.subset!r}, which no example has. Known: {known}.")

    def applying_to(subset: str | None) -> list[Address]:
        return units_of(model, [c for c in components if c.subset in (None, subset)], site, whole_layers)

    selection = Selection({subset: units for subset in subsets if (units := applying_to(subset))})
    selection.common = applying_to(None)
    return selection


def sites_of(selections: Iterable[Selection]) -> list[str]:
    return list(dict.fromkeys(unit.site for chosen in selections for units in chosen.values() for unit in units))


def refuse_columns(option: str, components: Iterable[Component], *columns: str) -> None:
    """For a method that cannot honour `subset` or `set_name`."""
    for component in components:
        if given := [column for column in columns if getattr(component, column) is not None]:
            raise PatchlensError(
                f"The option {option} cannot differ by {given[0]}. Leave that column out of its query."
            )
