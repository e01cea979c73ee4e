"""Tensor parallelism: divide a model's heads and its MLP among devices. XLA adds a sum after each of the two."""

import contextlib
import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxattn.models.config import Config
from jaxattn.models.llama import Layer, Llama

_AXIS = "tensor"


def make_mesh(count: int) -> Mesh:
    """Call it before anything else uses JAX, so that a CPU can be divided into enough devices."""
    if jax.config.values["jax_num_cpu_devices"] < count:
        with contextlib.suppress(RuntimeError):  # JAX has started
            jax.config.update("jax_num_cpu_devices", count)
    if len(devices := jax.local_devices()) < count:
        raise ValueError(f"--tensor-parallel is {count}, but JAX has {len(devices)} {devices[0].platform} devices")
    return Mesh(np.array(devices[:count]), (_AXIS,))


def check_divisible(config: Config, count: int) -> None:
    heads, kv_heads, inner = config.num_heads, config.num_kv_heads, config.intermediate_size
    kv_heads_fit = kv_heads % count == 0 or count % kv_heads == 0  # divided, or repeated
    if heads % count or inner % count or not kv_heads_fit:
        sizes = f"{heads} heads, {kv_heads} KV heads and an MLP of {inner}"
        raise ValueError(f"a model with {sizes} cannot be divided among {count} devices")


def shard(model: Llama, mesh: Mesh) -> Llama:
    """From a model with unrolled layers, which is best kept on the CPU. KV heads are repeated if there are too few."""
    config, count = model.config, mesh.size
    check_divisible(config, count)
    kv_heads = max(config.num_kv_heads, count)
    order = _column_orders(config, kv_heads, count)

    def place(name: str, weight: jax.Array) -> jax.Array:
        projection = name.removesuffix("_bias")
        if projection in order:
            by_columns = P(_AXIS) if name.endswith("_bias") else P(None, _AXIS)
            return jax.device_put(np.asarray(weight)[..., order[projection]], NamedSharding(mesh, by_columns))
        return jax.device_put(weight, NamedSharding(mesh, P(_AXIS) if name in ("o", "down") else P()))

    assert isinstance(model.layers, list)
    layers: list[Layer] = [{name: place(name, weight) for name, weight in layer.items()} for layer in model.layers]
    rest = dataclasses.replace(model, layers=[], config=dataclasses.replace(config, num_kv_heads=kv_heads), mesh=mesh)
    return dataclasses.replace(rest.beside(rest), layers=layers)


def _column_orders(config: Config, kv_heads: int, count: int) -> dict[str, np.ndarray]:
    """For each joined projection, an order of its columns that gives each device its share of every part."""
    q_width, k_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    q = np.arange(q_width)
    k_by_head = q_width + np.arange(k_width).reshape(config.num_kv_heads, config.head_dim)
    k = np.repeat(k_by_head, kv_heads // config.num_kv_heads, axis=0)
    v = k + k_width
    gate = np.arange(config.intermediate_size)
    up = gate + config.intermediate_size

    def by_device(*parts: np.ndarray) -> np.ndarray:
        return np.hstack([part.reshape(count, -1) for part in parts]).ravel()

    return {"qkv": by_device(q, k, v), "gate_up": by_device(gate, up)}
