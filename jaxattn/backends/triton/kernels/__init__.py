"""Triton source. Pointer arguments are `Capitalised`, and `S` is the specification that a kernel is compiled for."""
