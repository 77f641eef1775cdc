"""Probes: what can be read out of an activation."""

from __future__ import annotations

from collections.abc import Iterator
from math import isfinite, prod
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from patchlens import (
    Context,
    Listed,
    Method,
    Model,
    PatchlensError,
    Prompt,
    Results,
    Row,
    Run,
    View,
    grouped,
    option,
    progress,
    required,
)
from patchlens_plugins import probe_fitting
from patchlens_plugins.splits import split_examples

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEATURES_AT_ONCE = 2**27  # On a CPU. Beside a GPU, 16 times as many.
_FITTED_AT_ONCE = 2**23
_PROMPTS_AT_ONCE = 256


class Probe(Row):
    """One probe's score."""

    table = "probes"
    subset: str | None
    site: str
    layer: int
    head: int | None
    position: str
    token_index: int | None = required("The token, for `each`.")
    label: str = required("The tag that it predicts.")
    probe: str = required("linear or mlp.")
    measure: str = required("accuracy or r2.")
    score: float | None = required("The measure on the test examples.")
    train_score: float | None = required("The measure on the training examples.")
    control: float | None = required("The test score of the same probe, trained on shuffled labels.")
    n_train: int = required("Training examples.")
    n_test: int = required("Test examples.")


class Sample(Row):
    """The side of the split on which each example fell."""

    table = "probe_samples"
    example_id: str
    split: str = required("train or test.")


