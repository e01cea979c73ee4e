"""Hopper kernels in Pallas (Mosaic GPU), and what runs them."""
