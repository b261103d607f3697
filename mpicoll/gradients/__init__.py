"""What PyTorch, Paddle and JAX share: each call's gradient, read from its one declaration."""
