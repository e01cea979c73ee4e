"""How a cache is divided among devices, and gathers and scatters that leave each part where it is."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxattn.core import checks, indexing, rules
from jaxattn.core.metadata import first_true
from jaxattn.core.pool import Pool, PoolData

type Axes = str | tuple[str, ...] | None
type MakeIndex = Callable[..., indexing.Index]  # from a device's pool, its first page, and further arrays


@dataclasses.dataclass(frozen=True)
class CacheSharding:
    """The axes of `mesh` that divide a cache. They can be combined, and the cache is replicated over any other.

    Page numbers stay global. Where pages are divided, each device holds an equal run of them, in the mesh's order.

    Attributes:
        mesh: The devices.
        heads: Each device has some KV heads, and attends for their query heads. If there are fewer KV heads than
            devices, each is stored on several. So is a `LatentCache`, which is whole on each of these devices.
        requests: Each device has a pool of its own, and an equal share of the batch's requests and of its rows.
            `Batch.stack` lays a batch out so.
        context: Each device has part of a request's keys. Results are merged by LSE.
        consecutive: A promise that the pages which a request has on any one device are consecutive in its table.
            Attention over `context` then needs no loop, and so fits in a CUDA graph.
    """

    mesh: Mesh
    _: dataclasses.KW_ONLY
    heads: Axes = None
    requests: Axes = None
    context: Axes = None
    consecutive: bool = False
    _copies: int = dataclasses.field(default=1, repr=False)  # of each KV head

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(self.mesh).__name__}")
        if rules.flag("consecutive", self.consecutive) and not self.context:
            raise ValueError("consecutive is for a cache that is sharded by context")
        used = [name for axes in (self.heads, self.requests, self.context) for name in names(axes)]
        if len(set(used)) < len(used) or not set(used) <= set(self.mesh.axis_names):
            raise ValueError(f"heads, requests and context must be distinct axes of {self.mesh.axis_names}, got {used}")

    @classmethod
    def parse(cls, sharding: Any, pool: Pool) -> Self:
        """Check that it fits `pool`. A `NamedSharding` of the cache's data is accepted if it divides only heads."""
        if isinstance(sharding, NamedSharding):
            if len(sharding.spec) > len(pool.axes):
                raise ValueError(f"sharding is {sharding.spec}, but the cache's axes are {pool.axes}")
            by_axis = {axis: axes for axis, axes in zip(pool.axes, sharding.spec, strict=False) if axes}
            if by_axis.keys() - {"head", "page"}:
                raise ValueError(f"a sharding of {', '.join(by_axis)} would gather the cache; divide heads or pages")
            if "page" in by_axis:
                raise ValueError("pages can be divided by requests or by context; say which with a CacheSharding")
            sharding = cls(sharding.mesh, heads=by_axis.get("head"))  # type: ignore[arg-type]
        if not isinstance(sharding, cls):
            raise TypeError(f"sharding must be a CacheSharding or a NamedSharding, got {type(sharding).__name__}")
        heads, devices, pools = (
            pool.num_kv_heads,
            sharding.size(sharding._kv_heads(pool)),
            sharding.size(sharding.pages),
        )
        if heads % devices and devices % heads:
            raise ValueError(f"{heads} KV heads on {devices} devices would gather the cache; one must divide the other")
        if pool.num_pages % pools:
            raise ValueError(
                f"num_pages must be a multiple of the {pools} devices that divide them, got {pool.num_pages}"
            )
        return dataclasses.replace(sharding, _copies=max(devices // heads, 1))

    @property
    def pages(self) -> tuple[str, ...]:
        return names(self.requests) + names(self.context)

    def _kv_heads(self, pool: Pool) -> Axes:
        """The axes that divide the pool's heads. Those in `heads` divide the queries' in any case."""
        return None if pool.latent else self.heads

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[name] for name in names(axes))

    def spec(self, pool: Pool) -> P:
        return P(*({"page": self.pages or None, "head": self.heads}.get(axis) for axis in pool.axes))

    def local(self, pool: Pool) -> Pool:
        pages, heads = pool.num_pages // self.size(self.pages), pool.num_kv_heads // self.size(self._kv_heads(pool))
        return dataclasses.replace(pool, num_pages=pages, num_kv_heads=heads)

    def index(self, axes: Axes) -> Any:
        """Inside `map`: this device's place along `axes`."""
        return lax.axis_index(axes) if axes else 0

    def map(self, fn: Callable[..., Any], out_specs: Any, *pairs: tuple[Any, Any]) -> Any:
        """`fn` on each device's part of each `(pytree, specs)`."""

        def pin(x: Any) -> Any:
            """Left to itself, XLA would divide a host's indices for this call, and then gather them for the next."""
            from_host = checks.is_traced(x) and x.dtype == jnp.int32 and jax.typeof(x).sharding.mesh.empty
            constrain = jax.sharding.reshard if self.mesh.explicit_axes else lax.with_sharding_constraint
            return constrain(x, NamedSharding(self.mesh, P())) if from_host and self.requests else x

        return map_parts(self.mesh, fn, out_specs, *((jax.tree.map(pin, tree), specs) for tree, specs in pairs))

    def check_batch(self, pool: Pool, num_tokens: int | None, starts: np.ndarray, *requests: np.ndarray) -> None:
        """Each request's rows and pages must be within its devices' reach. `requests`: the lengths and the table."""
        seq_lens, table = requests
        shares, each = self.size(self.requests), self.size(self.context)
        for request, (length, pages) in enumerate(zip(seq_lens, table, strict=True)):
            share, used = request * shares // (len(starts) - 1), pages[: -(-length // pool.page_size)]
            devices = used[used >= 0] // self.local(pool).num_pages
            if (devices // each != share).any():
                raise ValueError(f"request {request} belongs to pool {share}, but has pages {used.tolist()}")
            if self.consecutive and np.count_nonzero(np.diff(devices)) >= max(len(set(devices)), 1):
                raise ValueError(
                    f"request {request}: its pages on each device must be consecutive, got {used.tolist()}"
                )
            first, stop = starts[request], starts[request + 1]
            rows = (num_tokens or 0) // shares
            if rows and length > 0 and first < stop and not share * rows <= first < stop <= (share + 1) * rows:
                raise ValueError(f"request {request} has rows {first} to {stop}, outside its device's; see Batch.stack")

    def check_slots(self, pool: Pool, slots: np.ndarray) -> None:
        shares = self.size(self.requests)
        share = np.arange(len(slots)) * shares // max(len(slots), 1)
        elsewhere = (slots >= 0) & (slots // max(pool.num_slots // shares, 1) != share)
        if (row := first_true(elsewhere)) is not None:
            raise ValueError(f"slots[{row}] is {slots[row]}, but that row is written to pool {share[row]}")


def names(axes: Axes) -> tuple[str, ...]:
    return () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)


def map_parts(mesh: Mesh, fn: Callable[..., Any], out_specs: Any, *pairs: tuple[Any, Any]) -> Any:
    """`jax.shard_map` over `(pytree, specs)` pairs, on automatic and explicit axes alike."""

    def placed(spec: P, tree: Any) -> Any:
        """On explicit axes, `shard_map` takes only arguments that are divided as it asks."""
        kept = P(*(tuple(name for name in names(axes) if name in mesh.explicit_axes) or None for axes in spec))
        return jax.sharding.reshard(tree, NamedSharding(mesh, kept)) if mesh.explicit_axes else tree

    specs = tuple(spec for _, spec in pairs)
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=out_specs, check_vma=False)
    return mapped(*jax.tree.map(placed, specs, tuple(tree for tree, _ in pairs)))


def gather_kv(
    sharding: CacheSharding | None, pool: Pool, data: PoolData, head_axis: int, make_index: MakeIndex, *arrays: Any
) -> tuple[jax.Array, jax.Array]:
    """K and V at an index. Only they travel: each device gives zeros for the pages that it does not have."""
    if sharding is None:
        return indexing.gather_kv(pool, data, make_index(pool, 0, *arrays))
    local = sharding.local(pool)

    def gather(data: PoolData, arrays: Any) -> tuple[jax.Array, jax.Array]:
        found = indexing.gather_kv(
            local, data, make_index(local, sharding.index(sharding.pages) * local.num_pages, *arrays)
        )
        bits = jnp.dtype(f"uint{8 * pool.storage_dtype.itemsize}")
        k, v = (lax.psum(x.view(bits), sharding.pages).view(x.dtype) if sharding.pages else x for x in found)
        return k, v

    by_head = P(*[None] * head_axis, sharding._kv_heads(pool))
    return sharding.map(gather, by_head, (data, sharding.spec(pool)), (arrays, P()))


def scatter_kv(
    sharding: CacheSharding | None,
    pool: Pool,
    data: PoolData,
    values: tuple[jax.Array, jax.Array],
    head_axis: int,
    make_index: MakeIndex,
    *arrays: Any,
) -> PoolData:
    if sharding is None:
        return indexing.scatter_kv(pool, data, make_index(pool, 0, *arrays), *values)
    local, spec = sharding.local(pool), sharding.spec(pool)

    def scatter(data: PoolData, values: tuple[jax.Array, jax.Array], arrays: Any) -> PoolData:
        index = make_index(local, sharding.index(sharding.pages) * local.num_pages, *arrays)
        return indexing.scatter_kv(local, data, index, *values)

    by_head = P(*[None] * head_axis, sharding._kv_heads(pool))
    return sharding.map(scatter, spec, (data, spec), (values, by_head), (arrays, P()))
