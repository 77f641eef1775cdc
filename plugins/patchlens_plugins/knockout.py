"""Knockouts that stand while another analysis runs."""

from collections.abc import Sequence
from typing import Any

from patchlens import Components, Context, Edit, Model, Prompt, option
from patchlens_plugins.replacement import Replacing, by_subset


class UnderKnockout(Replacing):
    """A method that can study a pruned model."""

    knockout: Components = option((), "Heads to ablate throughout: `9.6,10.0`, or a query with `layer` and `head`.")
    knockout_at: str = option("last", "Where they are ablated. At `all`, examples share no work.")

    def prepare(self, context: Context) -> Any:
        return self.references(context, [("z", self.knockout_at)] if self.knockout else [])

    def standing(self, model: Model, prompts: Sequence[Prompt]) -> list[Edit]:
        return (
            self.replacer(model, prompts, "z", self.knockout_at)(by_subset(self.knockout, prompts))
            if self.knockout
            else []
        )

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
