"""Let a checkout that is not installed import the packages that installing would put inside `jaxattn`."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_PACKAGES = ("jaxattn.bridge", "jaxattn.torch_backend", "jaxattn.torch_common")


class _BesideJaxattn:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(_ROOT)]) if name in _PACKAGES else None


def find_torch_packages() -> None:
    if not (_ROOT / "jaxattn" / "bridge").is_dir():
        sys.meta_path.insert(0, _BesideJaxattn())
