"""Knockouts that stand while another analysis runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from patchlens import Components, Context, Edit, Model, Prompt, option
from patchlens_plugins.common.places import by_subset, refuse_columns, sites_of
from patchlens_plugins.interventions.replacement import Replacing


class UnderKnockout(Replacing):
    """A method that can study a pruned model."""

    knockout: Components = option((), "What to ablate throughout: `9.6,mlp_out:3`, or a query of places.")
    knockout_at: str = option("last", "Where they are ablated. At `all`, examples share no work.")

    def unused_options(self) -> Mapping[str, str]:
        if self.knockout:
            return super().unused_options()
        return dict.fromkeys(("knockout_at", "ablate", "reference"), "a knockout")

    def prepare(self, context: Context) -> Any:
        if not self.knockout:
            return None
        refuse_columns("knockout", self.knockout, "set_name")
        selection = by_subset(context.model, self.knockout, context.examples)
        places = [(site, self.knockout_at) for site in sites_of([selection])]
        return self.references(context, places) | {"selection": selection}

    def standing(self, model: Model, prompts: Sequence[Prompt]) -> list[Edit]:
        return self.ablator(model, prompts, self.knockout_at)(self.prepared["selection"]) if self.knockout else []

    def token_keys(self, prompts: Sequence[Prompt]) -> list[list[object]]:
        """For each token, a key that it shares with the tokens of other examples that have the same activations."""
        trie: dict[tuple[object, int], int] = {}
        keys = []
        for prompt in prompts:
            edited = min(prompt.positions(self.knockout_at), default=-1) if self.knockout else -1
            path: list[object] = [None]
            for position, token in enumerate(prompt.tokens):
                path.append(trie.setdefault((prompt if position == edited else path[-1], token), len(trie)))
            keys.append(path[1:])
        return keys
