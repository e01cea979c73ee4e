"""What a type checker must conclude. In `make lint`, mypy also fails on an `ignore` that it did not need."""

from typing import assert_type

import jax

import jaxattn as ja
from jaxattn import serving
from jaxattn.backends.interpret.backends import InterpretedMosaic, InterpretedTriton
from jaxattn.backends.mosaic.backend import MosaicBackend
from jaxattn.backends.portable import PortableBackend
from jaxattn.backends.protocol import Backend, TiledBackend
from jaxattn.backends.triton.backend import TritonBackend
from jaxattn.backends.xla.backend import XlaBackend

type Pair = tuple[jax.Array, jax.Array]


def the_result_follows_return_lse(q: jax.Array, cache: ja.KVCache, batch: ja.Batch, unknown: bool) -> None:
    assert_type(ja.paged_attention(q, cache, batch), jax.Array)
    assert_type(ja.paged_attention(q, cache, batch, return_lse=False, sliding_window=4), jax.Array)
    assert_type(ja.paged_attention(q, cache, batch, return_lse=True), Pair)
    assert_type(ja.paged_attention(q, cache, batch, return_lse=unknown), jax.Array | Pair)
    assert_type(ja.varlen_attention(q, q, q, [0, 1], [0, 1]), jax.Array)
    assert_type(ja.varlen_attention(q, q, q, [0, 1], [0, 1], return_lse=True), Pair)
    assert_type(ja.cascade_attention(q, cache, batch, [0, 2]), jax.Array)
    assert_type(ja.cascade_attention(q, cache, batch, [0, 2], return_lse=True), Pair)


def the_result_follows_return_logprobs(logits: jax.Array, rows: jax.Array, unknown: bool) -> None:
    assert_type(serving.sample(logits, rows, rows, temperature=0, top_k=[1, None], top_p=rows, min_p=None), jax.Array)
    assert_type(serving.sample(logits, rows, rows, return_logprobs=True, logprobs_mode="processed"), Pair)
    assert_type(serving.sample(logits, rows, rows, return_logprobs=unknown), jax.Array | Pair)
    serving.sample(logits, rows, rows, logprobs_mode="sampled")  # type: ignore[call-overload]


def misspellings_are_refused(q: jax.Array, cache: ja.KVCache, batch: ja.Batch, configured: ja.BackendName) -> None:
    ja.paged_attention(q, cache, batch, backend="triton")
    ja.paged_attention(q, cache, batch, backend=configured)
    ja.paged_attention(q, cache, batch, backend="tritn")  # type: ignore[call-overload]
    ja.paged_attention(q, cache, batch, softcap=1.0)  # type: ignore[call-overload]
    cache.write(q, q, [0], backend="tritn")  # type: ignore[arg-type]
    serving.Attention(backend="tritn")  # type: ignore[arg-type]


BACKENDS: list[type[Backend]] = [XlaBackend, PortableBackend]
TILED: list[type[TiledBackend]] = [TritonBackend, MosaicBackend, InterpretedTriton, InterpretedMosaic]
