"""Finds plugins, runs them, and keeps their results."""
