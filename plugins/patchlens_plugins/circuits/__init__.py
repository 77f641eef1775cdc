"""Methods that find and test the paths through a model."""
