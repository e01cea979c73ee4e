"""Keep the command's compiled programs on disk, in JAX's persistent compilation cache.

JAX finds a program by its text, the jaxlib version, the XLA flags and the devices' topology. A CPU's topology lists its
instruction sets, so machines that share a home folder never load code that they cannot run.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxattn.backends import verdicts
from jaxattn.cli.results import note

_FOLDER, _LEAST_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


@dataclasses.dataclass
class ProgramCache:
    stored: int = 0  # how many programs were not found, and have been added

    def count(self, event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_misses":
            self.stored += 1


@contextlib.contextmanager
def opened() -> Iterator[ProgramCache | None]:
    """Turn the cache on, and afterwards restore JAX's settings. It gives None if no programs can be kept."""
    folder = _folder()
    if not folder:
        yield None
        return
    changes: dict[str, Any] = {_FOLDER: folder}
    if _LEAST_SECONDS.upper() not in os.environ:
        changes[_LEAST_SECONDS] = 0.0  # JAX's default leaves out the small programs
    before = {name: jax.config.values[name] for name in changes}
    cache = ProgramCache()
    _configure(changes)
    jax.monitoring.register_event_listener(cache.count)
    try:
        yield cache
    finally:
        jax.monitoring.unregister_event_listener(cache.count)
        _configure(before)


def _folder() -> str | None:
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    if (chosen := jax.config.values[_FOLDER]) is not None:
        return chosen
    folder = verdicts.folder() / "programs"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # whoever can write here can run code as the user
        if os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            return str(folder)
    note(f"jaxattn: warning: compiled programs are not kept, because {folder} cannot be written; set XDG_CACHE_HOME")
    return None


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads the settings only once otherwise
