"""What callers ask for, made of plans: activations, metrics, gradients and generated text."""
