"""The result store: DuckDB in, Polars out."""

from patchlens_store.connection import StoreError
from patchlens_store.schema import Column, Table, View, quote
from patchlens_store.store import Progress, Store
from patchlens_store.transfer import export, merge, spreadsheet_safe
from patchlens_store.writer import now

__all__ = [
    "Column",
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
