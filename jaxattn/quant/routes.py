"""Choose what runs a product: XLA, unless it would dequantise the weight into a GPU's memory."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.backends.platforms import watched
from jaxattn.backends.selection import refusal
from jaxattn.backends.target import Gpu, current_target
from jaxattn.quant.common import BF16, F32

KERNEL_BACKENDS = ("triton", "triton-interpret")


@dataclasses.dataclass(frozen=True)
class Route:
    platform: str
    gpu: Gpu | None
    kernel: bool  # our Triton kernel, which is interpreted if there is no GPU
    named: str | None = None  # the backend, unless the choice was ours

    def dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """`a @ b.mT` in float32, for operands whose values fit in bfloat16."""
        dtype = F32 if self.platform == "cpu" else BF16
        return jnp.matmul(
            a.astype(dtype), b.astype(dtype).mT, preferred_element_type=F32, precision=lax.Precision.HIGHEST
        )


def choose(backend: str, weight: jax.Array, xla_suffices: Callable[[Gpu], bool] = lambda gpu: False) -> Route:
    target = current_target(weight)
    kernel = backend in KERNEL_BACKENDS
    if kernel and (reason := refusal(backend, target)):
        raise NotImplementedError(f"backend asks for {backend!r}, which cannot run: {reason}")
    if not kernel and backend != "xla" and target.gpu is not None and not xla_suffices(target.gpu):
        reason = refusal("triton", target)
        kernel = reason is None
        if reason:
            warnings.warn(f"jaxattn is dequantising a weight with XLA, not using Triton: {reason}", RuntimeWarning, 1)
    return Route(target.platform, target.gpu, kernel, backend if backend in ("xla", *KERNEL_BACKENDS) else None)


def portable(product: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A route is chosen for JAX's default device. This lets `product` be compiled for operands that are elsewhere."""

    @functools.wraps(product)
    def call(first: jax.Array, *others: Any, route: Route, **options: Any) -> jax.Array:
        if route.named or route.gpu is None:
            first = watched(first, route.named, route.platform)
        on_target = functools.partial(product, first, *others, route=route, **options)
        if route.gpu is None or route.named in KERNEL_BACKENDS:
            return on_target()
        on_host = functools.partial(product, first, *others, route=Route("cpu", None, kernel=False), **options)
        return lax.platform_dependent(cuda=on_target, default=on_host)

    return call
