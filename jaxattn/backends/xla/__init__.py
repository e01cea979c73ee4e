"""The backend in plain JAX, which runs on any platform and is tuned for CPUs."""

from jaxattn.backends.xla.attention import attend
from jaxattn.backends.xla.write import write

__all__ = ["attend", "write"]
