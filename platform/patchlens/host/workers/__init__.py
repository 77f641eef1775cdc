"""The same steps on Ray's workers."""
