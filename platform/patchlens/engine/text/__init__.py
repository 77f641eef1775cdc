"""From an example to its tokens."""
