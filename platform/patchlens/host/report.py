"""A report as one self-contained HTML file, with its figures also saved beside it."""

import base64
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from patchlens import figures
from patchlens.contracts.study import Report, Section
from patchlens.host.stored import Run
from patchlens_store import Store

_TABLE_ROWS = 100


def write_report(report: Report, store: Store, out: Path) -> Path:
    (out / "figures").mkdir(parents=True, exist_ok=True)
    sections: list[dict[str, Any]] = []
    for section in report.sections:
        frame, image = store.sql(section.sql), None
        name = re.sub(r"[^a-z0-9]+", "-", section.title.lower()).strip("-")[:80]
        if not name or any(name == earlier["id"] for earlier in sections):  # Or one figure would overwrite another.
            name = f"{name or 'section'}-{len(sections) + 1}"
        if section.draw and not frame.is_empty():
            figure, path = figures.new_figure(), out / "figures" / f"{name}.png"
            section.draw(frame, figure)
            figure.savefig(path, dpi=110)
            image = base64.b64encode(path.read_bytes()).decode()
        shown = {"id": name, "image": image, "frame": frame.head(_TABLE_ROWS), "rows": frame.height}
        sections.append(vars(section) | shown | {"sql": inspect.cleandoc(section.sql)})
    template = Environment(loader=PackageLoader("patchlens.host"), autoescape=True).get_template("report.html")
    (out / "report.html").write_text(template.render(report=report, sections=sections), encoding="utf-8")
    return out / "report.html"


def report_of_runs(title: str, runs: Sequence[Run]) -> Report:
    """Each run's own figure and its strongest results."""
    sections = []
    for run in runs:
        options = {**run.info["model_options"], **run.info["task_options"], **run.params}
        caption = ", ".join(f"{key}={value}" for key, value in options.items() if value not in (None, [], False))
        (count,) = run.store.records("SELECT count(*) AS n FROM examples WHERE run_id = ?", [run.run_id])
        sample = f"{count['n']} examples" + ("" if run.status == "done" else f" so far: the run is {run.status}")

        def draw(_: object, figure: figures.Figure, run: Run = run) -> None:
            run.plot(figure)

        sections.append(Section(f"{run.run_id}: {run.title}", caption, sample, run.headline_query(), draw))
        sections.append(Section(f"{run.run_id}: strongest results", "", sample, run.headline_query()))
    return Report(title, f"{len(runs)} runs from {runs[0].store.path.name}.", sections)
