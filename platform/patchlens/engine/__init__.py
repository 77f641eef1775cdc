"""Runs a model under edits. Imports neither duckdb nor polars."""
