"""Metrics over the final residual: the passes that one needs, and its value from what they read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from patchlens.contracts.metric import Metric, missing
from patchlens.contracts.task import Example
from patchlens.engine.edits import Edit, Variant
from patchlens.engine.plan.plan import Positions
from patchlens.engine.readout.call import Call
from patchlens.engine.readout.reading import gather
from patchlens.engine.text.prompts import Prompt, SharedStart, Tokens
from patchlens.errors import PatchlensError

# For each position that is scored, the tokens that count as right. All but the last have one, which is then fed in.
Steps = Sequence[Tokens]
_WHOLE_LOGPROB = Metric("likelihood", lambda output: output.logprob(output.answer), whole_answer=True)


@dataclass(frozen=True)
class Scoring:
    """What one pass scores. Most metrics need one, and whole answers need one per distinct beginning."""

    prompts: Sequence[Prompt]  # As the metric sees them: `contrasted`, if it contrasts the two answers.
    steps: Sequence[Steps]
    is_real: Sequence[bool]  # False for an example that has fewer answers than others, and only fills its place.
    is_wrong: bool = False

    def positions(self, prompts: Sequence[Prompt]) -> tuple[Positions, list[Tokens]]:
        """Where the final residual is read, and the tokens that must follow the prompts for that."""
        at, more = [], []
        for prompt, seen, steps in zip(prompts, self.prompts, self.steps, strict=True):
            if len(seen.tokens) < len(prompt.tokens):
                raise PatchlensError(
                    f"Example {prompt.id!r}: its answer and wrong answer part before its last token, a space. "
                    "Contrast them on `prompt.contrasted`."
                )
            at.append(range(len(seen.tokens) - 1, len(seen.tokens) - 1 + len(steps)))
            more.append(seen.tokens[len(prompt.tokens) :] + tuple(token for (token,) in steps[:-1]))
        return at, more

    def select(self, examples: Sequence[int]) -> "Scoring":
        prompts, steps = [self.prompts[e] for e in examples], [self.steps[e] for e in examples]
        return Scoring(prompts, steps, [self.is_real[e] for e in examples], self.is_wrong)


def sweep(
    call: Call, prompts: Sequence[Prompt], base: Sequence[Edit], variants: Sequence[Variant], metric: Metric
) -> Tensor:
    """[example, 1 + variant]: the metric under the base edits alone, and then under each variant."""
    scored = as_scored(call, prompts, metric)
    if (
        not base and not variants and not call.standing
    ):  # No position has to be found in the prompts as they were given.
        prompts = scored
    passes, values = scorings(scored, metric), []
    for scoring in passes:
        at, more = scoring.positions(prompts)
        plan = call.plan(prompts, base, variants, [call.final_read(at)], more)
        values.append(torch.zeros(len(prompts), 1 + len(variants), device=call.adapter.device))
        if variants:  # A metric that cannot be computed should say so before the work is done.
            score(call, scoring.select([0]), metric, plan.select([0], range(0)).outputs(call.adapter)[0][:, :, 0])
        for examples, chosen, (final,) in call.executor.blocks(plan):
            part = score(call, scoring.select(examples), metric, final[:, :, 0])
            values[-1][examples.start : examples.stop, [0, *(v + 1 for v in chosen)]] = part
    return _combine(metric, passes, values)


def likelihoods(call: Call, texts: Sequence[Tokens], starts: Sequence[int]) -> list[float]:
    """The log-probability of each text's tokens from its start on."""
    prompts = [
        Prompt(Example("", text[:start]), text[:start], right_answers=[text[start:]])
        for text, start in zip(texts, starts, strict=True)
    ]
    with call.executor.in_use(), torch.no_grad():
        return sweep(replace(call, standing=None), prompts, (), (), _WHOLE_LOGPROB)[:, 0].tolist()


