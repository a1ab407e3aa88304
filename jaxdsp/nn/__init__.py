"""Flax NNX layers on top of jaxdsp's operations."""

try:
    import flax.nnx as _nnx  # noqa: F401
except ImportError as error:
    raise ImportError('jaxdsp.nn needs the flax extra: pip install ".[flax]"') from error

__all__: list[str] = []
