"""The result store: DuckDB in, Polars out."""

from patchlens_store.connection import StoreError
from patchlens_store.frames import spreadsheet_safe
from patchlens_store.schema import Column, Declaration, Table, View, quote
from patchlens_store.sources import MixedRuns
from patchlens_store.store import Progress, Store
from patchlens_store.transfer import export, merge
from patchlens_store.writer import now

__all__ = [
    "Column",
    "Declaration",
    "MixedRuns",
    "Progress",
    "Store",
    "StoreError",
    "Table",
    "View",
    "export",
    "merge",
    "now",
    "quote",
    "spreadsheet_safe",
]
