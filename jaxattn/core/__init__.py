"""What every layer builds on: options, masks, the geometry of a pool, fp8, checks and ragged arithmetic."""
