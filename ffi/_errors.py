"""The two reasons why a kernel does not run."""


class Unsupported(ValueError):
    """An implementation does not serve this shape, dtype or GPU. Another one may."""


class Unavailable(RuntimeError):
    """No CUDA kernel can run on this installation. The message says what to install."""
