"""A run as users hold it."""

from __future__ import annotations

import copy
import html
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from patchlens.errors import unknown

if TYPE_CHECKING:
    import polars as pl
    import torch
    from matplotlib.figure import Figure

    from patchlens.contracts.method import Producer
    from patchlens_store import Store


class Run:
    """A stored run. `info` is its row of the table `runs`."""

    def __init__(self, store: Store, name: str, producer: Callable[[str], type[Producer] | None]) -> None:
        self.store, self._find_producer = store, producer
        self.info: dict[str, Any] = store.run(name)
        self.run_id: str = self.info["run_id"]
        self.method: str = self.info["method"]
        self.status: str = self.info["status"]
        self.params: dict[str, Any] = self.info["params"]
        self.reused = False  # Whether the call that returned it found it in the store.

    def __repr__(self) -> str:
        return f"<Run {self.run_id}: {self.title}, {self.status}>"

    def _repr_html_(self) -> str:
        return f"<p><b>{html.escape(repr(self)[1:-1])}</b></p>{self.headline()._repr_html_()}"

    @property
    def title(self) -> str:
        model = self.info["model"]
        if model and self.info["model_options"].get("weights") == "random":
            model += " (random weights)"
        return " / ".join(part for part in (self.method, model, self.info["task"]) if part)

    def names(self, *, views: bool) -> list[str]:
        """The method's tables, or its views, in the order declared."""
        if producer := self._find_producer(self.method):
            return [view.name for view in producer.views] if views else [table.table for table in producer.tables]
        query = "SELECT declared_as FROM declarations WHERE method = ? AND (query NOT NULL) = ? ORDER BY rowid"
        return [record["declared_as"] for record in self.store.records(query, [self.method, views])]

    def frame(self, name: str | None = None) -> pl.DataFrame:
        """This run's rows of a table or view: by default, of the method's first table."""
        known = [*self.names(views=False), *self.names(views=True), "examples", "chunks"]
        if name is not None and name not in known:
            raise unknown(f"table of {self.method}", name, known)
        return self.store.rows(self.run_id, name or known[0])

    def headline_query(self) -> str:
        producer = self._find_producer(self.method)
        query = producer.headline if producer and self.status == "done" else None
        name = next(iter(self.names(views=False)), "examples")
        query = query or f'SELECT * EXCLUDE (run_id) FROM "{name}" WHERE run_id = $run LIMIT 10'
        return self._with_id(inspect.cleandoc(query))

    def sql(self, query: str) -> pl.DataFrame:
        """Query the store, with $run for this run's id."""
        return self.store.sql(self._with_id(query))

    def _with_id(self, query: str) -> str:
        return query.replace("$run", f"'{self.run_id}'")

    def headline(self) -> pl.DataFrame:
        """A short table of the strongest results."""
        return self.store.sql(self.headline_query())

    def tensor(self, name: str) -> torch.Tensor:
        import safetensors.torch

        found = self.store.records("SELECT data FROM tensors WHERE run_id = ? AND name = ?", [self.run_id, name])
        if not found:
            saved = self.store.records("SELECT name FROM tensors WHERE run_id = ?", [self.run_id])
            raise unknown(f"tensor of run {self.run_id}", name, [record["name"] for record in saved])
        return safetensors.torch.load(found[0]["data"])["tensor"]

    def plot(self, figure: Figure | None = None) -> Figure:
        """Draw the run from the store alone."""
        from patchlens import figures
        from patchlens.contracts.method import Producer

        figure = figure or figures.new_figure()
        # A method's own figure may count on its summaries, which an unfinished or empty run lacks.
        is_whole = self.status == "done" and not self.headline().is_empty()
        producer = (is_whole and self._find_producer(self.method)) or Producer
        producer.plot(self._with_defaults(producer), figure)
        partial = "" if self.status == "done" else f" ({self.status}: partial results)"
        figure.suptitle(figures.text(self.title + partial), fontsize=10)
        return figure

    def _with_defaults(self, producer: type[Producer]) -> Run:
        """A figure may ask for an option that its method gained after this run was stored."""
        fields = producer.model_fields.items()
        defaults = {
            name: field.get_default(call_default_factory=True)
            for name, field in fields
            if name not in self.params and not field.is_required()
        }
        run = copy.copy(self)
        run.params = defaults | self.params
        return run
