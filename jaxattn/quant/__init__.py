"""Low-precision number formats."""
