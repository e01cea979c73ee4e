import functools
import re

import jax
import numpy as np
import pytest
import torch

import jaxattn as ja
from jaxattn import offline
from jaxattn.serving.engine import Engine, step
from tests.models.tiny import load, save_tiny


def test_requests_that_queue_and_are_chunked_get_what_they_would_alone(tmp_path, compilations):
    theirs = save_tiny(tmp_path, eos_token_id=9)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(97, size=n).tolist() for n in (70, 1, 16, 33, 2, 17, 5)]
    options = {"max_new_tokens": 20, "stop_tokens": {9}, "max_requests": 3, "max_tokens": 13}
    engine = Engine(load(tmp_path).scanned(), prompts, **options)
    engine.compile()
    compilations.clear()
    assert len(list(engine.steps())) > 20
    assert not compilations
    for prompt, request in zip(prompts, engine.requests, strict=True):
        ids = torch.tensor([prompt])
        want = theirs.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=20)
        assert request.generated == want[0, len(prompt) :].tolist()
    assert {len(request.generated) == 20 for request in engine.requests} == {True, False}


@pytest.mark.machine_code
@pytest.mark.parametrize("scanned", [False, True], ids=["unrolled", "scan"])
def test_on_an_h100_a_step_copies_no_cache_plans_once_and_is_captured(tmp_path, scanned):
    save_tiny(tmp_path, num_hidden_layers=3, head_dim=64)
    model = load(tmp_path, "bfloat16")
    cache = jax.eval_shape(lambda: model.new_cache(2**18, 16))
    # One token, which makes V a contiguous slice of QKV; and a chunk, which uses both kinds of tile.
    tokens, requests = (1, 1) if scanned else (64, 4)
    batch = ja.Batch.from_lengths([], [], [], max_requests=requests, max_pages=32)
    arguments = model.scanned() if scanned else model, cache, batch, np.zeros(tokens, np.int32)
    compile_step = functools.partial(offline.report, functools.partial(step, backend="auto"), donate_argnums=1)
    report = compile_step(*arguments)

    assert report.aliased_bytes >= cache.data.size * 2 and report.temp_bytes < 2**26
    schedules = [
        set(line) for line in re.findall(r"custom-call\(([^,]*), ([^,]*),.*op_name=\S*attention_kernel", report.hlo)
    ]
    planning = [line for line in report.hlo.splitlines() if "jaxattn_schedule" in line]
    assert planning and not any("/while/" in line for line in planning)
    if scanned:
        assert len(schedules) == 1
        # By default XLA captures a loop's body, but neither the loop nor the few kernels after it.
        assert set(report.uncaptured) <= {"While", "CustomKernel"}
        options = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE"}
        assert compile_step(*arguments, compiler_options=options).uncaptured == ()
    else:
        assert len(schedules) == 6 and len(set.union(*schedules)) == 4  # three layers share two schedules' arrays
        assert report.uncaptured == ()
