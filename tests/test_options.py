"""Every option of `paged_attention` means the same through each way of calling it, by the float64 reference."""

import dataclasses
import inspect
import typing
from unittest import mock

import jax
import numpy as np
import pytest
import torch

import jaxattn as ja
from jaxattn import bridge, serving, torch_backend
from jaxattn.attention import calls
from jaxattn.backends import dispatch
from jaxattn.core.options import BY_NAME, OPTIONS, VARLEN_OPTIONS
from tests.backends.test_masks import random_mask, random_ranges
from tests.cases import BF16, E4M3, F16, F32, Case
from tests.torch_cases import array, batch_of, kv_of, tensor
from tests.trees import path_by_path, random_trees

LENGTHS = [(5, 21), (1, 9), (7, 7)]
PLAIN = Case(LENGTHS, heads=4, dim=16, dtype=F32, tokens=15)
FP8 = Case(LENGTHS, heads=4, dim=16, dtype=E4M3, tokens=15)
TREE_MASK, TREE_PATHS = random_trees(PLAIN, width=6)  # the last request is too long for it, and stays causal
RANGES, MASK = random_ranges(PLAIN), random_mask(PLAIN, 24)
SLOPES = np.linspace(0.05, 0.6, 12, dtype=np.float32).reshape(3, 4)


@dataclasses.dataclass(frozen=True)
class Sample:
    """A value of one option, with the other options without which it would change nothing."""

    value: object
    others: dict = dataclasses.field(default_factory=dict)
    case: Case = dataclasses.field(default_factory=lambda: PLAIN)


def natural_positions():
    """Each token's place in its request, which in a tree is not its default position."""
    positions = np.concatenate([np.arange(keys - new, keys) for new, keys in LENGTHS])
    return np.pad(positions, (0, len(PLAIN.q) - len(positions)))


SAMPLES = {
    "causal": [Sample(False), Sample(np.False_)],
    "scale": [Sample(0.6)],
    "sliding_window": [Sample(3), Sample(np.int64(3), {"causal": False})],
    "window": [Sample((3, 1), {"causal": False}), Sample((None, 1), {"causal": False}), Sample((2, 5))],
    "soft_cap": [Sample(1.5)],
    "alibi_slopes": [Sample(SLOPES[0]), Sample(SLOPES)],
    "sinks": [Sample(np.array([1.0, -np.inf, 3.0, 0.0], np.float32))],
    "q_scale": [Sample(0.5, case=FP8), Sample(SLOPES[:, :2].copy(), case=FP8)],
    "tree_mask": [Sample(TREE_MASK), Sample(TREE_MASK, {"sliding_window": 2, "alibi_slopes": SLOPES[0]})],
    "tree_positions": [Sample(natural_positions(), {"tree_mask": TREE_MASK, "alibi_slopes": SLOPES[0]})],
    "key_ranges": [Sample(RANGES), Sample(RANGES, {"alibi_slopes": SLOPES[0], "sinks": SLOPES[1]})],
    "mask": [Sample(MASK), Sample(np.packbits(MASK, axis=1, bitorder="little"))],
    "out_dtype": [Sample(F16)],
    "return_lse": [Sample(True, {"return_lse": False})],
    "batch_invariant": [Sample(True)],
}
EACH_SAMPLE = [
    pytest.param(name, sample, id=f"{name}-{index}", marks=pytest.mark.long if index else ())
    for name, samples in SAMPLES.items()
    for index, sample in enumerate(samples)
]


def through_jax(case, options):
    return ja.paged_attention(case.q, case.cache(), case.batch(), **options)


