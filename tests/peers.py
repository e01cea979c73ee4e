"""Attention by code that we did not write: Torch's SDPA, and the Torch references that FlashInfer ships."""

import inspect
import os

import torch
from torch.nn.functional import scaled_dot_product_attention

from jaxattn.torch_backend import launch, translate
from tests.torch_cases import tensor

os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"


def sdpa(case, *, causal=True, scale=None, sliding_window=None, window=(None, None), q_scale=1.0, **options):
    """From the requests as they were made, without pages. A sink is one more key, with a value of zero."""
    slopes, sinks = options.pop("alibi_slopes", None), options.pop("sinks", None)
    assert not options, options
    out = torch.zeros(case.q.shape, dtype=torch.float64)
    left, right = (sliding_window - 1, 0) if sliding_window else window
    for request, start in zip(case.requests, case.starts, strict=False):
        q, k, v = (tensor(x).double().transpose(0, 1) for x in request)
        queries, keys = q.shape[1], k.shape[1]
        visible = torch.ones(queries, keys, dtype=torch.bool)
        visible = visible if left is None else visible.triu(keys - queries - left)
        visible = visible if right is None and not causal else visible.tril(keys - queries + (0 if causal else right))
        bias = torch.zeros(case.heads, queries, keys + 1, dtype=torch.float64)
        if slopes is not None:
            distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys + 1)
            bias -= torch.tensor(slopes)[:, None, None] * distance.abs()
        bias[..., :-1].masked_fill_(~visible, -torch.inf)
        bias[..., -1] = -torch.inf if sinks is None else torch.tensor(sinks)[:, None]
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k * case.k_scale, v * case.v_scale))
        result = scaled_dot_product_attention(q * q_scale, k, v, bias, scale=scale, enable_gqa=True)
        out[start : start + queries] = result.transpose(0, 1)
    return out.numpy()


def check_signatures(call):
    """Every keyword must be one that the installed FlashInfer names, and none that it requires may be missing."""
    function = launch.resolve(call)
    checks = [(function, launch.with_workspace(call, lambda name: None), ())]
    if call.plan is not None:
        plan = function._plan_impl if call.function is translate.DECODE else function.plan  # which takes **kwargs
        checks += [(plan, call.plan, (None,)), (function.run, call.run, (None,))]
    for target, keywords, instance in checks:
        signature = inspect.signature(target)
        assert keywords.keys() <= signature.parameters.keys(), target
        signature.bind(*instance, **keywords)


def _references_have_windows():
    """Those of 0.7.0 ignore `window_left`, although its kernels do not."""
    from flashinfer.trace.templates import attention

    return "window_left" in inspect.getsource(attention._trtllm_paged_attention_reference)


def _in_decodes_window(slots, window_left):
    """By the kernels' rule, a token sees itself and `window_left` keys before it."""
    return [each[-window_left - 1 :] for each in slots]


def _slots(pages, lens, size):
    return [(ids[:, None] * size + torch.arange(size)).flatten()[:n] for ids, n in zip(pages, lens, strict=True)]


def _as_table(slots):
    return torch.nn.utils.rnn.pad_sequence(slots, batch_first=True), torch.tensor([len(each) for each in slots])


def flashinfer_reference(call):
    """What FlashInfer's references give for the arguments that its kernels would get, or None if none applies."""
    from flashinfer.trace.templates import attention

    if call.plan is None:
        if call.arguments["sinks"] is not None:
            return None
        decode = call.function is translate.TRTLLM_DECODE
        run = attention._trtllm_batch_decode_reference if decode else attention._trtllm_batch_context_reference
        fused = torch.stack([x.float() for x in call.arguments["kv_cache"]], dim=1)
        given = launch.with_workspace(call, lambda name: None) | {"kv_cache": fused}
        if decode and given["window_left"] >= 0 and not _references_have_windows():
            size = fused.shape[3]
            slots = _slots(given["block_tables"], given["seq_lens"], size)
            given["block_tables"], given["seq_lens"] = _as_table(_in_decodes_window(slots, given["window_left"]))
            given["kv_cache"] = fused.permute(0, 3, 1, 2, 4).flatten(0, 1)[:, :, :, None]
        return run(**given)

    plan = {name.removeprefix("paged_kv_"): value for name, value in call.plan.items()}
    if plan["logits_soft_cap"] or plan["pos_encoding_mode"] != "NONE":
        return None
    q, size, v_scale = call.run["q"], plan["page_size"], call.run["v_scale"]
    k, v = (x.transpose(1, 2) if call.arguments["kv_layout"] == "HND" else x for x in call.run["paged_kv_cache"])
    k, v = (x.float().flatten(0, 1)[:, None] for x in (k, v))  # pages of one token, since they ignore last_page_len
    lens = (plan["indptr"].diff() - 1) * size + plan["last_page_len"]
    pages = plan["indices"].split(plan["indptr"].diff().tolist())
    slots = _slots(pages, lens, size)
    starts, causal = plan.get("qo_indptr", torch.arange(len(q) + 1)), plan.get("causal", True)
    if not call.run["return_lse"]:
        if call.function is translate.DECODE and plan["window_left"] >= 0 and not _references_have_windows():
            slots = _in_decodes_window(slots, plan["window_left"])
        table, lens = _as_table(slots)
        options = {"bmm1_scale": plan["sm_scale"], "bmm2_scale": v_scale, "window_left": plan["window_left"]}
        return attention._trtllm_paged_attention_reference(
            q, torch.stack([k, v], dim=1), table, lens, causal, kv_layout="NHD", cum_seq_lens_q=starts, **options
        )
    if not causal or plan["window_left"] >= 0 or q.dtype != torch.bfloat16:
        return None
    offsets = torch.nn.functional.pad(lens.cumsum(0), (1, 0))
    run = attention.gqa_paged_prefill_trace.reference
    return run(q, k, v * v_scale, starts, offsets, torch.cat(slots), plan["sm_scale"])
