"""The paged cache, the batch that says which pages are whose, and transfers of pages."""

from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache, swap_pages

__all__ = ["Batch", "KVCache", "swap_pages"]
