"""Nests of tensors as Torch programs hold them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch


def map_named(fn: Callable[[str, Any], Any], name: str, tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """`fn(name, leaf)` for each leaf, named like `name['key'][0]`. A mapping that is no pytree becomes a dict."""

    def visit(path: Any, leaf: Any) -> Any:
        leaf_name = name + jax.tree_util.keystr(path)
        return map_named(fn, leaf_name, dict(leaf), is_leaf) if isinstance(leaf, Mapping) else fn(leaf_name, leaf)

    return jax.tree.map_with_path(visit, tree, is_leaf=is_leaf)


def plain(tree: Any) -> Any:
    """`tree` as a pytree."""
    return map_named(lambda _, leaf: leaf, "", tree)


def is_one_cache(node: Any, kv_axis: int | None) -> bool:
    """Whether `node` is a `(k, v)` pair. A list of two tensors is two caches, unless `kv_axis` is None."""
    is_pair = isinstance(node, tuple) or (isinstance(node, list) and kv_axis is None)
    return is_pair and len(node) == 2 and all(isinstance(part, torch.Tensor) for part in node)
