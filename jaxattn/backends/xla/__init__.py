"""The backend in plain JAX, which runs on any platform and is tuned for CPUs."""
