"""Built-in methods, metrics and studies."""

from patchlens import Method, Metric, Study, hookimpl
from patchlens_plugins.ablation import Ablation
from patchlens_plugins.attention import Attention
from patchlens_plugins.attribution import Attribution
from patchlens_plugins.evaluate import Evaluate
from patchlens_plugins.faithfulness import Faithfulness
from patchlens_plugins.flow import Flow
from patchlens_plugins.generate import Generate
from patchlens_plugins.histogram import Histogram
from patchlens_plugins.logit_attribution import LogitAttribution
from patchlens_plugins.logit_lens import LogitLens
from patchlens_plugins.metrics import METRICS
from patchlens_plugins.patching import Patching
from patchlens_plugins.path_patching import PathPatching
from patchlens_plugins.probing import Probing
from patchlens_plugins.spectrum import Spectrum
from patchlens_plugins.studies.cot import Cot
from patchlens_plugins.studies.ioi import IoiStudy
from patchlens_plugins.studies.knapsack import KnapsackStudy


@hookimpl
def patchlens_methods() -> list[type[Method]]:
    causal = [Patching, Ablation, PathPatching, Attribution, Faithfulness]
    reading = [LogitLens, LogitAttribution, Attention, Flow, Probing]
    return [Evaluate, Generate, *causal, *reading, Spectrum, Histogram]  # type: ignore[list-item]


@hookimpl
def patchlens_metrics() -> list[Metric]:
    return METRICS


@hookimpl
def patchlens_studies() -> list[type[Study]]:
    return [Cot, KnapsackStudy, IoiStudy]