def through_torch(call, case, options):
    options = {name: tensor(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    result = call(tensor(case.q), kv_of(case), *batch_of(case), **options)
    return tuple(map(array, result)) if isinstance(result, tuple) else array(result)


def through_operator(case, options):
    return through_torch(bridge.paged_attention, case, options)


def through_reference(case, options):
    return through_torch(torch_backend.paged_attention, case, options | {"backend": "reference"})


def through_layer(case, options):
    per_call = {name: x for name, x in options.items() if BY_NAME[name].per_call}
    layer = serving.Attention(**{name: x for name, x in options.items() if name not in per_call})
    step = serving.Step.from_batch(case.batch(), len(case.q), case.page)
    return layer(case.cache(), step, case.q, **per_call)[1]


PATHS = {
    "jax": through_jax,
    "torch operator": through_operator,
    "torch reference": through_reference,
    "serving layer": through_layer,
}


def with_given_positions(case, tree_mask, tree_positions, alibi_slopes):
    """A tree whose tokens are not at their depth, a row at a time. It has no counterpart in `tests.reference`."""
    out, lse = np.zeros(case.q.shape), np.full(case.q.shape[:2], -np.inf)
    for start, request in zip(case.starts, case.requests, strict=False):
        q, k, v = (x.astype(np.float64) for x in request)
        k, v = (np.repeat(x, case.heads // case.kv_heads, axis=1) for x in (k, v))
        count, context = len(q), len(k) - len(q)
        positions = np.concatenate([np.arange(context), tree_positions[start : start + count]])
        for token in range(count):
            new = tree_mask[start + token, :count] if count <= tree_mask.shape[1] else np.arange(count) <= token
            seen = np.concatenate([np.ones(context, bool), new])
            scores = np.einsum("hd,khd->hk", q[token], k[seen]) * case.dim**-0.5
            scores -= alibi_slopes[:, None] * np.abs(positions[seen] - positions[context + token])
            lse[start + token] = np.logaddexp.reduce(scores, axis=1)
            out[start + token] = np.einsum("hk,khd->hd", np.exp(scores - lse[start + token][:, None]), v[seen])
    return out, lse


def check(case, options, result):
    """That `result` is what `options` ask for."""
    assert isinstance(result, tuple)
    options = {name: x for name, x in options.items() if name != "return_lse"}
    assert result[0].dtype == options.pop("out_dtype", BF16 if case is FP8 else F32)
    if "tree_positions" in options:
        wanted = with_given_positions(case, **options)
    elif options.pop("tree_mask", None) is not None:
        wanted = path_by_path(case, TREE_PATHS, **options)
    else:
        wanted = case.expected(**options)
    case.compare(result, wanted)


def options_of(name, sample):
    return {"return_lse": True, **sample.others, name: sample.value}


def keywords(function):
    return {p.name: p.default for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY}


def test_every_option_has_a_sample():
    """So a new option fails here until it has one, and then below until every path has the option."""
    assert SAMPLES.keys() == keywords(ja.paged_attention).keys() - {"layer", "backend"} == BY_NAME.keys()


@pytest.mark.parametrize(
    ("function", "table", "typed"),
    [(ja.paged_attention, OPTIONS, calls.PagedKeywords), (ja.varlen_attention, VARLEN_OPTIONS, calls.VarlenKeywords)],
)
def test_the_signatures_follow_the_table(function, table, typed):
    assert keywords(function).items() >= {option.name: option.default for option in table}.items()
    assert typing.get_type_hints(typed).keys() == keywords(function).keys() - {"return_lse"}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("name", "sample"), EACH_SAMPLE)
@pytest.mark.long
def test_an_option_means_the_same_on_every_path(name, sample, path):
    options = options_of(name, sample)
    check(sample.case, options, PATHS[path](sample.case, options))


@pytest.mark.parametrize(("name", "sample"), [each for each in EACH_SAMPLE if each.values[0] != "batch_invariant"])
def test_a_path_that_ignored_the_option_would_fail(name, sample):
    ignored = {"return_lse": True, **sample.others} | ({"q_scale": 1.0} if name == "q_scale" else {})
    result = through_reference(sample.case, ignored)
    with pytest.raises(AssertionError):
        check(sample.case, options_of(name, sample), result)


@pytest.mark.parametrize("path", ["jax", "torch operator", "serving layer"])
@pytest.mark.long
def test_batch_invariance_reaches_the_backend(path):
    """It changes no value, so the tests above cannot see it. The Torch reference takes one request at a time anyway."""
    jax.clear_caches()
    with mock.patch.object(dispatch, "attend", wraps=dispatch.attend) as attend:
        PATHS[path](PLAIN, {"batch_invariant": True})
    assert attend.call_args.args[1].options.batch_invariant


@pytest.mark.parametrize("path", PATHS)
def test_pages_behind_a_window_may_be_released(path):
    case, options = Case([(2, 40), (1, 9)], heads=4, dim=16, dtype=F32), {"sliding_window": 7, "return_lse": True}
    case.table[0, :2] = -1
    check(case, options, PATHS[path](case, options))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"causal": 1}, TypeError, "causal must be True or False"),
        ({"sliding_window": 2, "window": (1, 0)}, ValueError, "not both"),
        ({"window": 3}, TypeError, "window must be a pair"),
        ({"soft_cap": float("nan")}, ValueError, "soft_cap must be positive and finite"),
        ({"alibi_slopes": SLOPES[:2]}, ValueError, r"alibi_slopes must have shape \(4,\) or \(3, 4\)"),
        ({"sinks": np.full(4, np.inf, np.float32)}, ValueError, "sinks must be finite"),
        ({"tree_mask": TREE_MASK, "causal": False}, ValueError, "needs causal=True"),
        ({"tree_mask": TREE_MASK[1:]}, ValueError, r"tree_mask must have shape \[15, n <= 64\]"),
        ({"tree_mask": TREE_MASK.astype(np.int32)}, TypeError, "tree_mask.dtype"),
        ({"tree_positions": natural_positions()}, ValueError, "needs a tree_mask"),
        ({"key_ranges": RANGES[1:]}, ValueError, r"key_ranges must have shape \[15, 2\]"),
        ({"key_ranges": RANGES.astype(np.float32)}, TypeError, "key_ranges"),
        ({"key_ranges": RANGES, "sliding_window": 2}, ValueError, "cannot be given with sliding_window"),
        ({"key_ranges": RANGES, "mask": MASK}, ValueError, "cannot be given with mask"),
        ({"mask": MASK[1:]}, ValueError, r"mask must have shape \[15, max_keys\]"),
        ({"mask": MASK[:, :20]}, ValueError, "request 0 has 21 keys, but mask covers only 20"),
        ({"mask": MASK.astype(np.float32)}, TypeError, "mask.dtype"),
        ({"mask": MASK.astype(np.uint8)}, ValueError, "8 keys in a byte"),
        ({"out_dtype": "int32"}, TypeError, "out_dtype must be one of"),
    ],
)
def test_every_path_refuses_the_same(options, error, message, path):
    with pytest.raises(error, match=message):
        PATHS[path](PLAIN, options)


@pytest.mark.long
@pytest.mark.floor
@pytest.mark.parametrize(("name", "sample"), [each for each in EACH_SAMPLE if each.id.endswith("-0")])
def test_the_operator_takes_each_option_under_torch_compile(name, sample):
    torch.compiler.reset()
    compiled, options = torch.compile(bridge.paged_attention, fullgraph=True, backend="eager"), options_of(name, sample)
    in_torch = options | ({"out_dtype": getattr(torch, options["out_dtype"].name)} if "out_dtype" in options else {})
    check(sample.case, options, through_torch(compiled, sample.case, in_torch))
