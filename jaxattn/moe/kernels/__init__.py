"""The Triton kernels of the experts: routing, sorting the picks by expert, and the grouped product."""
