"""The Triton kernels of the experts: routing, sorting the picks by expert, the grouped product and the sum."""
