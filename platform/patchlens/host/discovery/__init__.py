"""Finds plugins, installed or loose, and what they declare."""