def as_scored(call: Call, prompts: Sequence[Prompt], metric: Metric) -> list[Prompt]:
    """The prompts, `contrasted` if the metric compares the two answers. A dry run shows whether it does."""
    shifted = next((prompt for prompt in prompts if prompt.contrasted is not prompt), None)
    if shifted is None:
        return list(prompts)
    if metric.less_wrong_answer:  # Whole answers need nothing in common but a place to start from.
        return [min(prompt, prompt.contrasted, key=lambda one: len(one.tokens)) for prompt in prompts]
    nothing = torch.zeros(1, 1, call.adapter.head.in_features, device=call.adapter.device)
    try:
        metric.compute(call.output([shifted], nothing, [shifted.answer_tokens[:1]], lambda: nothing))
    except SharedStart:
        return [prompt.contrasted for prompt in prompts]
    return list(prompts)


def scorings(prompts: Sequence[Prompt], metric: Metric) -> list[Scoring]:
    """The passes that a metric needs, for prompts that are `as_scored`."""
    found = []
    for is_wrong in (False, True) if metric.less_wrong_answer else (False,):
        branches = [_branches(prompt, metric, is_wrong) for prompt in prompts]
        for number in range(max(map(len, branches), default=1)):
            steps = [own[number] if number < len(own) else own[0][:1] for own in branches]
            found.append(Scoring(prompts, steps, [number < len(own) for own in branches], is_wrong))
    return found


def _branches(prompt: Prompt, metric: Metric, is_wrong: bool) -> list[Steps]:
    answers = prompt.wrong_answers if is_wrong else prompt.right_answers
    if is_wrong and not answers:
        raise missing(prompt, "wrong_answer")
    if not is_wrong and not metric.spans_several_tokens(prompt):
        return [[prompt.right_tokens]]
    endings, given = defaultdict(list), set(answers)
    for answer in answers:
        if not any(answer[:end] in given for end in range(1, len(answer))):  # Else a shorter one already counts it.
            endings[answer[:-1]].append(answer[-1])
    return [[*((token,) for token in beginning), tuple(lasts)] for beginning, lasts in endings.items()]


def _combine(metric: Metric, passes: Sequence[Scoring], values: Sequence[Tensor]) -> Tensor:
    """One [example, variant] from that of each pass."""
    if len(passes) == 1:
        return values[0]
    sides: dict[bool, list[Tensor]] = defaultdict(list)
    for scoring, value in zip(passes, values, strict=True):
        is_real = torch.tensor(scoring.is_real, device=value.device)[:, None]
        sides[scoring.is_wrong].append(value.where(is_real, -torch.inf))
    right, *wrong = (
        torch.stack(side).amax(0) if metric.all_or_nothing else torch.stack(side).logsumexp(0)
        for side in sides.values()
    )
    return right - wrong[0] if wrong else right


def score(call: Call, scoring: Scoring, metric: Metric, final: Tensor) -> Tensor:
    """[example, variant], from the final residual [example, variant, position, d_model] at `scoring.positions`."""
    prompts, (examples, variants, width, _) = scoring.prompts, final.shape

    @cache
    def clean() -> Tensor:
        twins = [prompt.clean for prompt in prompts]
        at, more = Scoring(twins, scoring.steps, scoring.is_real).positions(twins)
        plan = replace(call, standing=None).plan(twins, reads=[call.final_read(at)], more=more)
        return gather(call.executor, plan)[0][0].values

    total = final.new_zeros(examples, variants)
    rows = call.executor.budget.logit_rows
    step, variant_step = max(1, rows // variants), -(-variants // -(-variants // rows))
    for back in range(-width, 0):  # Positions align at their ends.
        present = [e for e in range(examples) if len(scoring.steps[e]) >= -back]
        for start in range(0, len(present), step):
            part = present[start : start + step]
            for v in range(0, variants, variant_step):
                residual = final[part, v : v + variant_step, back]
                output = call.output(
                    [prompts[e] for e in part],
                    residual,
                    [scoring.steps[e][back] for e in part],
                    lambda part=part, back=back: clean()[part, :, back],
                )
                value = metric.compute(output)
                if value.shape != residual.shape[:2]:
                    raise PatchlensError(f"The metric {metric.name} must return [example, variant], not {value.shape}.")
                total[part, v : v + variant_step] += value.to(torch.float32)
    if metric.all_or_nothing:
        return (total == total.new_tensor([len(steps) for steps in scoring.steps])[:, None]).float()
    return total
