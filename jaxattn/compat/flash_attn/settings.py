"""The arguments that FlashAttention's attention calls share, read into one value."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.attention.descale import Descales
from jaxattn.compat.common import distance, query_scale
from jaxattn.compat.flash_attn.inputs import per_request
from jaxattn.core import checks, fp8, rules
from jaxattn.core.rules import Window


@dataclasses.dataclass(frozen=True)
class FlashSettings:
    """What a call asks for, apart from where its queries and keys are."""

    causal: bool
    window: Window
    chunk: int | None
    dynamic_causal: jax.Array | None  # bool [B]
    descales: Descales
    output_scale: jax.Array | None
    empty_lse: float
    options: dict[str, Any]  # for `paged_attention`, apart from the mask

    @classmethod
    def parse(cls, given: Mapping[str, Any], num_requests: int, kv_heads: int, kv_dtype: np.dtype) -> Self:
        """`given` are the call's arguments by name."""
        q = given["q"]
        # FlashAttention reads a descale only for an fp8 input, and the engines pass them whatever the dtype.
        q_descale = given["q_descale"] if q.dtype in fp8.FORMATS else None
        kv_descales = (given["k_descale"], given["v_descale"]) if kv_dtype in fp8.FORMATS else (None, None)
        chunk = given["attention_chunk"]
        return cls(
            causal=rules.flag("causal", given["causal"]),
            window=_window(given["window_size"]),
            chunk=None if chunk is None else checks.static_int("attention_chunk", chunk, minimum=0) or None,
            dynamic_causal=_dynamic_causal(given.get("dynamic_causal"), num_requests),
            descales=Descales.parse(num_requests, kv_heads, q_descale, *kv_descales),
            output_scale=parse_output_scale(given.get("output_scale"), given["out"]),
            empty_lse=np.inf if _version(given["fa_version"], given["ver"]) == 2 else -np.inf,
            options=_options(given, num_requests),
        )

    @property
    def is_local(self) -> bool:
        return self.window != (None, None) or self.chunk is not None


def _options(given: Mapping[str, Any], num_requests: int) -> dict[str, Any]:
    q, scale, slopes = given["q"], given["softmax_scale"], given["alibi_slopes"]
    heads, sinks = q.shape[-2], either(given, "s_aux", "sinks")
    if slopes is not None:
        slopes = checks.floats("alibi_slopes", slopes, [(heads,), (num_requests, heads)])
    has_qv = given["qv"] is not None or given.get("q_v") is not None
    values = given["v_cache"] if "v_cache" in given else given["v"]
    width = q.shape[-1] + (values.shape[-1] if has_qv else 0)
    dtype = None if given["out"] is None else given["out"].dtype
    return {
        "scale": checks.floats("softmax_scale", width**-0.5 if scale is None else scale, [()]),
        "soft_cap": None if given["softcap"] is None else rules.cap("softcap", given["softcap"]),
        "alibi_slopes": slopes,
        "sinks": None if sinks is None else checks.floats("sinks", sinks, [(heads,)], logits=True),
        "q_scale": query_scale(q),
        "out_dtype": dtype if given.get("output_scale") is None else np.dtype(np.float32),
        "return_lse": rules.flag("return_softmax_lse", given["return_softmax_lse"]),
        # One split is how the engines ask for results that do not depend on the batch. Any other number is a hint.
        "batch_invariant": checks.static_int("num_splits", given["num_splits"], minimum=-1) == 1,
    }


def either(given: Mapping[str, Any], name: str, synonym: str) -> Any:
    """An argument that vLLM and SGLang name differently."""
    if given[name] is not None and given[synonym] is not None:
        raise ValueError(f"{name} and {synonym} are two names for one argument, so give only one")
    return given[synonym] if given[name] is None else given[name]


def parse_output_scale(scale: Any, out: Any) -> jax.Array | None:
    """What the result is divided by, to be stored as e4m3."""
    if scale is None:
        return None
    if out is not None and out.dtype != fp8.E4M3:
        raise TypeError(f"with output_scale the output must be {fp8.E4M3}, got {out.dtype}")
    return checks.floats("output_scale", scale, [()], positive=True)


def _version(fa_version: Any, ver: Any) -> int:
    if ver is not None and fa_version not in (2, ver):
        raise ValueError(f"fa_version and ver are two names for one argument, got {fa_version!r} and {ver!r}")
    name, version = ("fa_version", fa_version) if ver is None else ("ver", ver)
    if version not in (2, 3, 4):
        raise ValueError(f"{name} must be 2, 3 or 4, got {version!r}")
    return version


def _window(window_size: Any) -> Window:
    if window_size is None:
        return None, None
    if len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {window_size!r}")
    return rules.window(
        "window_size", [None if side is None else distance("window_size", side) for side in window_size]
    )


def _dynamic_causal(flags: Any, num_requests: int) -> jax.Array | None:
    if flags is None:
        return None
    return per_request("dynamic_causal", jnp.asarray(flags, np.int32), num_requests) != 0


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> None:
    """Return None, which both engines take to mean that there is no schedule to keep.

    FlashAttention 3 computes its work list here, to share it among layers. Our calls make their own from the lengths.

    Args:
        *args: vLLM's or SGLang's description of the batch, which is not needed.
        **kwargs: Likewise.
    """
