"""Let `jax.export` store the functions that take or return our pytrees."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxattn.core.sharding import CacheSharding


def exportable[T: type](cls: T) -> T:
    """For a class that is already a pytree. Its name and its static fields become part of each stored function."""
    name = f"jaxattn.{cls.__name__}"
    if issubclass(cls, tuple):
        jax.export.register_namedtuple_serialization(cls, serialized_name=name)
        return cls

    def from_children(aux_data: Any, children: Any) -> Any:
        leaves = [jax.tree.structure(0)] * len(children)
        node = jax.tree_util.PyTreeDef.from_node_data_and_children(
            jax.tree_util.default_registry, (cls, aux_data), leaves
        )
        return node.unflatten(children)

    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=name,
        serialize_auxdata=lambda static: json.dumps(static, default=_encode).encode(),
        deserialize_auxdata=lambda stored: _with_newer_fields(cls, _decode(json.loads(stored))),
        from_children=from_children,
    )
    return cls


def _with_newer_fields(cls: Any, stored: Any) -> Any:
    """A static field that was added to the end of a dataclass after a function was stored has its default."""
    static = [f for f in dataclasses.fields(cls) if f.metadata.get("static")] if dataclasses.is_dataclass(cls) else []
    return (*stored, *(field.default for field in static[len(stored) :])) if static else stored


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype | type):  # such as jnp.float32
        return {"dtype": jnp.dtype(value).name}
    if isinstance(value, CacheSharding):
        return {"sharding": {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}}
    if isinstance(value, Mesh):
        return {
            "platform": value.devices.flat[0].platform,
            "device_ids": value.device_ids.tolist(),
            "axis_names": value.axis_names,
            "axis_types": [kind.name for kind in value.axis_types],
        }
    raise TypeError(f"jaxattn cannot store {value!r}, a static field of an exported function's argument")


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "dtype" in value:
        return jnp.dtype(value["dtype"])
    if "sharding" in value:
        return CacheSharding(**{name: _decode(field) for name, field in value["sharding"].items()})
    return _mesh(**value)


def _mesh(platform: str, device_ids: list[Any], axis_names: list[str], axis_types: list[str]) -> Mesh:
    devices, ids = {device.id: device for device in jax.devices(platform)}, np.array(device_ids)
    if not set(ids.flat) <= devices.keys():
        raise ValueError(
            f"the stored cache is sharded over {platform} devices {device_ids}, but there are {[*devices]}"
        )
    grid = np.array([devices[id_] for id_ in ids.flat]).reshape(ids.shape)
    return Mesh(grid, tuple(axis_names), axis_types=tuple(getattr(AxisType, name) for name in axis_types))
