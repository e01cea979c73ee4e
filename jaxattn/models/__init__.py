"""A small Llama-family model that reads Hugging Face checkpoints."""
