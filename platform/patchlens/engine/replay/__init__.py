"""The executor that computes only what an edit or a difference can reach."""
