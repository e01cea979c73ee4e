"""Each way of dividing a cache, on 8 simulated devices, against float64 and against one device."""

import dataclasses
import functools
import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from jaxattn import offline
from tests.cases import BF16, E4M3, Case, bits, least_dim
from tests.trees import path_by_path, random_trees

LENGTHS = [(1, 300), (5, 70), (0, 0), (9, 9)] * 2
SCHEMES = {  # the mesh's shape, and what its axes divide
    "heads": ((8,), {"heads": "a"}),
    "requests": ((8,), {"requests": "a"}),
    "context": ((8,), {"context": "a"}),
    "all three": ((2, 2, 2), {"heads": "a", "requests": "b", "context": "c", "consecutive": True}),
}


def make_sharding(scheme, devices=None, kind=AxisType.Auto):
    shape, axes = SCHEMES[scheme]
    mesh = Mesh(
        np.reshape(devices or jax.devices(), shape), tuple("abc"[: len(shape)]), axis_types=(kind,) * len(shape)
    )
    return ja.CacheSharding(mesh, **axes)


def lay_out(case, sharding):
    """Batches of the whole requests and of their new tokens, and the rows that the case's tokens have in each."""
    shares, parts, rng = sharding.size(sharding.requests), sharding.size(sharding.context), np.random.default_rng(0)
    free = [list(part * 56 + rng.permutation(56)) for part in range(parts) for _ in range(shares)]
    table = np.zeros_like(case.table)
    for request, (_, length) in enumerate(case.lengths):
        for column in range(count := -(-length // 16)):  # runs of pages, which start on any device
            part = (request + column * parts // count) % parts
            table[request, column] = free[part * shares + request * shares // len(table)].pop()
    results = []
    for counts in np.array(case.lengths).T[::-1]:
        each = list(zip(*(np.split(x, shares) for x in (counts, np.array(case.lengths)[:, 1], table)), strict=True))
        size = max(own.sum() for own, _, _ in each) + 1
        results.append(ja.Batch.stack([ja.Batch.from_lengths(*x) for x in each], size, parts * 56))
        results.append((np.concatenate([d * size + np.arange(x[0].sum()) for d, x in enumerate(each)]), shares * size))
    return results


def collectives(hlo):
    """The type of each one's result."""
    return re.findall(r"= (.*?) (?:all-\w+|reduce-scatter|collective-\w+|send)(?:-start)?\(", hlo)


def spread(x, rows):
    result = np.zeros((rows[1], *x.shape[1:]), x.dtype)
    result[rows[0]] = x
    return result


@pytest.mark.parametrize(
    ("kernels", "scheme"),
    [
        *(("xla", scheme) for scheme in SCHEMES),
        *(("cpu", scheme) for scheme in SCHEMES),
        *(pytest.param("triton-interpret", scheme, marks=pytest.mark.long) for scheme in SCHEMES),
        pytest.param("mosaic-interpret", "all three", marks=pytest.mark.mosaic),
    ],
)
@pytest.mark.long
def test_writing_and_attending(kernels, scheme):
    fp8, kind = scheme == "all three", AxisType.Explicit if scheme in ("all three", "heads") else AxisType.Auto
    case = Case(LENGTHS, dim=least_dim(kernels, 16), kv_dtype=E4M3 if fp8 else BF16)
    sharding, layout = make_sharding(scheme, kind=kind), "HND" if fp8 else "NHD"
    whole, key_rows, batch, rows = lay_out(case, sharding)
    k, v = (spread(np.concatenate([request[i] for request in case.requests]).astype(BF16), key_rows) for i in (1, 2))
    mask, paths = random_trees(case, 5)
    options = {"sinks": np.arange(8.0), "alibi_slopes": np.linspace(0, 0.02, 8), "sliding_window": 200}

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, q, k, v, whole, batch, mask):
        cache = cache.write(k, v, whole.slots(len(k), 16), layer=1, backend=kernels)
        return cache, ja.paged_attention(
            q, cache, batch, layer=1, tree_mask=mask, return_lse=True, backend=kernels, **options
        )

    sizes = 56 * sharding.size(sharding.pages), 16, 2, case.dim
    cache = ja.KVCache.zeros(*sizes, dtype=case.kv_dtype, layout=layout, num_layers=2, sharding=sharding)
    assert cache.data.addressable_shards[0].data.size * 8 == cache.data.size and cache.num_kv_heads == 2
    batch.validate(cache, num_tokens=rows[1])
    after, result = step(cache, spread(case.q, rows), k, v, whole, batch, spread(mask, rows))
    assert after.data.sharding.is_equivalent_to(NamedSharding(sharding.mesh, sharding.spec(after._pool)), 6)
    case.compare([np.asarray(x)[rows[0]] for x in result], path_by_path(case, paths, **options))


@pytest.mark.long
@pytest.mark.parametrize(
    ("kernels", "options"),
    [
        ("xla", {}),
        ("xla", {"causal": False, "window": (40, 3), "sinks": np.arange(4.0)}),
        ("triton-interpret", {"alibi_slopes": np.linspace(0, 0.1, 4)}),
        pytest.param("mosaic-interpret", {}, marks=pytest.mark.mosaic),
    ],
)
def test_a_context_may_have_its_pages_on_any_devices(kernels, options):
    case = Case([(1, 90), (0, 20), (37, 70), (3, 1)], heads=4, dim=least_dim(kernels, 16), page=8, num_pages=32)
    mesh = Mesh(jax.devices()[:2], ("a",))
    data = jax.device_put(case.cache().data, NamedSharding(mesh, P("a")))
    cache = ja.KVCache.wrap(data, sharding=ja.CacheSharding(mesh, context="a"))
    attend = jax.jit(functools.partial(ja.paged_attention, return_lse=True, backend=kernels, **options))
    case.verify(attend(case.q, cache, case.batch()), **options)


@pytest.mark.long
@pytest.mark.parametrize("bad", [0, -1, 2**24])
def test_one_devices_bad_offset_stays_on_that_device(bad):
    sharding = ja.CacheSharding(Mesh(jax.devices()[:2], ("a",)), requests="a")
    own = ja.Batch([0, 3, 4, 4], [3, 1, 0], [[1], [2], [0]])

    @jax.jit
    def step(first):
        batch, new = ja.Batch.stack([first, own], 4, 3), np.arange(128, dtype=np.float32).reshape(8, 1, 16)
        cache = ja.KVCache.zeros(6, 4, 1, 16, dtype="f4", sharding=sharding).write(0 * new, new, batch.slots(8, 4))
        return batch.slots(8, 4), ja.paged_attention(new, cache, batch)[:, 0, 0]

    slots, out = step(ja.Batch([0, 3, 4, bad], own.seq_lens, own.block_table))
    assert slots.tolist() == [4, 5, 6, 8, 16, 17, 18, 20]
    np.testing.assert_allclose(out, [0, 8, 16, 48, 64, 72, 80, 112], rtol=1e-6)


@pytest.mark.long
def test_under_an_explicit_mesh_with_every_argument_divided():
    sharding, case = make_sharding("requests", kind=AxisType.Explicit), Case([(1, 1)] * 8, dim=16)
    host, (k, v) = ja.KVCache.zeros(1, 16, 2, 16), (np.concatenate([x[i] for x in case.requests]) for i in (1, 2))

    @jax.jit
    def step(cache, q, k, v, lengths, table, mask):
        batch = ja.Batch(range(9), lengths, table)
        cache = ja.keep_path(cache.write(k, v, batch.slots(8, 16)), batch, table * 0)
        paged = ja.paged_attention(q, cache, batch, tree_mask=mask, return_lse=True)
        return cache, paged, ja.varlen_attention(q, k, v, range(9), range(9), return_lse=True)

    arguments = case.q, k, v, np.ones(8, np.int32), np.arange(8)[:, None], np.ones((8, 1), bool)
    with jax.set_mesh(sharding.mesh):
        cache, *results = step(ja.KVCache.zeros(8, 16, 2, 16, sharding=sharding), *jax.device_put(arguments, P("a")))
        host = ja.swap_pages(cache, host, [[5, 0]])
    for result in results:
        case.verify(result)
    assert bits(host.read([0])) == bits((k[5], v[5]))


def test_wrapping_a_caches_own_data_and_replicating_one():
    cache = ja.KVCache.zeros(1, 16, 2, 16, sharding=make_sharding("heads"))
    assert ja.KVCache.wrap(cache.data, sharding=cache.sharding).num_kv_heads == 2
    mesh, case = Mesh(jax.devices()[:2], ("a",)), Case([(1, 9)], dim=16)
    cache = ja.KVCache.wrap(
        jax.device_put(case.cache().data, NamedSharding(mesh, P())), sharding=ja.CacheSharding(mesh)
    )
    case.verify(ja.paged_attention(case.q, cache, case.batch(), return_lse=True, backend="triton-interpret"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.long
def test_a_hosts_batch_and_tree_bring_no_collective(kind):
    sharding = make_sharding("requests", kind=kind)
    q = jax.device_put(np.zeros((16, 2, 16), BF16), NamedSharding(sharding.mesh, P("a")))

    def step(cache, batch, q, mask):
        return ja.paged_attention(q, cache.write(q, q, batch.slots(16, 16)), batch, tree_mask=mask)

    cache, batch = ja.KVCache.zeros(8, 16, 2, 16, sharding=sharding), ja.Batch(range(9), [1] * 8, [[0]] * 8)
    assert not collectives(jax.jit(step).lower(cache, batch, q, np.ones((16, 2), bool)).compile().as_text())


@pytest.mark.parametrize("scheme", ["heads", "all three"])
@pytest.mark.long
def test_reading_copying_swapping_and_keeping_a_path_are_as_on_one_device(scheme):
    slots, new = np.array([0, 5, 6, 7, 18, 20, 30, 31]), np.random.default_rng(0).standard_normal((8, 2, 16), "f4")
    results = []
    for sharding in None, make_sharding(scheme, kind=AxisType.Explicit if scheme == "heads" else AxisType.Auto):
        cache = ja.KVCache.zeros(8, 4, 2, 16, kv_axis=None, sharding=sharding).write(new, -new, slots)
        cache = ja.keep_path(cache.copy_pages([[1, 6]]), ja.Batch([0, 4], [8], [[0, 1]]), [[1, 3]])
        host = ja.swap_pages(cache, ja.KVCache.zeros(2, 4, 2, 16, layout="HND"), [[7, 1]])
        results.append(bits(ja.swap_pages(host, cache, [[1, 2]]).read(np.arange(32))))
    assert results[0] == results[1]


def test_what_would_gather_or_miss_the_cache_is_refused():
    sharding, zeros = make_sharding("requests"), functools.partial(ja.KVCache.zeros, 16, 8, 8, 16)
    named = functools.partial(NamedSharding, sharding.mesh)
    cache, q = zeros(sharding=sharding), np.zeros((8, 8, 16), BF16)
    interleaved = ja.Batch([0, 8], [24], [[0, 2, 1]])
    moved = dataclasses.replace(zeros(), data=jax.device_put(zeros().data, named(P(None, None, None, "a"))))
    in_runs = dataclasses.replace(make_sharding("context"), consecutive=True)
    by_pages = make_sharding("context", kind=AxisType.Explicit)
    explicit = dataclasses.replace(zeros(), data=zeros(sharding=make_sharding("heads", kind=AxisType.Explicit)).data)
    for message, call in [
        ("a sharding of token would gather", lambda: zeros(sharding=named(P(None, None, "a")))),
        (
            "a sharding of dim would gather",
            lambda: ja.KVCache.wrap(jax.device_put(zeros().data, named(P(*[None] * 4, "a")))),
        ),
        ("by requests or by context", lambda: zeros(sharding=named(P("a")))),
        ("3 KV heads on 8 devices", lambda: ja.KVCache.zeros(8, 4, 3, 16, sharding=make_sharding("heads"))),
        ("divided after it was made", lambda: moved.read([0])),
        ("request 1 belongs to pool 1", lambda: ja.paged_attention(q, cache, ja.Batch(range(9), [1] * 8, [[0]] * 8))),
        ("must be consecutive", lambda: ja.paged_attention(q, zeros(sharding=in_runs), interleaved)),
        ("divided after it was made", lambda: jax.jit(lambda cache: cache.read([0]))(explicit)),
        ("divided as .* already", lambda: jax.jit(lambda x: ja.KVCache.wrap(x, sharding=by_pages))(explicit.data)),
        (
            "could gather it",
            lambda: jax.jit(lambda cache: cache.write(q, q, [0] * 8, backend="triton-interpret"))(moved),
        ),
        (r"slots\[1\] is 1", lambda: cache.write(q, q, np.arange(8))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert ja.KVCache.wrap(moved.data).sharding == make_sharding("heads")


WORKER = """
import sys, jax, numpy as np, jaxattn as ja
from tests import reference
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("processes",))
cache = ja.KVCache.zeros(4, 4, 1, 16, dtype="f4", sharding=ja.CacheSharding(mesh, context="processes"))
q, k, v = np.random.default_rng(0).standard_normal((3, 11, 1, 16), "f4")

@jax.jit
def step(cache):
    batch = ja.Batch([0, 11], [11], [[3, 0, 2]])
    return ja.paged_attention(q, cache.write(k, v, batch.slots(11, 4)), batch, sinks=[1.0])

local = ja.KVCache.zeros(1, 4, 1, 16, dtype="f4")
there = ja.swap_pages(local.write(k[:4], v[:4], range(4)), cache, [[0, 3]])
assert (np.asarray(ja.swap_pages(there, local, [[3, 0]]).read(range(4))[0]) == k[:4]).all()
assert len(jax.devices()) == 2 and len(cache.data.addressable_shards) == 1
print(np.abs(np.asarray(step(cache).addressable_data(0)) - reference.attention(q, k, v, sinks=np.ones(1))[0]).max())
"""


@pytest.mark.long
def test_two_processes_share_one_context():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    start = functools.partial(subprocess.Popen, env=environment, stdout=subprocess.PIPE, text=True)
    workers = [start([sys.executable, "-c", WORKER, address, str(rank)]) for rank in range(2)]
    try:
        assert all(float(worker.communicate(timeout=200)[0].split()[-1]) < 1e-5 for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.machine_code
@pytest.mark.parametrize("kernels", ["triton", "mosaic"])
@pytest.mark.parametrize("scheme", ["heads", "requests", "context"])
@pytest.mark.usefixtures("without_listings")
def test_on_8_h100s_only_outputs_and_lses_travel(scheme, kernels):
    sharding = make_sharding(
        scheme, offline.describe_gpus(8), AxisType.Explicit if scheme == "context" else AxisType.Auto
    )
    cache = jax.eval_shape(lambda: ja.KVCache.zeros(2**17, 16, 4, 128, sharding=sharding))
    rows = functools.partial(jax.ShapeDtypeStruct, dtype=BF16)
    q = rows((64, 32, 128), sharding=NamedSharding(sharding.mesh, P(sharding.requests, sharding.heads)))
    k = rows((64, 4, 128), sharding=NamedSharding(sharding.mesh, P(sharding.requests)))

    def step(cache, batch, q, k):
        cache = cache.write(k, k, batch.slots(64, 16), backend=kernels)
        return cache, ja.paged_attention(q, cache, batch, sinks=np.ones(32), backend=kernels)

    report = offline.report(
        step, cache, ja.Batch.from_lengths([], [], [], max_requests=64, max_pages=256), q, k, donate_argnums=0
    )
    assert report.aliased_bytes >= cache.data.size * 2 // 8 and report.temp_bytes < 2**24
    assert not any(kernel.spill_bytes for kernel in report.kernels)
    sizes = {
        int(np.prod([int(n) for n in shape.split(",")]))
        for found in collectives(report.hlo)
        for shape in re.findall(r"\[([\d,]+)\]", found)
    }
    lses, outputs = 64 * 32, 64 * 32 * 128  # XLA may join the two sums into one
    assert sizes <= {lses, outputs, outputs + lses} and bool(sizes) == (scheme == "context")


@pytest.mark.machine_code
def test_a_mesh_axis_cannot_stand_in_for_one_of_the_kernels_own():
    sharding = ja.CacheSharding(Mesh(np.reshape(offline.describe_gpus(2), (2, 1)), ("worker", "role")), heads="worker")
    cache = jax.eval_shape(lambda: ja.KVCache.zeros(8, 16, 2, 64, sharding=sharding))
    attend = functools.partial(ja.paged_attention, backend="mosaic")
    report = offline.report(attend, np.zeros((1, 2, 64), BF16), cache, ja.Batch([0, 1], [1], [[0]]))
    assert "SR_CTAID" in report.kernels[-1].sass and "uses_xla_collective_metadata = true" not in report.hlo
