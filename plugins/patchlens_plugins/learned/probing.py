"""Probes: what can be read out of an activation."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from patchlens import (
    Context,
    Example,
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
from patchlens_plugins.learned import probe_fitting
from patchlens_plugins.learned.probe_inputs import Inputs, likenesses_of
from patchlens_plugins.learned.probe_labels import Labels, read_labels
from patchlens_plugins.learned.splits import Split, has_own_split, split_examples

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEATURES_AT_ONCE = 2**27  # On a CPU. Beside a GPU, 16 times as many.
_FITTED_AT_ONCE = 2**23
_PROMPTS_AT_ONCE = 256
_OTHER_HOLD_OUT = "If a probe may meet the same text in training and testing, use -P held_out=prefix or prompt."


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
    n_test: int = required("Test examples. For `each`, those whose input at this token is not in training.")
    stderr: float | None = required("The standard error of an accuracy. Related examples count as one draw.")


class Sample(Row):
    """The side of the split on which each example fell."""

    table = "probe_samples"
    example_id: str
    split: str = required("train or test.")


@dataclass(frozen=True)
class _Sides:
    """How one subset is split."""

    subset: str | None
    is_test: Tensor  # [example]
    groups: Tensor  # [test example]: the same number for related examples.
    unseen: Tensor  # [token, test example]: whether it counts towards the score.


class Probing(Method):
    """Predict tags from a site's activations, with one probe per subset, layer and head.

    No prompt, problem, entity or probed text is in both train and test, and features are scaled by the training
    examples alone.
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
        ("linear",), "linear, mlp (128-64-32, ReLU), or linear,mlp for one of each.", min_length=1
    )
    target: Literal["auto", "classification", "regression"] = option(
        "auto", "`auto` regresses on numbers with more than two values."
    )
    layers: Listed[int] = option((), "The layers. Default: all.")
    test_share: float = option(0.25, "The share for testing, unless the task has its own split.", gt=0, lt=1)
    held_out: Literal["text", "prefix", "prompt"] = option(
        "text",
        "What of a test example is never trained on: its item in any wrapping (text), only the tokens up to the probed "
        "position as a whole (prefix), or only the whole prompt.",
    )
    epochs: int = option(60, "Passes of Adam. Linear regression is solved exactly instead.", ge=1, le=1_000_000)
    learning_rate: float = option(3e-3, "Adam's step size.", gt=0)
    ridge: float = option(1e-4, "The penalty of linear regression, per example, on features of unit variance.", gt=0)
    batch_size: int = option(128, "Examples per step.", ge=1)

    tables = (Probe, Sample)
    views = (
        View(
            "probe_summary",
            "Each probe's score beside its control.",
            "SELECT *, score - control AS selectivity FROM probes",
            selectivity="The score less the control's.",
            stderr="The standard error of an accuracy. Related examples count as one draw.",
        ),
    )
    headline = """SELECT subset, label, probe, layer, head, token_index, measure, score, control, n_test FROM probes
        WHERE run_id = $run ORDER BY score DESC, layer LIMIT 10"""

    def unused_options(self) -> Mapping[str, str]:
        return self._unused(("classification", "regression") if self.target == "auto" else (self.target,))

    def _unused(self, targets: Collection[str]) -> dict[str, str]:
        """The options of fitting that no probe uses, given the kinds of target."""
        unused = {}
        if "linear" not in self.probe or "regression" not in targets:
            unused["ridge"] = "a linear probe that regresses"
        if "mlp" not in self.probe and "classification" not in targets:
            unused |= dict.fromkeys(("epochs", "learning_rate", "batch_size"), "an mlp probe, or classes to predict")
        return unused

    def prompts_for(self, model: Model, examples: Iterable[Example | Prompt]) -> list[Prompt]:
        """The prompts as typed. An answer could move white space into or out of them, and so give a label away."""
        return model.tokenize(list(examples), answers=False)

    def prepare(self, context: Context) -> Any:
        if self.site == "pattern" or ("each" in self.positions and len(self.positions) > 1):
            raise PatchlensError("A probe needs features of one size: not the site pattern, and not `each` in a pair.")
        context.model.layers(self.site, self.layers)
        labels = [read_labels(context.examples, tag, self.target) for tag in self.label]
        unused = self._unused({"classification" if label.classes else "regression" for label in labels})
        if has_own_split(context.examples):
            unused["test_share"] = "a task without a split of its own"
        for name, needs in unused.items():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise PatchlensError(f"The option {name} would have no effect, since it needs {needs}.")

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        return ()  # A probe needs all examples at once. The host records which of them are used.

    def finish(self, context: Context) -> Results:
        model = context.model
        used = set(context.sql("SELECT example_id FROM examples WHERE run_id = $run")["example_id"])
        examples = [example for example in context.examples if example.id in used]
        labels = {tag: read_labels(examples, tag, self.target) for tag in self.label}
        layers = model.layers(self.site, self.layers)
        is_embedding = self.site in ("embed", "resid_pre") and layers == [0]

        subsets = grouped(example.subset for example in examples)
        by_subset = [self.prompts_for(model, [examples[e] for e in members]) for members in subsets]
        inputs = []
        for members, prompts in zip(subsets, by_subset, strict=True):
            own_labels = {tag: label.of(members) for tag, label in labels.items()}
            inputs.append(Inputs(model, prompts, own_labels, self.positions, self.held_out, is_embedding))
        in_order = [examples[e] for members in subsets for e in members]
        ties = [own for part in inputs for own in part.ties()]
        split = split_examples(in_order, self.test_share, self.seed, ties, likenesses_of(inputs), _OTHER_HOLD_OUT)
        all_sides = [self._sides(part, split) for part in inputs]
        ids = [example.id for example in examples]
        yield Sample.columns(example_id=ids, split=[split.sides[name] for name in ids])

        with progress("fitting probes", len(subsets)) as advance:
            for part, sides in zip(inputs, all_sides, strict=True):
                for features, names in self._features(model, part, layers):
                    scaled = probe_fitting.standardize(features[:, ~sides.is_test], features[:, sides.is_test])
                    train, test = (side.to(model.device) for side in scaled)
                    for tag, label in part.labels.items():
                        yield from self._fit(train, test, label, sides, label=tag, **names)
                advance(1)

    def _sides(self, inputs: Inputs, split: Split) -> _Sides:
        prompts, subset = inputs.prompts, inputs.prompts[0].example.subset
        where = f" in subset {subset}" if subset else ""
        is_test = torch.tensor([split.sides[prompt.id] == "test" for prompt in prompts])
        groups = torch.tensor([split.groups[prompt.id] for prompt in prompts])
        tested = int(is_test.sum())
        if min(tested, len(prompts) - tested) < 2:
            raise PatchlensError(
                f"Too few unrelated examples to split{where}: {tested} of {len(prompts)} fall to the test side, and "
                "each side needs 2. Examples stay together if they share a prompt, problem, entity or probed text. "
                f"Add more varied ones. {_OTHER_HOLD_OUT}"
            )
        for tag, labels in inputs.labels.items():
            if len(labels.values[~is_test].unique()) == 1:
                print(
                    f"The tag {tag!r} has one value in training{where}, so its probes learn nothing.", file=sys.stderr
                )
            elif not labels.classes and len(labels.values[is_test].unique()) == 1:
                print(f"The tag {tag!r} has one value in testing{where}, so it has no R².", file=sys.stderr)
        unseen = inputs.unseen(is_test)
        if unscored := (~unseen.any(1)).nonzero()[:, 0].tolist():
            print(
                f"Tokens {', '.join(map(str, unscored))} have no score{where}: there, every test example has the same "
                "input as a training example. -P held_out=prompt scores them all the same.",
                file=sys.stderr,
            )
        return _Sides(subset, is_test, groups[is_test], unseen)

    def _features(self, model: Model, inputs: Inputs, layers: list[int]) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """[probe, example, feature] for a group of probes that fits in memory, with the columns that name them."""
        site, is_each = model.site(self.site), inputs.is_each
        prompts, at = inputs.prompts, inputs.indices()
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

    def _fit(self, train: Tensor, test: Tensor, labels: Labels, sides: _Sides, **names: Any) -> Results:
        classes, device = labels.classes, train.device
        seen, unseen = labels.values[~sides.is_test], labels.values[sides.is_test]
        tokens = [0] * len(train) if names["token_index"] is None else names["token_index"].tolist()
        counted = sides.unseen[tokens].to(device)
        if not classes:
            seen, unseen = probe_fitting.scale_numbers(seen, unseen)
        seen, unseen = seen.to(device), unseen.to(device)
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
            error = None
            if classes:
                error = probe_fitting.accuracy_error(on_test[0] == unseen, counted, sides.groups.to(device))
            yield Probe.columns(
                **names,
                subset=sides.subset,
                site=self.site,
                position=",".join(self.positions),
                probe=probe,
                measure="accuracy" if classes else "r2",
                score=probe_fitting.score(on_test[0], unseen, classes, counted),
                train_score=probe_fitting.score(on_train[0], seen, classes),
                control=probe_fitting.score(on_test[1], unseen, classes, counted),
                n_train=len(seen),
                n_test=counted.sum(1),
                stderr=error,
            )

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
