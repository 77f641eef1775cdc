"""One use of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from patchlens.contracts.adapter import Adapter
from patchlens.contracts.metric import Output
from patchlens.engine.edits import Read, Variant
from patchlens.engine.plan.compiler import Standing, compile_plan
from patchlens.engine.plan.plan import Plan, Positions
from patchlens.engine.scheduling.executor import Executor
from patchlens.engine.text.prompts import Prompt, Tokens


@dataclass(frozen=True)
class Call:
    """All that a readout needs of the model object that was called."""

    executor: Executor
    seed: int
    standing: Standing | None
    output: Callable[..., Output]  # Makes what a metric gets, from all its fields but the model.

    @property
    def adapter(self) -> Adapter:
        return self.executor.adapter

    def final_read(self, positions: Positions) -> Read:
        """The residual that becomes the logits."""
        return Read("resid_post", positions, [self.adapter.n_layers - 1])

    def plan(
        self,
        prompts: Sequence[Prompt],
        base: Variant = (),
        variants: Sequence[Variant] = (),
        reads: Sequence[Read] = (),
        more: Sequence[Tokens] | None = None,
    ) -> Plan:
        return compile_plan(self.adapter, prompts, base, variants, reads, more, self.seed, self.standing)
