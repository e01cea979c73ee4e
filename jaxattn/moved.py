"""Keep the paths under which public names were released, for imports and for pickles."""

import importlib
import sys

_MODULES = {
    "batch": "cache.batch",
    "cascade": "attention.cascade",
    "merge": "attention.merge",
    "sharding": "core.sharding",
    "tree": "attention.tree",
}


def keep_released_paths() -> None:
    for old, new in _MODULES.items():
        module = importlib.import_module(f"jaxattn.{new}")
        sys.modules[f"jaxattn.{old}"] = module
        setattr(sys.modules["jaxattn"], old, module)
