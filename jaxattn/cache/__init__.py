"""The paged caches, the batch that says which pages are whose, and transfers of pages."""

from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cache.latent_cache import LatentCache
from jaxattn.cache.paged import swap_pages

__all__ = ["Batch", "KVCache", "LatentCache", "swap_pages"]
