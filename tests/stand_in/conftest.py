"""The files here are named `on_*.py`, so that only `tests/test_devices.py` runs them, in a process of their own."""

import pytest


@pytest.fixture
def cards():
    """The stand-in, which gets its settings back after the test."""
    from device import cards

    settings = {name: getattr(cards, name) for name in ("memory", "has_float64", "shapes_only")}
    cards.start_counting()
    yield cards
    vars(cards).update(settings)
