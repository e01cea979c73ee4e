"""The backend in plain JAX, which runs on any platform and needs no compiler but XLA."""
