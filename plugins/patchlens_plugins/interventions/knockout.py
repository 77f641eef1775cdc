"""The options by which a method studies a pruned model."""

from collections.abc import Mapping, Sequence

from patchlens import Components, StandingEdit, option
from patchlens_plugins.interventions.replacement import Replacing
from patchlens_plugins.interventions.standing import Knockout


class UnderKnockout(Replacing):
    """A knockout is one more standing edit."""

    knockout: Components = option((), "What to ablate throughout: `9.6,mlp_out:3`, or a query of places.")
    knockout_at: str = option("last", "Where they are ablated. At `all`, examples share no work.")

    def unused_options(self) -> Mapping[str, str]:
        if self.knockout:
            return super().unused_options()
        return dict.fromkeys(("knockout_at", "ablate", "reference"), "a knockout")

    def standing_edits(self) -> Sequence[StandingEdit]:
        if not self.knockout:
            return self.edits
        return [
            *self.edits,
            Knockout(places=self.knockout, at=self.knockout_at, ablate=self.ablate, reference=self.reference),
        ]
