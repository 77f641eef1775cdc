"""Methods that fit something to activations."""
