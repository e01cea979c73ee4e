"""Slots, positions and attention read a batch in one way, even a bad one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxattn as ja
from jaxattn import serving
from jaxattn.serving import input_batch

REQUESTS, TOKENS, PAGE, WIDTH, DIM = 5, 32, 4, 4, 64
PAGES = REQUESTS * WIDTH
WILD = st.sampled_from([-(2**31), -(2**29), -1, 0, 2**24, 2**31 - 1]) | st.integers(-3, TOKENS + 8)
SHAPES = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 10)), min_size=REQUESTS, max_size=REQUESTS)


@jax.jit
def write_then_attend(batch, page_owners):
    """Every value is one-hot: a new one names its row, and an old one `TOKENS` plus the request that has its page.

    All keys are 0, so the output times the LSE's exponential counts how often a row saw each name.
    """
    old = jnp.broadcast_to(jax.nn.one_hot(TOKENS + page_owners, DIM)[:, None, None], (PAGES, PAGE, 1, DIM))
    new, slots = jnp.eye(TOKENS, DIM)[:, None], batch.slots(TOKENS, PAGE)
    cache = ja.KVCache.wrap((0 * old, old)).write(0 * new, new, slots)
    out, lse = ja.paged_attention(new, cache, batch, return_lse=True)
    names = cache.data[1].argmax(axis=-1).ravel()
    return slots, batch.positions(TOKENS), names, jnp.round(out[:, 0] * jnp.exp(lse)).astype(int)


@jax.jit
def from_csr(starts, indptr, indices, last_page_len):
    return ja.Batch.from_csr(starts, indptr, indices, last_page_len, PAGE, max_pages=WIDTH)


class Sound:
    """A batch with nothing wrong, in which a request has just the pages that it needs, and some request has page 0."""

    def __init__(self, shapes, seed):
        self.query_lens, contexts = np.array(shapes).T
        self.seq_lens = self.query_lens + contexts
        counts = -(-self.seq_lens // PAGE)
        self.pages = np.split(np.random.default_rng(seed).permutation(counts.sum()), counts.cumsum()[:-1])
        self.batch = ja.Batch.from_lengths(self.query_lens, self.seq_lens, self.pages, max_pages=WIDTH)
        self.page_owners = np.full(PAGES, REQUESTS)
        self.row_of_slot = np.full(PAGES * PAGE, -1)
        rows = iter(range(TOKENS))
        for request, pages in enumerate(self.pages):
            self.page_owners[pages] = request
            for position in range(contexts[request], self.seq_lens[request]):
                self.row_of_slot[self.slots_of(request)[position]] = next(rows)

    def slots_of(self, request):
        return (self.pages[request][:, None] * PAGE + np.arange(PAGE)).ravel()

    def check(self, batch, suspects):
        slots, positions, names, seen = jax.device_get(write_then_attend(batch, self.page_owners))
        owners = np.repeat(self.page_owners, PAGE)
        untouched = names == TOKENS + owners
        assert (untouched | (names == self.row_of_slot) | np.isin(owners, suspects)).all()

        for row, (slot, position) in enumerate(zip(slots, positions, strict=True)):
            if slot >= 0:
                own = self.slots_of(owners[slot])
                assert own[position] == slot and names[slot] == row
                np.testing.assert_array_equal(seen[row], np.bincount(names[own[: position + 1]], minlength=DIM))
            elif seen[row].any():  # it has no page, and so comes after all of its request's keys
                assert position >= 0 and seen[row].sum() <= position
        return slots


@settings(max_examples=300)
@given(shapes=SHAPES, seed=st.integers(0, 99), entry=st.integers(0, REQUESTS), value=WILD)
@example(shapes=[(3, 0), (1, 2), (6, 9), (1, 4), (1, 0)], seed=0, entry=1, value=2**24)
def test_a_bad_offset_puts_no_token_into_a_sound_requests_pages(shapes, seed, entry, value):
    sound = Sound(shapes, seed)
    starts = np.array(sound.batch.query_start_loc)
    starts[entry] = value
    sound.check(ja.Batch(starts, sound.seq_lens, sound.batch.block_table), suspects=[entry - 1, entry])


@settings(max_examples=200)
@given(shapes=SHAPES, seed=st.integers(0, 99), request=st.integers(0, REQUESTS - 1), value=WILD)
def test_a_bad_length_harms_only_its_own_request(shapes, seed, request, value):
    sound = Sound(shapes, seed)
    seq_lens = sound.seq_lens.copy()
    seq_lens[request] = value
    slots = sound.check(ja.Batch(sound.batch.query_start_loc, seq_lens, sound.batch.block_table), suspects=[request])
    others = np.flatnonzero((sound.row_of_slot >= 0) & (np.repeat(sound.page_owners, PAGE) != request))
    np.testing.assert_array_equal(slots[sound.row_of_slot[others]], others)


@settings(max_examples=200)
@given(shapes=SHAPES, seed=st.integers(0, 99), entry=st.integers(0, REQUESTS - 1), value=WILD, in_indptr=st.booleans())
def test_a_bad_entry_of_a_csr_puts_no_token_into_a_sound_requests_pages(shapes, seed, entry, value, in_indptr):
    sound = Sound(shapes, seed)
    indptr, indices, last_page_len = map(np.array, sound.batch.to_csr(PAGE))
    indices[indptr[-1] :] = -1
    (indptr if in_indptr else last_page_len)[entry] = value
    batch = from_csr(sound.batch.query_start_loc, indptr, indices, last_page_len)
    _, _, names, _ = jax.device_get(write_then_attend(batch, sound.page_owners))
    owners = np.repeat(sound.page_owners, PAGE)
    suspect = np.isin(owners, [entry - 1, entry] if in_indptr else [entry])
    assert ((names == TOKENS + owners) | (names == sound.row_of_slot) | suspect).all()


@pytest.mark.parametrize("padding", [0, -1])
def test_padded_offsets_lose_no_write(padding):
    batch = ja.Batch([0, 3, 4, padding], [3, 1, 0], [[1], [2], [0]])
    assert batch.slots(4, 4).tolist() == [4, 5, 6, 8]
    assert batch.positions(4).tolist() == [0, 1, 2, 0]


def test_a_wild_offset_writes_nothing_in_the_rows_that_it_takes():
    batch = ja.Batch([0, 2**24, 4, 40, 41], [3, 1, 36, 1], np.arange(36).reshape(4, 9))
    assert batch.slots(41, 4).tolist() == [-1] * 41


def test_the_first_rows_of_a_batch_have_the_same_slots_alone():
    batch = ja.Batch.from_lengths([3, 4], [6, 7], [[7, 2], [5, 1]])
    assert batch.slots(5, 4).tolist() == batch.slots(7, 4).tolist()[:5] == [31, 8, 9, 23, 4]


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def layer(kind, batch):
    """With a descale for each request, which rows must find too."""
    step, (q, k, v) = serving.Step.from_batch(batch, 8, PAGE), normal(0, 3, 8, 1, 16)
    cache = ja.KVCache.zeros(8, PAGE, 1, 16, dtype=jnp.float8_e4m3fn)
    descale = jnp.arange(1.0, 9.0)[:, None]
    return serving.Attention(kind=kind)(cache, step, q, k, v, k_descale=descale, v_descale=descale)


def tree(batch):
    cache = ja.KVCache.wrap(normal(0, 8, 2, PAGE, 1, 16))
    mask = np.tile([[1, 0, 0], [1, 1, 0], [1, 0, 1]], (3, 1))[:8] > 0
    out = ja.paged_attention(normal(1, 8, 1, 16), cache, batch, tree_mask=mask)
    return out, ja.keep_path(cache, batch, np.tile([0, 2], (8, 1)))


def cascade(batch):
    shared = ja.Batch(batch.query_start_loc, batch.seq_lens, batch.block_table.at[:, 0].set(7))
    return ja.cascade_attention(normal(1, 8, 1, 16), ja.KVCache.wrap(normal(0, 8, 2, PAGE, 1, 16)), shared, [0, 8])


def parts(batch):
    step = serving.Step.from_batch(batch, 8, PAGE)
    return step.query_lens, step.parts(1, 3).decode.batch.slots(5, PAGE), step.parts(5, 7).prefill.query_lens


def inputs(batch):
    rows, buffers = jnp.array([2, 0, 1] + [-1] * 5), serving.InputBuffers(8, 8)
    return input_batch.prepare_pos_seq_lens(
        rows, batch.query_start_loc, jnp.arange(3), buffers.positions, buffers.seq_lens
    )


READERS = {
    "decoder layer": functools.partial(layer, "decoder"),
    "encoder layer": functools.partial(layer, "encoder_only"),
    "tree": tree,
    "cascade": cascade,
    "parts": parts,
    "inputs": inputs,
}


@pytest.mark.long
@pytest.mark.parametrize("name", READERS)
def test_offsets_padded_with_0_or_minus_1_mean_the_same_everywhere(name):
    batch = ja.Batch.from_lengths([3, 3, 1], [7, 8, 6], [[0, 1], [2, 3], [4, 5]], max_requests=8)
    read = jax.jit(READERS[name])
    for padding in 0, -1:
        padded = ja.Batch(batch.query_start_loc.at[4:].set(padding), batch.seq_lens, batch.block_table)
        jax.tree.map(np.testing.assert_array_equal, read(padded), read(batch))
