"""Methods that look at a model without changing it."""
