"""Calls on a sharded cache, in which each device runs an ordinary backend on its own part."""
