"""What `jaxattn.bridge` and `jaxattn.torch_backend` have in common. It is internal, and starts no JAX backend."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        'jaxattn.bridge and jaxattn.torch_backend need Torch: install the extra with pip install "jaxattn[torch]"',
        name="torch",
    ) from None
