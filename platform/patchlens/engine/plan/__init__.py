"""From edits and reads to a plan of index arrays."""
