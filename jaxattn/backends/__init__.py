"""What runs a checked call: the `Backend` protocol, its registry, the choice among backends, and each backend."""
