"""Say so when a call is compiled for another platform than the one that its backend was chosen for.

A backend is chosen while a function is traced, for JAX's default device. The platform is settled only when the function
is lowered: by where its arguments are, or by `jax.export`.
"""

import warnings
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxattn.backends.registry import BACKENDS, PORTABLE
from jaxattn.backends.target import Target

_NO_KERNELS = (
    "jaxattn is using its slow XLA backend on a GPU, because the function was traced for {traced_for}. To get the GPU "
    "kernels, trace it under `with jax.default_device(gpu)`; without a GPU, `jaxattn.offline.describe_gpu` gives one."
)


def watched(x: jax.Array, named: str | None, traced_for: str) -> jax.Array:
    """`x`, unchanged. Lowering it raises where the `named` backend cannot run.

    `None` stands for XLA as the automatic choice on a device without kernels. Lowering for an NVIDIA GPU then warns.
    """
    if named is not None and BACKENDS[named].platform is None:
        return x
    return _watch.bind(x, named=named, traced_for=traced_for)


def watched_for(x: jax.Array, named: str | None, target: Target) -> jax.Array:
    """The same for a choice of `selection`. An automatic one on a GPU falls back by itself, and needs no watching."""
    return x if named is None and target.platform == "gpu" else watched(x, named, target.name)


def _lower(context: mlir.LoweringRuleContext, x: Any, *, named: str | None, traced_for: str) -> list[Any]:
    for platform in context.platforms or context.module_context.platforms:
        if named is None:
            if platform == "cuda":
                warnings.warn(_NO_KERNELS.format(traced_for=traced_for), RuntimeWarning, stacklevel=1)
        elif platform != BACKENDS[named].platform:
            raise NotImplementedError(
                f"backend {named!r} was chosen for {traced_for}, but the function is being compiled for {platform}; "
                f'use "auto" or "{PORTABLE.name}"'
            )
    return [x]


_watch = Primitive("jaxattn_watch_platform")
_watch.def_impl(lambda x, **_: x)
_watch.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_watch, _lower)
ad.deflinear2(_watch, lambda cotangent, x, **_: [cotangent])
batching.defvectorized(_watch)
