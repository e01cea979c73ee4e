"""The device code. `attention` puts a kernel together from the other modules."""
