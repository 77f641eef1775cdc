"""Exact, fast mechanistic interpretability, with plugins and every result in DuckDB.

Each name is imported when first used, so that querying results does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import patchlens.contracts.sources  # noqa: F401 - It notes the helpers that are imported from here on.

if TYPE_CHECKING:
    from patchlens.contracts.adapter import Adapter, Attend, Family, ModelSource, Site, standard_sites
    from patchlens.contracts.address import Address, Component
    from patchlens.contracts.hooks import hookimpl
    from patchlens.contracts.inputs import Components, OtherTask, Records, SavedTensor
    from patchlens.contracts.method import Context, Method, Results, Trainer
    from patchlens.contracts.metric import Metric, Output
    from patchlens.contracts.options import Listed, Resolved, option, required
    from patchlens.contracts.rows import Row, Saved, View
    from patchlens.contracts.standing import StandingEdit
    from patchlens.contracts.study import Finding, Report, Section, Study, Verdict
    from patchlens.contracts.task import Example, Span, Task
    from patchlens.engine.checks.checks import verify
    from patchlens.engine.edits import Activations, Edit, EditContext, Pointwise, Read, Sweep, example_ids
    from patchlens.engine.model import Model, check_cells
    from patchlens.engine.passes.kernels import linear
    from patchlens.engine.passes.plain import grouped
    from patchlens.engine.passes.precision import attention_dtype, has_float64
    from patchlens.engine.passes.tap import Tap
    from patchlens.engine.readout.decoding import Decoded
    from patchlens.engine.readout.gradients import Gradients, Trace
    from patchlens.engine.text.prompts import Prompt, check_same_length
    from patchlens.errors import PatchlensError
    from patchlens.host.api import delete, export, label, load, merge, run, runs, show, sql, study, train
    from patchlens.host.discovery.registry import Registry
    from patchlens.host.identity.fingerprint import cache_folder, digest_files
    from patchlens.host.lab import Lab
    from patchlens.host.progress import progress
    from patchlens.host.stored import Run

_MODULES = {
    "contracts.adapter": "Adapter Attend Family ModelSource Site standard_sites",
    "contracts.address": "Address Component",
    "contracts.hooks": "hookimpl",
    "contracts.inputs": "Components OtherTask Records SavedTensor",
    "contracts.method": "Context Method Results Trainer",
    "contracts.metric": "Metric Output",
    "contracts.options": "Listed Resolved option required",
    "contracts.rows": "Row Saved View",
    "contracts.standing": "StandingEdit",
    "contracts.study": "Finding Report Section Study Verdict",
    "contracts.task": "Example Span Task",
    "engine.checks.checks": "verify",
    "engine.edits": "Activations Edit EditContext Pointwise Read Sweep example_ids",
    "engine.readout.decoding": "Decoded",
    "engine.readout.gradients": "Gradients Trace",
    "engine.passes.kernels": "linear",
    "engine.model": "Model check_cells",
    "engine.passes.plain": "grouped",
    "engine.passes.precision": "attention_dtype has_float64",
    "engine.text.prompts": "Prompt check_same_length",
    "engine.passes.tap": "Tap",
    "errors": "PatchlensError",
    "host.api": "delete export label load merge run runs show sql study train",
    "host.identity.fingerprint": "cache_folder digest_files",
    "host.lab": "Lab",
    "host.progress": "progress",
    "host.discovery.registry": "Registry",
    "host.stored": "Run",
}
# fmt: off
__all__ = [
    "Activations", "Adapter", "Address", "Attend", "Component", "Components", "Context", "Decoded", "Edit",
    "EditContext", "Example", "Family", "Finding", "Gradients", "Lab", "Listed", "Method", "Metric", "Model",
    "ModelSource", "OtherTask", "Output", "PatchlensError", "Pointwise", "Prompt", "Read", "Records", "Registry",
    "Report", "Resolved", "Results", "Row", "Run", "Saved", "SavedTensor", "Section", "Site", "Span", "StandingEdit",
    "Study", "Sweep", "Tap", "Task", "Trace", "Trainer", "Verdict", "View", "attention_dtype", "cache_folder",
    "check_cells", "check_same_length", "delete", "digest_files", "example_ids", "export", "grouped", "has_float64",
    "hookimpl", "label", "linear", "load", "merge", "option", "progress", "required", "run", "runs", "show", "sql",
    "standard_sites", "study", "train", "verify",
]
# fmt: on

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(import_module(f"patchlens.{module}"), name))
        raise AttributeError(f"module 'patchlens' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
