"""The kernels pass the race check, and stop passing when any one synchronisation is removed or moved."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
import pytest
from jax.extend.core import subjaxprs

from jaxattn.backends.interpret import backends
from jaxattn.backends.interpret import mosaic as interpreter
from jaxattn.backends.interpret.mosaic.memory import Global
from jaxattn.backends.interpret.mosaic.ordering import KernelFault
from jaxattn.backends.target import Gpu
from tests.cases import BF16, E4M3, Case, LatentCase

pytestmark = pytest.mark.mosaic

SYNCHRONISATIONS = {"barrier_wait", "barrier_arrive", "commit_smem", "wgmma_wait", "wait_smem_to_gmem"}
# Several pieces, long enough to go round every pipeline, that start and end in the middle of a page.
LENGTHS = {"prefill": [(70, 1190), (9, 27), (9, 11)], "decode": [(1, 1190), (1, 27), (2, 1110), (1, 11)]}
LATENT_LENGTHS = {"latent": [(5, 290), (3, 27), (3, 11)], "latent decode": [(1, 290), (1, 27), (1, 270), (1, 11)]}
KERNELS = [
    pytest.param("prefill", BF16, marks=pytest.mark.floor, id="prefill"),
    pytest.param("decode", BF16, id="decode"),
    pytest.param("prefill", E4M3, id="fp8 prefill"),
    pytest.param("decode", E4M3, id="fp8 decode"),
    pytest.param("latent", BF16, id="latent"),
    pytest.param("latent decode", BF16, id="latent decode"),
]


@functools.cache
def record(kernel, kv_dtype):
    """The jaxpr of a launch that gave the right answer, and a function that runs it again."""
    launches, run_grid = [], interpreter.run_grid

    def spy(launch, buffers):
        launches.append((launch, [(x.name, x.values.copy(), x.written is not None) for x in buffers]))
        run_grid(launch, buffers)

    if kernel in LENGTHS:
        case, window = Case(LENGTHS[kernel], heads=4, kv_heads=1, kv_dtype=kv_dtype), 1100
    else:
        case, window = LatentCase(LATENT_LENGTHS[kernel], kv_dtype=kv_dtype), 250
    with mock.patch.object(backends, "GPU", Gpu(90, 1)):
        with mock.patch.object(interpreter, "run_grid", spy):
            case.check("mosaic-interpret", sliding_window=window)
        jax.clear_caches()
    launch, buffers = launches["decode" not in kernel]
    assert kernel.split()[-1] in launch.params["name"]

    def run():
        with np.errstate(all="ignore"):
            run_grid(launch, [Global(*buffer) for buffer in buffers])

    return launch.params["jaxprs"][0], run


def walk(jaxpr):
    yield jaxpr
    for inner in subjaxprs(jaxpr):
        yield from walk(inner)


def name(eqn):
    return eqn.primitive.name.removesuffix("_p")


def source(eqn):
    frames = [frame for frame in eqn.source_info.traceback.frames if "mosaic/kernels" in frame.file_name]
    return f"{name(eqn)} at " + " < ".join(f"{f.file_name.rpartition('/')[2]}:{f.line_num}" for f in frames[:3])


@contextlib.contextmanager
def rewritten(jaxpr, eqns):
    before, jaxpr.eqns[:] = list(jaxpr.eqns), eqns
    try:
        yield
    finally:
        jaxpr.eqns[:] = before


def fault(run):
    try:
        run()
    except KernelFault as error:
        return str(error)


@pytest.mark.parametrize(("kernel", "kv_dtype"), KERNELS)
def test_every_synchronisation_is_missed_when_it_is_removed(kernel, kv_dtype):
    top, run = record(kernel, kv_dtype)
    assert fault(run) is None
    outcomes = []
    for jaxpr in walk(top):
        for i, eqn in enumerate(list(jaxpr.eqns)):
            if name(eqn) in SYNCHRONISATIONS:
                instead = []
            elif eqn.params.get("wait_n") is not None:
                instead = [eqn.replace(params={"wait_n": eqn.params["wait_n"] + 1})]
            else:
                continue
            with rewritten(jaxpr, [*jaxpr.eqns[:i], *instead, *jaxpr.eqns[i + 1 :]]):
                outcomes.append((source(eqn), fault(run)))
    assert len(outcomes) > 20
    assert [where for where, outcome in outcomes if outcome is None] == []


@pytest.mark.parametrize(("kernel", "kv_dtype"), KERNELS[:2])
def test_a_stage_released_while_a_wgmma_reads_it_is_a_race(kernel, kv_dtype):
    """The wait for PV is put off until just after V's stage is released. Every number would still be right here."""
    top, run = record(kernel, kv_dtype)
    outcomes = []
    for jaxpr in walk(top):
        eqns = list(jaxpr.eqns)
        for i in (i for i, eqn in enumerate(eqns) if name(eqn) == "wgmma_wait"):
            assert name(eqns[i + 1]) == "barrier_arrive"
            with rewritten(jaxpr, [*eqns[:i], eqns[i + 1], eqns[i], *eqns[i + 2 :]]):
                outcomes.append(fault(run))
    assert outcomes
    for outcome in outcomes:
        assert outcome.startswith("race: a TMA load") and "after a wgmma" in outcome
