"""The result store: DuckDB in, Polars out."""

from patchlens_store.connection import StoreError
from patchlens_store.schema import Column, Table, View, quote
from patchlens_store.store import Store
from patchlens_store.transfer import export, merge, spreadsheet_safe

__all__ = ["Column", "Store", "StoreError", "Table", "View", "export", "merge", "quote", "spreadsheet_safe"]
