import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
import torch

from jaxattn import offline
from jaxattn.engine import runner
from jaxattn.engine.engine import Engine, Settings
from jaxattn.models import parallel
from tests.models.tiny import load, save_tiny

SMALL = Settings(num_pages=14, max_length=90, max_requests=4, token_buckets=(4, 13), page_size=4, stop_tokens={9})


def greedy(theirs, prompt, count):
    ids = torch.tensor([prompt])
    return theirs.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)[0].tolist()


@pytest.mark.long
def test_a_soak_of_arrivals_forks_and_cancellations(tmp_path, compilations):
    theirs = save_tiny(tmp_path, eos_token_id=9)
    engine = Engine(load(tmp_path).scanned(), dataclasses.replace(SMALL, num_host_pages=9, speculate=2))
    runner.step.clear_cache()
    counts_at_checks = []
    engine.compile(forks=True, check_memory=lambda size: counts_at_checks.append(len(compilations)))
    assert len(counts_at_checks) == 2 and counts_at_checks[-1] == len(compilations), "the check's program is run"
    assert runner.step._cache_size() == len(SMALL.token_buckets)
    compilations.clear()

    rng = np.random.default_rng(0)
    texts, requests, forks = rng.integers(10, 97, (5, 30)).tolist(), [], 0
    for _ in range(2000):
        live, dice = [request for request in requests if not request.ended], rng.random()
        if dice < 0.12 or not live:
            requests.append(engine.add(texts[rng.integers(5)][: rng.choice([1, 8, 17, 30])], rng.integers(1, 25)))
        elif dice < 0.16:
            requests.append(engine.fork(rng.choice(live), seed=0))
            forks += requests[-1].lease is not None
        elif dice < 0.19:
            engine.cancel(rng.choice(live))
        elif dice < 0.2:
            with pytest.raises(ValueError, match="needs 15 pages, but the cache has 14"):
                engine.add(texts[0], 28)
        engine.step()
    list(engine.steps())

    assert not compilations
    assert (engine.pool.num_free, engine.pool.num_host_free) == (14, 9)
    counts = engine.counts
    assert forks > 9 and counts["preemptions"] > counts["swaps"] > 9 and counts["cached tokens"] > 99
    assert counts["drafted"] > counts["accepted"] > 9
    alone = functools.cache(lambda prompt: greedy(theirs, list(prompt), 24))
    for request in requests:
        want = alone(tuple(request.tokens[: request.prompt_len]))[: request.prompt_len + request.max_new_tokens]
        assert request.tokens == (want[: len(request.tokens)] if request.ended == "cancelled" else want)
    assert {request.ended for request in requests} == {"stop", "length", "cancelled"}


@pytest.mark.long
def test_samples_are_the_same_with_a_draft_model_and_in_a_pool_that_holds_only_a_window(tmp_path):
    save_tiny(tmp_path, "mistral", sliding_window=7)
    model = load(tmp_path).scanned()
    rough = jax.tree.map(lambda x: x * (1 + 0.05 * np.sin(np.arange(x.shape[-1], dtype="f4"))), model)
    prompts = np.random.default_rng(0).integers(97, size=(3, 40)).tolist()
    sampling = dataclasses.replace(SMALL, token_buckets=(13,), temperature=1.5, top_p=0.9, stop_tokens=())

    def run(engine):
        requests = [engine.add(prompt, 30, seed=seed) for seed, prompt in enumerate([*prompts, prompts[0]])]
        list(engine.steps())
        return [request.generated for request in requests]

    cramped = Engine(model, dataclasses.replace(sampling, num_pages=5, speculate=3), rough)
    want = run(Engine(model, dataclasses.replace(sampling, num_pages=99, max_requests=1, prefix_caching=False)))
    assert run(cramped) == want and len(want[0]) == 30 and want[0] != want[3]
    assert cramped.counts["drafted"] > cramped.counts["accepted"] > 9 and cramped.pool.num_free == 5


@pytest.mark.long
def test_four_devices_for_two_kv_heads_with_swapping_and_a_shared_prefix(tmp_path):
    theirs = save_tiny(tmp_path, attention_bias=True, mlp_bias=True, eos_token_id=None)
    model = parallel.shard(load(tmp_path), parallel.make_mesh(4)).scanned()
    changes = {"token_buckets": (13,), "max_requests": 6, "num_host_pages": 20, "cascade_tokens": 16, "num_pages": 20}
    engine, text = Engine(model, dataclasses.replace(SMALL, stop_tokens=(), **changes)), list(range(20, 60))
    prompts = [[1, 2], *(text[:length] for length in (21, 22, 23, 24, 19))]
    assert engine.would_cascade(prompts) and not engine.would_cascade(prompts[:4])
    requests = [engine.add(prompt, 14) for prompt in prompts]
    list(engine.steps())
    assert [request.tokens for request in requests] == [greedy(theirs, prompt, 14) for prompt in prompts]
    assert engine.counts["cascade steps"] and engine.counts["swaps"]


@pytest.mark.machine_code
@pytest.mark.parametrize("scanned", [False, True], ids=["unrolled", "scan"])
def test_on_an_h100_a_step_copies_no_cache_plans_once_and_is_captured(tmp_path, scanned):
    save_tiny(tmp_path, num_hidden_layers=3, head_dim=64)
    model = load(tmp_path, "bfloat16")
    cache = jax.eval_shape(lambda: model.new_cache(2**18, 16))
    # One token, which makes V a contiguous slice of QKV; and a chunk, which uses both kinds of tile.
    tokens, requests = (1, 1) if scanned else (64, 4)
    shapes = (requests,), (requests + 1,), (requests + 1,), (requests, 32), (requests, 0)
    orders = runner.Orders(*(np.zeros(shape, np.int32) for shape in shapes))
    arguments = (model.scanned() if scanned else model,), (cache,), runner.Rows.zeros(requests, 512), orders
    constants = runner.StepConstants(num_tokens=tokens, temperature=0.0, top_p=1.0, backend="auto")
    step = functools.partial(runner.step, constants)
    compile_step = functools.partial(offline.report, step, donate_argnums=1)
    report = compile_step(*arguments)

    assert report.aliased_bytes >= cache.data.size * 2 and report.temp_bytes < 2**26
    schedules = [
        set(line) for line in re.findall(r"custom-call\(([^,]*), ([^,]*),.*op_name=\S*attention_kernel", report.hlo)
    ]
    planning = [line for line in report.hlo.splitlines() if "custom-call(" in line and "schedule_kernel" in line]
    assert len(planning) == 1 and "/while/" not in planning[0]
    if scanned:
        assert len(schedules) == 1
        # By default XLA captures a loop's body, but neither the loop nor the few kernels after it.
        assert set(report.uncaptured) <= {"While", "CustomKernel"}
        options = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE"}
        options["xla_gpu_command_buffer_unroll_loops"] = True
        assert compile_step(*arguments, compiler_options=options).uncaptured == ()
    else:
        assert len(schedules) == 6 and len(set.union(*schedules)) == 4  # three layers share two schedules' arrays
        assert report.uncaptured == ()
