"""Methods that change activations and measure what follows."""
