"""Greedy generation: a scheduler on the host, and one jitted step on the device."""

import functools
from collections.abc import Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.attention import paged_problem
from jaxattn.backends.problem import Problem
from jaxattn.batch import Batch
from jaxattn.cache import KVCache
from jaxattn.models.config import Config
from jaxattn.models.llama import Llama
from jaxattn.serving.scheduler import Request, Scheduler

PAGE_SIZE = 16
MAX_REQUESTS = 16
MAX_TOKENS = 128
# About what a CPU copies in the time that XLA takes to compile one more layer for it.
_BYTES_PER_LAYER_COMPILED = 25 * 10**9


@functools.partial(jax.jit, static_argnames="backend", donate_argnames="cache")
def step(model: Llama, cache: KVCache, batch: Batch, tokens: jax.Array, backend: str) -> tuple[KVCache, jax.Array]:
    """Returns the cache, and the likeliest next token of each request, or -1 if its logits are not numbers."""
    cache, logits = model(cache, batch, tokens, backend=backend)
    return cache, jnp.where(jnp.isfinite(logits.max(axis=-1)), logits.argmax(axis=-1), -1)


def check_prompts(config: Config, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> None:
    for number, prompt in enumerate(prompts, start=1):
        if not len(prompt):
            raise ValueError(f"prompt {number} is empty")
        if len(prompt) + max_new_tokens > config.max_length:
            raise ValueError(
                f"prompt {number} does not fit: it has {len(prompt)} tokens and may get {max_new_tokens} more, "
                f"but the model's limit is {config.max_length}"
            )
        if max(prompt) >= config.vocab_size:
            raise ValueError(f"prompt {number} has token {max(prompt)}, but the model knows {config.vocab_size}")


def attention_of(config: Config, dtype: str) -> Problem:
    """A call like the model's, in shapes alone, from which to tell the backend that will serve it."""
    cache = jax.eval_shape(lambda: KVCache.zeros(1, PAGE_SIZE, config.num_kv_heads, config.head_dim, dtype=dtype))
    q = np.zeros((1, config.num_heads, config.head_dim), jnp.dtype(dtype))
    return paged_problem(q, cache, Batch.from_lengths([1], [1], [[0]]))


def is_short_job(model: Llama, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> bool:
    """Whether a CPU finishes sooner with `model.scanned()`, which compiles one layer but copies weights as it runs."""
    steps = sum(map(len, prompts)) // MAX_TOKENS + max_new_tokens * -(-len(prompts) // MAX_REQUESTS)
    layer_bytes = sum(x.nbytes for x in jax.tree.leaves(model.layers)) // model.config.num_layers
    return steps * layer_bytes < _BYTES_PER_LAYER_COMPILED


class Engine:
    """Serves a fixed list of prompts. A step has up to `max_requests` requests and `max_tokens` tokens."""

    def __init__(
        self,
        model: Llama,
        prompts: Sequence[Sequence[int]],
        *,
        max_new_tokens: int,
        stop_tokens: Collection[int] = (),
        backend: str = "auto",
        max_requests: int = MAX_REQUESTS,
        max_tokens: int = MAX_TOKENS,
    ) -> None:
        check_prompts(model.config, prompts, max_new_tokens)
        self.requests = [Request(prompt, max_new_tokens) for prompt in prompts]
        self._model, self._stop_tokens, self._backend = model, stop_tokens, backend
        self._max_requests = min(max_requests, max_tokens, len(prompts))
        # A step is padded to one of two sizes: a token for each request, or a whole chunk.
        chunk = min(max_tokens, sum(map(len, prompts)))
        self._sizes = sorted({self._max_requests, chunk} if max_new_tokens > 1 else {chunk})

        needs = sorted(request.pages_needed(PAGE_SIZE) for request in self.requests)
        self._max_pages, num_pages = needs[-1], sum(needs[-self._max_requests :])
        self._cache = model.new_cache(num_pages, PAGE_SIZE)
        self._scheduler = Scheduler(num_pages, PAGE_SIZE, self._max_requests, chunk)
        for request in self.requests:
            self._scheduler.add(request)

    def compile(self) -> None:
        """Compile the step for each size now, by running it on nothing but padding."""
        for size in self._sizes:
            self._run([], size)

    def steps(self) -> Iterator[None]:
        """Serve the requests, yielding after each step."""
        while work := self._scheduler.next_step():
            num_tokens = sum(len(chunk) for _, chunk in work)
            predictions = self._run(work, min(size for size in self._sizes if size >= num_tokens))
            for (request, chunk), token in zip(work, predictions, strict=False):
                if token < 0:
                    raise ValueError(f"the model's logits for prompt {self.requests.index(request) + 1} are not finite")
                self._scheduler.advance(request, len(chunk), token, self._stop_tokens)
            yield

    def _run(self, work: Sequence[tuple[Request, list[int]]], size: int) -> list[int]:
        batch = Batch.from_lengths(
            [len(chunk) for _, chunk in work],
            [request.num_cached + len(chunk) for request, chunk in work],
            [request.pages for request, _ in work],
            max_requests=self._max_requests,
            max_pages=self._max_pages,
        )
        tokens = np.array([token for _, chunk in work for token in chunk], np.int32)
        tokens = np.pad(tokens, (0, size - len(tokens)))
        self._cache, predictions = step(self._model, self._cache, batch, tokens, self._backend)
        return predictions.tolist()
