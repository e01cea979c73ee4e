"""The bridge's calls on FlashInfer, or in plain Torch."""
