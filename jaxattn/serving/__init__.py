"""What a serving engine needs around the kernels: step metadata, an attention layer, an input batch and a page pool."""

from jaxattn.serving import input_batch, sglang
from jaxattn.serving.buckets import Bucket, Buckets
from jaxattn.serving.input_buffers import InputBatch, InputBuffers
from jaxattn.serving.layer import Attention
from jaxattn.serving.moves import move_pages
from jaxattn.serving.pages import Lease, Move, PagePool
from jaxattn.serving.sampling import sample
from jaxattn.serving.speculation import count_accepted, lookup_drafts
from jaxattn.serving.step import Encoder, Parts, Step

__all__ = [
    "Attention",
    "Bucket",
    "Buckets",
    "Encoder",
    "InputBatch",
    "InputBuffers",
    "Lease",
    "Move",
    "PagePool",
    "Parts",
    "Step",
    "count_accepted",
    "input_batch",
    "lookup_drafts",
    "move_pages",
    "sample",
    "sglang",
]