class Probing(Method):
    """Predict tags from a site's activations, with one probe per subset, layer and head.

    No prompt, problem or entity is in both train and test, and features are scaled by the training examples alone.
    """

    label: Listed[str] = required("The tags to predict.")
    site: str = option("resid_post", "The site.")
    positions: Listed[str] = option(
        ("last",),
        "A position, a pair to concatenate, or `each`. A span counts by its last token.",
        min_length=1,
        max_length=2,
    )
    probe: Listed[Literal["linear", "mlp"]] = option(
        ("linear",), "linear, mlp (128-64-32, ReLU) or both.", min_length=1
    )
    target: Literal["auto", "classification", "regression"] = option(
        "auto", "`auto` regresses on numbers with more than two values."
    )
    layers: Listed[int] = option((), "The layers. Default: all.")
    test_share: float = option(0.25, "The share for testing, unless the task has its own split.", gt=0, lt=1)
    epochs: int = option(60, "Passes of Adam. Linear regression is solved exactly instead.", ge=1)
    learning_rate: float = option(3e-3, "Adam's step size.", gt=0)
    ridge: float = option(1e-4, "The penalty of linear regression, per example, on features of unit variance.", gt=0)
    batch_size: int = option(128, "Examples per step.", ge=1)

    tables = (Probe, Sample)
    views = (
        View(
            "probe_summary",
            "Each probe's score beside its control.",
            """SELECT *, score - control AS selectivity,
                CASE WHEN measure = 'accuracy' THEN sqrt(score * (1 - score) / n_test) END AS stderr FROM probes""",
            selectivity="The score less the control's.",
            stderr="The binomial standard error of an accuracy.",
        ),
    )
    headline = """SELECT subset, label, probe, layer, head, token_index, measure, score, control, n_test FROM probes
        WHERE run_id = $run ORDER BY score DESC, layer LIMIT 10"""

    def prepare(self, context: Context) -> Any:
        if self.site == "pattern" or ("each" in self.positions and len(self.positions) > 1):
            raise PatchlensError("A probe needs features of one size: not the site pattern, and not `each` in a pair.")
        context.model.layers(self.site, self.layers)
        for example in context.examples:
            if missing := [label for label in self.label if example.tags.get(label) is None]:
                raise PatchlensError(
                    f"Example {example.id!r} has no tag {missing[0]!r}. It has: {', '.join(example.tags) or 'none'}."
                )
        return split_examples(context.examples, self.test_share, self.seed)

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        yield Sample.columns(example_id=[p.id for p in prompts], split=[self.prepared[p.id] for p in prompts])

    def finish(self, context: Context) -> Results:
        used = set(context.sql("SELECT example_id FROM probe_samples WHERE run_id = $run")["example_id"])
        examples = [example for example in context.examples if example.id in used]
        groups = grouped(example.subset for example in examples)
        with progress("fitting probes", len(groups)) as advance:
            for group in groups:
                prompts = context.model.tokenize(examples[i] for i in group)
                is_test = torch.tensor([self.prepared[prompt.id] == "test" for prompt in prompts])
                if min(int(is_test.sum()), int((~is_test).sum())) < 2:
                    raise PatchlensError(
                        f"Too few unrelated examples to split subset {prompts[0].example.subset}: "
                        f"{len(prompts)} in all."
                    )
                for features, names in self._features(context.model, prompts):
                    train, test = probe_fitting.standardize(features[:, ~is_test], features[:, is_test])
                    for label in self.label:
                        yield from self._fit(
                            train.to(context.model.device),
                            test.to(context.model.device),
                            prompts,
                            is_test,
                            label,
                            names,
                        )
                advance(1)

    def _features(self, model: Model, prompts: list[Prompt]) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """[probe, example, feature] for a group of probes that fits in memory, with the columns that name them."""
        site, is_each = model.site(self.site), self.positions == ("each",)
        if is_each and len({len(prompt.tokens) for prompt in prompts}) > 1:
            raise PatchlensError("Probing `each` position needs prompts of one length. Use a span or an index.")
        at = [
            p.positions("all") if is_each else [p.positions(f"{name}[-1]")[0] for name in self.positions]
            for p in prompts
        ]
        if any(len(set(positions)) < len(positions) for positions in at):
            raise PatchlensError("The two positions of the pair are the same token in some example.")
        layers = model.layers(self.site, self.layers)
        room = 1 if model.device.type == "cpu" else 16
        step = max(1, room * _FEATURES_AT_ONCE // (len(prompts) * len(at[0]) * prod(site.shape)))
        for start in range(0, len(layers), step):
            chosen = layers[start : start + step]
            x = torch.empty(len(prompts), len(chosen), len(at[0]), *site.shape)
            for e in range(0, len(prompts), _PROMPTS_AT_ONCE):
                part = slice(e, e + _PROMPTS_AT_ONCE)
                x[part] = model.read(prompts[part], self.site, at[part], chosen).values
            x = x if site.unit == "head" else x[:, :, :, None]  # [example, layer, position, head, feature]
            x = x.permute(1, 2, 3, 0, 4) if is_each else x.permute(1, 3, 0, 2, 4)[:, None]
            places = np.indices(x.shape[:3]).reshape(3, -1)
            count = max(1, room * _FITTED_AT_ONCE // (prod(x.shape[4:]) * max(len(prompts), 512)))
            for first in range(0, places.shape[1], count):
                layer, token, head = places[:, first : first + count]
                names = {"layer": np.array(chosen)[layer], "head": head if site.unit == "head" else None}
                yield x[layer, token, head].flatten(2), names | {"token_index": token if is_each else None}

    def _fit(
        self, train: Tensor, test: Tensor, prompts: list[Prompt], is_test: Tensor, label: str, names: dict[str, Any]
    ) -> Results:
        y, classes = self._targets([prompt.example.tags[label] for prompt in prompts], label)
        seen, unseen = y[~is_test].to(train.device), y[is_test].to(train.device)
        if not classes:
            seen, unseen = (side[:, 0].float() for side in probe_fitting.standardize(seen[:, None], unseen[:, None]))
        shuffled = seen[torch.randperm(len(seen), generator=torch.Generator().manual_seed(self.seed))]
        targets = torch.stack([seen, shuffled])
        for probe in dict.fromkeys(self.probe):
            if probe == "linear" and not classes:
                on_train, on_test = probe_fitting.least_squares(train, targets, test, self.ridge)
            else:
                on_train, on_test = probe_fitting.descend(
                    train,
                    targets,
                    test,
                    classes=classes,
                    hidden=probe_fitting.MLP_WIDTHS if probe == "mlp" else (),
                    epochs=self.epochs,
                    rate=self.learning_rate,
                    batch=self.batch_size,
                    seed=self.seed,
                )
            yield Probe.columns(
                **names,
                subset=prompts[0].example.subset,
                site=self.site,
                position=",".join(self.positions),
                label=label,
                probe=probe,
                measure="accuracy" if classes else "r2",
                score=_score(on_test[0], unseen, classes),
                train_score=_score(on_train[0], seen, classes),
                control=_score(on_test[1], unseen, classes),
                n_train=len(seen),
                n_test=len(unseen),
            )

    def _targets(self, values: list[Any], label: str) -> tuple[Tensor, int]:
        """The targets, and the number of classes, which is 0 for regression."""
        try:
            numbers = [float(value) for value in values]
        except (TypeError, ValueError):
            numbers = []
        are_numbers = bool(numbers) and all(map(isfinite, numbers))
        if self.target == "regression" or (self.target == "auto" and are_numbers and len(set(numbers)) > 2):
            if not are_numbers:
                raise PatchlensError(f"Regression needs numbers, and the tag {label!r} has other values.")
            return torch.tensor(numbers, dtype=torch.float64), 0
        kinds, index = np.unique([str(value) for value in values], return_inverse=True)
        return torch.as_tensor(index), len(kinds)

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import facets, heatmaps, lines

        probes = run.frame()
        if run.params["positions"] == ["each"]:
            heatmaps(
                probes,
                figure,
                "token_index",
                "layer" if probes["layer"].n_unique() > 1 else "label",
                "score",
                "subset",
                "probe",
                "head",
            )
        elif probes["head"].null_count() < probes.height:
            heatmaps(probes, figure, "head", "layer", "score", "subset", "label", "probe")
        else:
            both = probes.unpivot(
                ["score", "control"], index=["subset", "label", "probe", "layer"], variable_name="test"
            )
            for i, (panel, part) in enumerate(
                facets(both, figure, "subset", "label", "probe", size=(2.6, 2.2), sharey=True)
            ):
                lines(panel, part, "layer", "value", "test", legend=not i)


def _score(predicted: Tensor, true: Tensor, classes: int) -> Tensor:
    if classes:
        return (predicted == true).float().mean(-1)
    spread = true.var(correction=0)
    return 1 - (predicted - true).square().mean(-1) / spread.where(spread > 0, torch.nan)
