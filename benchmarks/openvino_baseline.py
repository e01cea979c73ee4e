"""OpenVINO's PagedAttention operator, the native CPU kernel of its own serving stack, on the same keys and values.

It has its own pool, in its own layout, with shuffled blocks. The operator always writes the new tokens before it
attends, so its time includes that.
"""

import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import ml_dtypes
import numpy as np

import jaxattn as ja
from jaxattn.offline.workloads import Workload

_BLOCK = 32  # tokens; the only size that the CPU kernel takes
_NUMPY_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def version() -> str | None:
    """None if OpenVINO is not installed."""
    return importlib.metadata.version("openvino") if importlib.util.find_spec("openvino") else None


def paged_attention(workload: Workload, q: jax.Array, cache: ja.KVCache) -> dict[str, Callable[[], np.ndarray]]:
    """Functions that compute the workload, one for each cache type that is at least as precise as the workload's.

    OpenVINO's bfloat16 kernel needs bfloat16 instructions. Without them it computes in float32, on a float16 cache,
    which has the same bytes, or on a float32 one, which it need not convert.
    """
    if workload.fp8:
        raise NotImplementedError("OpenVINO has no fp8 cache")
    types = [("f32", "f32")]
    if q.dtype == ml_dtypes.bfloat16:
        native = "BF16" in _import().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        types.append(("bf16", "bf16") if native else ("f32", "f16"))
    return {f"{storage} cache": _bind(workload, q, cache, compute, storage) for compute, storage in types}


def _bind(workload: Workload, q: jax.Array, cache: ja.KVCache, compute: str, storage: str) -> Callable[[], np.ndarray]:
    """The inputs are bound here, so a call copies neither them nor its output."""
    inputs = _inputs(workload, np.asarray(q), np.asarray(cache.data), compute, storage)
    request = _compile(workload, inputs, compute, storage).create_infer_request()
    for name, array in inputs.items():
        request.set_tensor(name, _tensor(array))

    def run() -> np.ndarray:
        request.infer(share_outputs=True)
        return request.get_output_tensor().data.view(_NUMPY_TYPES[compute]).reshape(q.shape)

    return run


def _import() -> ModuleType:
    # Importing the model converter reports to Intel if the telemetry package is there. OpenVINO loads without it.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def _inputs(workload: Workload, q: np.ndarray, pool: np.ndarray, compute: str, storage: str) -> dict[str, np.ndarray]:
    """The operator's inputs that change from step to step, by name.

    The kernel reads the blocks behind a window only to mask them, so the requests are given without those.
    """
    past_lens = workload.seq_lens - workload.query_lens
    first_visible = np.maximum(0, past_lens + 1 - (workload.sliding_window or workload.seq_lens))
    dropped = first_visible // _BLOCK * _BLOCK
    block_counts = -(-(workload.seq_lens - dropped) // _BLOCK)
    block_begins = np.cumulative_sum(block_counts, include_initial=True)
    blocks = np.random.default_rng(0).permutation(block_begins[-1])
    heads = (workload.num_kv_heads, workload.head_dim)
    caches = np.zeros((2, len(blocks), workload.num_kv_heads, _BLOCK, workload.head_dim), _NUMPY_TYPES[storage])
    new_tokens = []
    for request, pages in enumerate(workload.page_lists()):
        own_blocks = blocks[block_begins[request] : block_begins[request + 1]]
        tokens = pool[pages].swapaxes(0, 1).reshape(2, -1, *heads)[:, dropped[request] : workload.seq_lens[request]]
        new_tokens.append(tokens[:, -workload.query_lens[request] :])
        padded = np.pad(tokens, ((0, 0), (0, -tokens.shape[1] % _BLOCK), (0, 0), (0, 0)))
        caches[:, own_blocks] = padded.reshape(2, -1, _BLOCK, *heads).swapaxes(2, 3).astype(caches.dtype)
    key, value = np.concatenate(new_tokens, axis=1).reshape(2, len(q), -1).astype(_NUMPY_TYPES[compute])
    return {
        "query": q.reshape(len(q), -1).astype(key.dtype),
        "key": key,
        "value": value,
        "key_cache": caches[0],
        "value_cache": caches[1],
        "past_lens": (past_lens - dropped).astype(np.int32),
        "subsequence_begins": np.cumulative_sum(workload.query_lens, include_initial=True).astype(np.int32),
        "block_indices": blocks.astype(np.int32),
        "block_indices_begins": block_begins.astype(np.int32),
    }


def _constants(workload: Workload, longest: int) -> dict[str, np.ndarray]:
    """The operator's remaining inputs, in its order. An empty array or a zero turns a feature off."""
    zero, no_ints, no_floats = np.zeros((), np.int32), np.zeros(0, np.int32), np.zeros(0, np.float32)
    return {
        "scale": np.array(workload.head_dim**-0.5, np.float32),
        "sliding_window": np.array(workload.sliding_window or 0, np.int32),
        "alibi_slopes": no_floats,
        "max_context_len": np.array(longest, np.int32),
        "score_aggregation_window": no_ints,
        "rotated_block_indices": no_ints,
        "rotation_deltas": no_ints,
        "rotation_trig_lut": no_floats,
        "xattention_threshold": no_floats,
        "xattention_block_size": zero,
        "xattention_stride": zero,
        "sinks": no_floats,
        "adaptive_rkv_start_size": zero,
        "adaptive_rkv_evictable_sizes": no_ints,
        "adaptive_rkv_diversity_block_set_indices": no_ints,
        "adaptive_rkv_diversity_block_set_indices_begins": no_ints,
        "token_type_ids": no_ints,
        "qq_bias": np.zeros(0, np.uint8),
        "qq_bias_begins": no_ints,
    }


def _compile(workload: Workload, inputs: dict[str, np.ndarray], compute: str, storage: str) -> Any:
    """A model of the one operator."""
    ov = _import()
    parameters = [
        ov.opset13.parameter([-1, *array.shape[1:]], _element_type(array), name=name) for name, array in inputs.items()
    ]
    longest = int(np.max(inputs["past_lens"] + workload.query_lens))
    constants = [ov.op.Constant(array) for array in _constants(workload, longest).values()]
    attention = ov.op._PagedAttentionExtension([node.output(0) for node in parameters + constants])
    for side in "kv":
        attention.get_rt_info()[f"num_{side}_heads"] = workload.num_kv_heads
        attention.get_rt_info()[f"{side}_head_size"] = workload.head_dim
    settings = {
        "PERFORMANCE_HINT": "LATENCY",  # every core works on the one request
        "INFERENCE_PRECISION_HINT": compute,
        "KV_CACHE_PRECISION": storage,  # the default is 8-bit integers
    }
    model = ov.Core().compile_model(ov.Model([attention.output(0)], parameters), "CPU", settings)
    for name in ("key_cache", "value_cache"):
        if (found := model.input(name).element_type.get_type_name()) != storage:
            raise RuntimeError(f"OpenVINO was asked to keep its {name} in {storage}, and chose {found}")
    return model


def _tensor(array: np.ndarray) -> Any:
    """A copy in OpenVINO's own memory, which is aligned as its kernels like and lives as long as the request."""
    tensor = _import().Tensor(_element_type(array), array.shape)
    tensor.data.view(array.dtype)[...] = array
    return tensor


def _element_type(array: np.ndarray) -> Any:
    ov = _import()
    return ov.Type.bf16 if array.dtype == ml_dtypes.bfloat16 else ov.Type(array.dtype)
