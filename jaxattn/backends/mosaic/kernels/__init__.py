"""The attention kernel for Hopper. It is warp-specialised like FlashAttention-3, and reads K and V page by page.

Read the modules in this order:

    attention   The launch, and the warpgroups' roles.
    prefill     The consumers of a wide tile.
    decode      The consumer of a narrow tile.
    latent      The consumers of a latent pool's wide tile.
    producer    The warpgroup that issues the TMA loads, and the one that converts an fp8 cache.
    softmax     The online softmax, with the scales, the soft cap and ALiBi.
    masks       Which keys each row sees.
    epilogue    Normalising and storing a result.
    memory      The pipelines in shared memory.
    fragments   The layout of a matrix in registers.
    spec        What every warpgroup is given: static sizes, operands, and its part of the schedule.
    indexed     Gather and scatter, which Pallas lacks.

A name that ends in `_ref` refers to global memory, and one in `_smem` to shared memory. `acc` is a wgmma accumulator.
Other arrays are in registers.

Glossary:

    row       One query head of one token. Consecutive rows share a KV head.
    tile      The rows that a thread block takes at once: 8 to 32 in decode (*narrow*), and otherwise 128, or 64
              for a latent pool (*wide*).
    subtile   One consumer warpgroup's rows: half of a tile of 128, or all of any other.
    worker    A thread block of the persistent grid. There is one for each SM.
    piece     A worker's unit of work: one tile, one KV head and a range of keys. See `planning/schedule.py`.
    partial   The result of a piece that has only some of its tile's keys. Another kernel merges the partials.
    block     The 64 or 128 keys of one step of the mainloop, which fill one stage of a pipeline.
    box       What one TMA copies. A box of keys lies within one page.
    panel     64 columns of a 16-bit matrix in shared memory, which is the width of the 128-byte swizzle.
"""
