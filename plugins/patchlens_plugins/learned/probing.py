"""Probes: what can be read out of an activation."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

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
    required,
)
from patchlens_plugins.learned import probe_fitting
from patchlens_plugins.learned.probe_features import Features, Place, Subset
from patchlens_plugins.learned.probe_fitting import HIDDEN_WIDTHS, Scaling
from patchlens_plugins.learned.probe_inputs import Inputs, split_subsets
from patchlens_plugins.learned.probe_labels import read_labels
from patchlens_plugins.learned.probe_saving import probe_name, saved_probes
from patchlens_plugins.learned.splits import has_own_split

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MULTIPLY_ADDS_PER_FOLLOW_UP = 2**34  # A second or two of fitting on a CPU: what a kill may cost.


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


class _FollowUp(NamedTuple):
    """The probes of one subset at some layers."""

    subset: Subset
    layers: list[int]
    saved: Collection[str]  # The kinds of probe that are saved.
    features: Features  # One for the whole run, so that the next follow-up finds its layers already read.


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
    save_mib: float = option(
        64, "The room for saved probes, in MiB. Each kind is saved whole or not at all, linear first.", ge=0
    )

    joins_chunks = True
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

    def follow_ups(self, context: Context) -> list[_FollowUp]:
        model, layers = context.model, context.model.layers(self.site, self.layers)
        subsets, features = self._subsets(context, layers), Features(self.site, layers, "each" in self.positions)
        saved, found = self._kinds_to_save(model, subsets, features), []
        for subset in subsets:
            probes, width = features.shape(model, subset)
            # The first layer is most of a probe's work. A linear probe counts as 4 wide.
            per_example = width * self.epochs * sum(max(HIDDEN_WIDTHS[kind], default=4) for kind in set(self.probe))
            per_layer = probes * len(subset.labels) * len(subset.examples) * per_example
            step = max(1, _MULTIPLY_ADDS_PER_FOLLOW_UP // per_layer)
            found += [_FollowUp(subset, layers[i : i + step], saved, features) for i in range(0, len(layers), step)]
        return found

    def _subsets(self, context: Context, layers: list[int]) -> list[Subset]:
        examples = context.examples
        if self.correct_only or self.skip_unequal:
            used = set(context.sql("SELECT example_id FROM examples WHERE run_id = $run")["example_id"])
            examples = [example for example in examples if example.id in used]
        labels = {tag: read_labels(examples, tag, self.target) for tag in self.label}
        is_embedding = self.site in ("embed", "resid_pre") and layers == [0]
        inputs = []
        for members in grouped(example.subset for example in examples):
            prompts = context.tokenize([examples[e] for e in members])
            own_labels = {tag: label.of(members) for tag, label in labels.items()}
            inputs.append(Inputs(context.model, prompts, own_labels, self.positions, self.held_out, is_embedding))
        return split_subsets(inputs, self.test_share, self.seed)

    def _kinds_to_save(self, model: Model, subsets: list[Subset], features: Features) -> list[str]:
        kinds, mib = list[str](), 0.0
        for kind in sorted(set(self.probe)):
            for subset in subsets:
                probes, width = features.shape(model, subset)
                for _, classes in subset.labels.values():
                    weights = probe_fitting.count_weights(width, HIDDEN_WIDTHS[kind], classes)
                    mib += len(features.layers) * probes * weights * 4 / 2**20
            if mib <= self.save_mib:
                kinds.append(kind)
            elif self.save_mib:
                print(f"The {kind} probes are not saved. That needs save_mib={int(mib) + 1}.", file=sys.stderr)
        return kinds

    def run_follow_up(self, model: Model, follow_up: _FollowUp) -> Results:
        subset, layers, saved, features = follow_up
        if layers[0] == features.layers[0]:
            sides = ["test" if is_test else "train" for is_test in subset.is_test.tolist()]
            yield Sample.columns(example_id=[example.id for example in subset.examples], split=sides)
        for places, x in features.in_groups(model, subset, layers, partial(self.prompts_for, model)):
            train, test = x[:, ~subset.is_test], x[:, subset.is_test]
            scaling = probe_fitting.feature_scaling(train)
            train, test = scaling.apply(train), scaling.apply(test)
            for tag in subset.labels:
                yield from self._fit(train, test, scaling, subset, tag, places, saved)

    def _fit(
        self,
        train: Tensor,
        test: Tensor,
        scaling: Scaling,
        subset: Subset,
        tag: str,
        places: list[Place],
        saved: Collection[str],
    ) -> Results:
        (values, classes), device = subset.labels[tag], train.device
        label_scaling = None if classes else probe_fitting.label_scaling(values[~subset.is_test])
        values = label_scaling.apply(values) if label_scaling else values
        seen, unseen = values[~subset.is_test].to(device), values[subset.is_test].to(device)
        counted = subset.unseen[[place.token_index or 0 for place in places]].to(device)
        shuffled = seen[torch.randperm(len(seen), generator=torch.Generator().manual_seed(self.seed))]
        targets = torch.stack([seen, shuffled])
        for probe in dict.fromkeys(self.probe):
            if probe == "linear" and not classes:
                on_train, on_test, layers = probe_fitting.least_squares(train, targets, test, self.ridge)
            else:
                on_train, on_test, layers = probe_fitting.descend(
                    train,
                    targets,
                    test,
                    classes=classes,
                    hidden=HIDDEN_WIDTHS[probe],
                    epochs=self.epochs,
                    rate=self.learning_rate,
                    batch=self.batch_size,
                    seed=self.seed,
                )
            error = None
            if classes:
                error = probe_fitting.accuracy_error(on_test[0] == unseen, counted, subset.groups.to(device))
            yield Probe.columns(
                layer=[place.layer for place in places],
                head=[place.head for place in places],
                token_index=[place.token_index for place in places],
                subset=subset.name,
                site=self.site,
                position=",".join(self.positions),
                label=tag,
                probe=probe,
                measure="accuracy" if classes else "r2",
                score=probe_fitting.score(on_test[0], unseen, classes, counted),
                train_score=probe_fitting.score(on_train[0], seen, classes),
                control=probe_fitting.score(on_test[1], unseen, classes, counted),
                n_train=len(seen),
                n_test=counted.sum(1),
                stderr=error,
            )
            if probe in saved:
                names = [probe_name(subset.name, tag, probe, place) for place in places]
                yield from saved_probes(names, layers, scaling, label_scaling)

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
