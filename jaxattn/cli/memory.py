"""Refuse what would not fit in memory. Linux grants such an allocation, and kills the process when it is filled."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import psutil

from jaxattn.core.rules import INT32_MAX
from jaxattn.engine.engine import Settings
from jaxattn.models.config import Config

_BOOKKEEPING = 200  # about how many bytes the pool's Python objects take for a page


@dataclasses.dataclass(frozen=True)
class Need:
    what: str
    advice: str  # names the flags that decide it
    device_bytes: int = 0  # on each device
    host_bytes: int = 0


def check_caches(settings: Settings, configs: Sequence[Config], dtype: str, devices: int) -> None:
    """`configs` are those of the model and of any draft model."""
    for flag, count in ("--num-pages", settings.num_pages), ("--host-pages", settings.num_host_pages):
        if count * settings.page_size > INT32_MAX:
            raise ValueError(f"{flag} can be at most {INT32_MAX // settings.page_size}, and is {count}")
    _check(_cache_needs(settings, configs, dtype, devices), devices)


def caches_fit_easily(settings: Settings, configs: Sequence[Config], dtype: str, devices: int) -> bool:
    """Whether they would leave half of the free memory."""
    if settings.num_pages * settings.page_size > INT32_MAX:
        return False
    try:
        _check(_cache_needs(settings, configs, dtype, devices), devices, share=0.5)
    except ValueError:
        return False
    return True


def _cache_needs(settings: Settings, configs: Sequence[Config], dtype: str, devices: int) -> list[Need]:
    # KV heads are repeated if there are fewer than devices.
    values = sum(2 * each.num_layers * max(each.num_kv_heads, devices) * each.head_dim for each in configs)
    page = values * settings.page_size * jnp.dtype(settings.kv_dtype or dtype).itemsize
    pages, host_pages = settings.num_pages, settings.num_host_pages
    rows = 4 * settings.max_requests * settings.max_length
    return [
        Need(f"a cache of {pages} pages", "give a smaller --num-pages", pages * page // devices, pages * _BOOKKEEPING),
        Need(
            f"a host cache of {host_pages} pages", "give a smaller --host-pages", 0, host_pages * (page + _BOOKKEEPING)
        ),
        Need("the requests' text", "give a smaller --max-new-tokens or --max-requests", rows, rows),
    ]


def check_step(device_bytes: int, devices: int) -> None:
    advice = "give a smaller --chunk-size, --max-requests, --speculate, --max-new-tokens or --num-pages"
    _check([Need("a step", advice, device_bytes)], devices)


def _check(needs: Sequence[Need], devices: int, share: float = 1.0) -> None:
    """They may take this `share` of what is free."""
    if jax.default_backend() == "cpu":
        on_host = {need: need.host_bytes + need.device_bytes * devices for need in needs}
    else:
        _compare({need: need.device_bytes for need in needs}, share * free_on_devices(devices), "the device's memory")
        on_host = {need: need.host_bytes for need in needs}
    _compare(on_host, share * free_on_host(), "memory")


def _compare(sizes: dict[Need, int], free: float, memory: str) -> None:
    if (total := sum(sizes.values())) > free:
        largest = max(sizes, key=sizes.__getitem__)
        left = max(free - (total - sizes[largest]), 0)
        amounts = f"{sizes[largest] / 2**30:,.2f} GiB of {memory}, but {left / 2**30:,.2f} GiB is free for it"
        raise ValueError(f"{largest.what} needs {amounts}; {largest.advice}")


def free_on_devices(count: int) -> float:
    """On the fullest of them. It is infinite if their allocator does not say."""
    reports = [device.memory_stats() or {} for device in jax.local_devices()[:count]]
    return min((report.get("bytes_limit") or math.inf) - report.get("bytes_in_use", 0) for report in reports)


def free_on_host() -> int:
    return psutil.virtual_memory().available + psutil.swap_memory().free
