"""One run: its request, its steps and chunks, and its record in the store."""
