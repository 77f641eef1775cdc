"""Built-in methods, metrics and studies."""

from patchlens import Method, Metric, StandingEdit, Study, hookimpl
from patchlens_plugins.circuits.attribution import Attribution
from patchlens_plugins.circuits.faithfulness import Faithfulness
from patchlens_plugins.circuits.flow import Flow
from patchlens_plugins.circuits.path_patching import PathPatching
from patchlens_plugins.interventions.ablation import Ablation
from patchlens_plugins.interventions.patching import Patching
from patchlens_plugins.interventions.standing import STANDING_EDITS
from patchlens_plugins.learned.probing import Probing
from patchlens_plugins.metrics import METRICS
from patchlens_plugins.readings.attention import Attention
from patchlens_plugins.readings.evaluate import Evaluate
from patchlens_plugins.readings.generate import Generate
from patchlens_plugins.readings.histogram import Histogram
from patchlens_plugins.readings.logit_attribution import LogitAttribution
from patchlens_plugins.readings.logit_lens import LogitLens
from patchlens_plugins.readings.spectrum import Spectrum
from patchlens_plugins.studies.cot import Cot
from patchlens_plugins.studies.ioi import IoiStudy
from patchlens_plugins.studies.knapsack import KnapsackStudy


@hookimpl
def patchlens_methods() -> list[type[Method]]:
    causal = [Patching, Ablation, PathPatching, Attribution, Faithfulness]
    reading = [LogitLens, LogitAttribution, Attention, Flow, Probing]
    return [Evaluate, Generate, *causal, *reading, Spectrum, Histogram]  # type: ignore[list-item]


@hookimpl
def patchlens_edits() -> list[type[StandingEdit]]:
    return STANDING_EDITS


@hookimpl
def patchlens_metrics() -> list[Metric]:
    return METRICS


@hookimpl
def patchlens_studies() -> list[type[Study]]:
    return [Cot, KnapsackStudy, IoiStudy]
