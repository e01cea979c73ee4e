"""A small serving engine: a scheduler on the host, and one jitted step on the device."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxattn.backends.registry import BackendName
from jaxattn.engine import runner
from jaxattn.engine.lookup import LookupIndex
from jaxattn.engine.page_table import PageTable
from jaxattn.engine.scheduler import Request, Scheduler, Work
from jaxattn.models.config import Config
from jaxattn.models.llama import Llama
from jaxattn.serving.buckets import Bucket, Buckets
from jaxattn.serving.moves import move_pages
from jaxattn.serving.pages import Move, PagePool
from jaxattn.serving.sampling import check_sampling

PAGE_SIZE = 16
_LEAST_GROUP = 4  # requests on one prefix; with fewer, cascade's second pass and merge cost more than they save

# It is given the temporary bytes that a step needs on each device, before the step first runs, and may raise.
type MemoryCheck = Callable[[int], None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    num_pages: int
    max_length: int  # of a prompt and its new tokens
    max_requests: int  # in a step
    token_buckets: tuple[int, ...]  # the sizes that steps are padded to; the largest is the longest chunk
    page_size: int = PAGE_SIZE
    num_host_pages: int = 0
    prefix_caching: bool = True
    cascade_tokens: int = 256  # the shortest shared prefix that is worth reading once for all who share it
    speculate: int = 0  # drafts per step: from the draft model if there is one, and otherwise by prompt lookup
    temperature: float = 0.0
    top_p: float = 1.0
    stop_tokens: Collection[int] = ()
    kv_dtype: Any = None  # the model's by default
    backend: BackendName = "auto"


def check_prompt(config: Config, prompt: Sequence[int], max_new_tokens: int, limit: int) -> None:
    """The message continues "prompt N ..."."""
    if not len(prompt):
        raise ValueError("is empty")
    if len(prompt) + max_new_tokens > limit:
        sizes = f"it has {len(prompt)} tokens and may get {max_new_tokens} more"
        raise ValueError(f"does not fit: {sizes}, but the limit is {limit}")
    for token in min(prompt), max(prompt):
        if not 0 <= token < config.vocab_size:
            raise ValueError(f"has token {token}, but the model knows {config.vocab_size}")


class Engine:
    """Requests may be added, forked and cancelled between any two steps."""

    def __init__(self, model: Llama, settings: Settings, draft: Llama | None = None) -> None:
        check_sampling(settings.temperature, settings.top_p)
        self._models = (model, draft) if draft else (model,)
        self._settings = settings
        if draft and (draft.config.vocab_size != model.config.vocab_size or not settings.speculate):
            raise ValueError("a draft model must have the target's vocabulary, and speculate must be at least 1")
        self._buckets = _buckets(settings, settings.token_buckets)
        largest = self._buckets.shapes[-1]

        def caches(num_pages: int, host: bool = False) -> runner.Caches:
            return tuple(m.new_cache(num_pages, settings.page_size, settings.kv_dtype, host=host) for m in self._models)

        self._caches = caches(settings.num_pages)
        self._host: runner.Caches | None = None
        if settings.num_host_pages:
            cpu = jax.local_devices(backend="cpu")[0]
            with jax.default_device(cpu):
                self._host = jax.device_put(caches(settings.num_host_pages, host=True), cpu)
        # Moving pages would commit the state to its device, and committed arguments compile again.
        self._rows = model.beside(runner.Rows.zeros(settings.max_requests, settings.max_length))
        if not model.mesh:  # sharded caches are committed already
            self._caches = model.beside(self._caches)
        self.pool = PagePool(
            settings.num_pages,
            settings.page_size,
            prefix_caching=settings.prefix_caching,
            num_host_pages=settings.num_host_pages,
        )
        self._table = PageTable(largest.requests, largest.pages, settings.page_size)
        self._scheduler = Scheduler(self.pool, largest.requests, largest.tokens, widest_window(self._models))

    @property
    def counts(self) -> collections.Counter[str]:
        """Of "preemptions", "swaps", "cached tokens", "cascade steps", and tokens "drafted" and "accepted"."""
        return self._scheduler.counts

    def add(self, prompt: Sequence[int], max_new_tokens: int, *, seed: int = 0) -> Request:
        """A request that could never be served raises `ValueError`, and changes nothing."""
        config = self._models[0].config
        if max_new_tokens < 1:
            raise ValueError(f"must be allowed a new token, but max_new_tokens is {max_new_tokens}")
        check_prompt(config, prompt, max_new_tokens, min(config.max_length, self._settings.max_length))
        request = Request(list(prompt), len(prompt), max_new_tokens, seed % 2**31)
        self._scheduler.add(request)
        return request

    def fork(self, request: Request, *, seed: int) -> Request:
        """Another request, which goes on from the same tokens with its own randomness."""
        if request.ended:
            raise ValueError(f"a request that has ended ({request.ended}) cannot be forked")
        child = Request(list(request.tokens), request.prompt_len, request.max_new_tokens, seed % 2**31)
        self._scheduler.fork(request, child)
        return child

    def cancel(self, request: Request) -> None:
        if not request.ended:
            self._scheduler.end(request, "cancelled")

    def compile(self, *, forks: bool = False, cascade: bool = False, check_memory: MemoryCheck | None = None) -> None:
        """Compile everything now, by running it on nothing but padding."""
        self.prepare(forks=forks, cascade=cascade, check_memory=check_memory)
        self._buckets.warm_up(lambda _, bucket: self._run([], bucket, None), None)
        if cascade:
            self._buckets.warm_up(lambda _, bucket: self._run([], bucket, []), None)

    def prepare(
        self,
        *,
        forks: bool = False,
        cascade: bool = False,
        check_memory: MemoryCheck | None = None,
        token_buckets: Sequence[int] | None = None,
    ) -> None:
        """Compile everything now, but run no step, which on padding takes as long as on tokens.

        With `token_buckets`, the steps are those of an engine that has these instead, and otherwise the same settings.
        """
        moves = [Move("copy", [])] if forks else []
        if self._host:
            moves += [Move("out", []), Move("in", [])]
        self._move(moves)
        self._set_row(self._num_rows, tokens=[], computed=0, seed=0)  # past the last row, so it writes nothing
        groupings: list[list[int] | None] = [None, []] if cascade else [None]
        for bucket in reversed(_buckets(self._settings, token_buckets or self._settings.token_buckets).shapes):
            for groups in groupings:
                program = runner.step.lower(*self._arguments([], bucket, groups)).compile()
                if check_memory and (memory := program.memory_analysis()):
                    check_memory(memory.temp_size_in_bytes)

    def would_cascade(self, prompts: Sequence[Sequence[int]]) -> bool:
        """Whether enough of the prompts start alike for cascade attention, which takes more compiling."""
        length = self._cascade_pages * self._settings.page_size
        starts = collections.Counter(tuple(prompt[:length]) for prompt in prompts if length and len(prompt) > length)
        largest_group = min(max(starts.values(), default=0), self._buckets.shapes[-1].requests)
        return self._settings.prefix_caching and largest_group >= _LEAST_GROUP

    def step(self) -> list[Request]:
        """Serve one step. Returns the requests that it served, which are none if none is left."""
        work = self._scheduler.next_step(self._propose)
        self._move(self.pool.take_moves())
        for entry in work:
            request = entry.request
            assert request.row is not None
            if not request.row_len:
                self._table.clear(request.row)
                self._set_row(request.row, request.tokens, entry.lease.length, request.seed)
                request.row_len = len(request.tokens)
            self._table.update(request.row, entry.lease)
        if work:
            bucket = self._buckets.fit(
                Bucket(tokens=sum(entry.num_tokens for entry in work), requests=len(work), pages=0)
            )
            work, groups = self._group(work)
            for entry, (count, *tokens) in zip(work, self._run(work, bucket, groups), strict=False):
                self._scheduler.advance(entry, tokens[:count], self._settings.stop_tokens)
        return [entry.request for entry in work]

    def steps(self) -> Iterator[list[Request]]:
        while served := self.step():
            yield served

    @property
    def _num_rows(self) -> int:
        return len(self._rows.seed)

    @property
    def _cascade_pages(self) -> int:
        """How many pages must be shared; 0 if a model has a window, with which there is no cascade."""
        windowed = any(model.config.sliding_window for model in self._models)
        return 0 if windowed else -(-self._settings.cascade_tokens // self._settings.page_size)

    def _group(self, work: list[Work]) -> tuple[list[Work], list[int] | None]:
        """Put the requests that share a long prefix first. Also returns the size of each group, if there is one."""
        pages = self._cascade_pages
        by_page = collections.defaultdict(list)
        for entry in work:
            if 0 < pages * self._settings.page_size <= entry.lease.length:
                by_page[entry.lease.pages[pages - 1]].append(entry)  # whoever shares a page shares all before it
        groups = [group for group in by_page.values() if len(group) >= _LEAST_GROUP]
        if not groups:
            return work, None
        self.counts["cascade steps"] += 1
        grouped = {entry.request: entry for group in groups for entry in group}
        others = [entry for entry in work if entry.request not in grouped]
        return [*grouped.values(), *others], [len(group) for group in groups]

    def _propose(self, request: Request, most: int) -> list[int]:
        count = min(most, self._settings.speculate)
        if len(self._models) > 1:
            return [0] * count  # a draft model's tokens are filled in on the device
        if not count:
            return []
        request.lookup = request.lookup or LookupIndex(request.tokens)
        return request.lookup.drafts(count)

    def _move(self, moves: list[Move]) -> None:
        self._caches, self._host = move_pages(self._caches, self._host, moves)

    def _set_row(self, row: int, tokens: list[int], computed: int, seed: int) -> None:
        values = runner.Rows(
            tokens=np.pad(np.array(tokens, np.int32), (0, self._settings.max_length - len(tokens))),
            length=np.int32(len(tokens)),
            computed=np.int32(computed),
            last_sampled=np.int32(0),
            seed=np.int32(seed),
        )
        self._rows = runner.set_row(self._rows, np.int32(row), values)

    def _run(self, work: Sequence[Work], bucket: Bucket, groups: list[int] | None) -> list[list[int]]:
        self._caches, self._rows, results = runner.step(*self._arguments(work, bucket, groups))
        return results.tolist()

    def _arguments(
        self, work: Sequence[Work], bucket: Bucket, groups: list[int] | None
    ) -> tuple[runner.StepConstants, runner.Models, runner.Caches, runner.Rows, runner.Orders]:
        """Those of `runner.step`. A draft model runs here, since its tokens are among them."""
        settings = self._settings
        orders = self._orders(work, bucket)
        constants = runner.StepConstants(
            num_tokens=bucket.tokens, temperature=settings.temperature, top_p=settings.top_p, backend=settings.backend
        )
        if len(self._models) > 1:
            any_size = dataclasses.replace(constants, num_tokens=0)
            target_cache, draft_cache = self._caches
            draft_cache, drafts = runner.propose(any_size, self._models[1], draft_cache, self._rows, orders)
            self._caches = target_cache, draft_cache
            orders = orders._replace(drafts=drafts)
        if groups is not None:
            most_groups = max(bucket.requests // _LEAST_GROUP, 1)
            sizes = np.pad(np.array(groups, np.int32), (1, most_groups - len(groups)))
            orders = orders._replace(groups=sizes.cumsum(dtype=np.int32))
        return constants, self._models, self._caches, self._rows, orders

    def _orders(self, work: Sequence[Work], bucket: Bucket) -> runner.Orders:
        mapping = np.full(bucket.requests, -1, np.int32)
        num_tokens = np.zeros(bucket.requests + 1, np.int32)  # after a leading 0, so that their sums are offsets
        num_logits = np.zeros(bucket.requests + 1, np.int32)
        drafts = np.zeros((self._num_rows, self._settings.speculate), np.int32)
        for b, entry in enumerate(work):
            row = entry.request.row
            assert row is not None
            mapping[b] = row
            num_tokens[b + 1] = entry.num_tokens
            num_logits[b + 1] = len(entry.drafts) + 1
            drafts[row, : len(entry.drafts)] = entry.drafts
        return runner.Orders(
            idx_mapping=mapping,
            query_start_loc=num_tokens.cumsum(dtype=np.int32),
            cu_num_logits=num_logits.cumsum(dtype=np.int32),
            block_table=self._table.select(mapping),
            drafts=drafts,
        )


def _buckets(settings: Settings, sizes: Sequence[int]) -> Buckets:
    return Buckets(sizes, max_requests=settings.max_requests, max_pages=-(-settings.max_length // settings.page_size))


def widest_window(models: Sequence[Llama]) -> int | None:
    """Models that share pages can release only those that none of them sees."""
    windows = [model.config.sliding_window or 0 for model in models]
    return max(windows) if all(windows) else None
