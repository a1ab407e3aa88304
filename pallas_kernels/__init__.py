"""Pallas Triton kernels, one module a family. JAX 0.12.2 removed that back end, so they are imported on first use."""
