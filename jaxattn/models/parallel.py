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
    if heads % count or inner % count or kv_heads % count and count % kv_heads:  # noqa: RUF021
        sizes = f"{heads} heads, {kv_heads} KV heads and an MLP of {inner}"
        raise ValueError(f"a model with {sizes} cannot be divided among {count} devices")


def shard(model: Llama, mesh: Mesh) -> Llama:
    """From a model with unrolled layers, which is best kept on the CPU. KV heads are repeated if there are too few."""
    config, count = model.config, mesh.size
    check_divisible(config, count)
    kv_heads = max(config.num_kv_heads, count)
    q, k = np.split(
        np.arange((config.num_heads + config.num_kv_heads) * config.head_dim), [config.num_heads * config.head_dim]
    )
    keys = np.repeat(k.reshape(config.num_kv_heads, -1), kv_heads // config.num_kv_heads, axis=0)
    parts = {"qkv": [q, keys, keys + k.size], "gate_up": np.split(np.arange(2 * config.intermediate_size), 2)}
    order = {name: np.hstack([part.reshape(count, -1) for part in each]).ravel() for name, each in parts.items()}

    def place(name: str, weight: jax.Array) -> jax.Array:
        if (columns := order.get(name.removesuffix("_bias"))) is not None:
            return jax.device_put(
                np.asarray(weight)[..., columns], NamedSharding(mesh, P(*[None] * (weight.ndim - 1), _AXIS))
            )
        return jax.device_put(weight, NamedSharding(mesh, P(_AXIS) if name in ("o", "down") else P()))

    assert isinstance(model.layers, list)
    layers: list[Layer] = [{name: place(name, weight) for name, weight in layer.items()} for layer in model.layers]
    rest = dataclasses.replace(model, layers=[], config=dataclasses.replace(config, num_kv_heads=kv_heads), mesh=mesh)
    return dataclasses.replace(rest.beside(rest), layers=layers)
