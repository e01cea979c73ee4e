"""The `jaxattn` command."""

from jaxattn.cli.commands import main

__all__ = ["main"]
