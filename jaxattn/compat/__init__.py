"""The calls of FlashInfer and of vLLM's FlashAttention, with their signatures and conventions, on JAX arrays."""
