"""The implementations of approximate matmuls and convolutions, for one item.

Operands are float32 for a `Truncated` multiplier and codes for a `Table`, and results are float32 and int32.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from . import _convolution as convolution
from ._operation import FASTEST_FIRST, Operation, Site
from ._table import Table, code_factors, flat_values, look_up
from ._truncated import BITS, Truncated, bit_span, expansion
from .ffi import approx_products, approx_terms, ceil_div

type Multiplier = Truncated | Table

_SCRATCH_BYTES = 60 * 2**20  # What intermediate arrays may take on an accelerator.
_CACHE_BYTES = 2 * 2**20  # The same on the CPU, where they should stay in its cache.
_RUN = 1024  # Elements of K in one of the reference's float matmuls.
_FEW_ROWS = 96  # Below this, expanding a table costs more than looking every product up.


def _in_chunks(function: Callable[[jax.Array], jax.Array], x: jax.Array, axis: int, limit: int) -> jax.Array:
    """`function(x)`, for a function that treats the slices along `axis` apart, on about `limit` of them at a time."""
    length, count = x.shape[axis], ceil_div(x.shape[axis], max(1, limit))
    if count <= 1:
        return function(x)
    size = limit if axis else ceil_div(length, count)  # Columns come in whole tiles.
    whole = jax.eval_shape(function, x)

    def add_chunk(i: jax.Array, result: jax.Array) -> jax.Array:
        start = jnp.minimum(i * size, length - size)  # The last chunk overlaps its neighbour.
        chunk = function(lax.dynamic_slice_in_dim(x, start, size, axis))
        return lax.dynamic_update_slice_in_dim(result, chunk, start, axis)

    return lax.fori_loop(0, count, add_chunk, jnp.zeros(whole.shape, whole.dtype))


def _rows_that_fit(site: Site, row_bytes: int, fewest: int = 1) -> int:
    budget = _CACHE_BYTES if site.platform == "cpu" else _SCRATCH_BYTES
    return max(fewest, budget // max(1, site.items * row_bytes))


def _is_factored(multiplier: Multiplier, codes: Any) -> bool:
    return isinstance(multiplier, Truncated) or code_factors(multiplier, codes.dtype.itemsize) is not None


def _expand(b: jax.Array, multiplier: Multiplier) -> tuple[Any, jax.Array]:
    """How to make the first operand's terms (spans, or factors by code), and `b`'s terms along a new first axis."""
    if isinstance(multiplier, Truncated):
        a_spans, b_spans = zip(*expansion(multiplier, 8, for_sums=True), strict=True)
        terms = jnp.stack([bit_span(b, span) for span in b_spans])
        return a_spans, terms.astype(jnp.bfloat16)
    factors = code_factors(multiplier, b.itemsize)
    assert factors is not None
    return factors[0], jnp.asarray(factors[1].T)[:, b]


def _reference(site: Site, a: jax.Array, b: jax.Array, *, multiplier: Multiplier) -> jax.Array:
    depth, columns = b.shape
    if isinstance(multiplier, Truncated):
        row_bytes = 8 * (min(depth, _RUN) + columns)
        return _in_chunks(lambda rows: _sum_of_terms(rows, b, multiplier), a, 0, _rows_that_fit(site, row_bytes, 1024))
    if _is_factored(multiplier, a):
        factors, terms = _expand(b, multiplier)
        tall = terms.swapaxes(0, 1).reshape(depth * len(terms), columns)

        def product(rows: jax.Array) -> jax.Array:
            wide = jnp.asarray(factors)[rows].reshape(len(rows), len(tall))
            return jnp.matmul(wide, tall, preferred_element_type=jnp.int32)

        return _in_chunks(product, a, 0, _rows_that_fit(site, len(tall), 256))

    def look_up_rows(rows: jax.Array) -> jax.Array:
        return look_up(rows[:, :, None], b[None], flat_values(multiplier)).sum(axis=1, dtype=jnp.int32)

    # On an accelerator XLA fuses the lookups into the sum.
    return _in_chunks(look_up_rows, a, 0, _rows_that_fit(site, 4 * b.size if site.platform == "cpu" else columns))


def _sum_of_terms(a: jax.Array, b: jax.Array, multiplier: Truncated) -> jax.Array:
    """One float32 matmul for each term and run of K. Short runs stay in the cache, and keep long sums accurate."""
    spans = jnp.asarray(expansion(multiplier, BITS, for_sums=True), jnp.int32)
    zeros = jnp.zeros((len(a), b.shape[1]), jnp.float32)

    def run(start: int | jax.Array, length: int) -> jax.Array:
        def add_term(total: jax.Array, term: jax.Array) -> tuple[jax.Array, None]:
            left = bit_span(lax.dynamic_slice_in_dim(a, start, length, 1), term[0])
            right = bit_span(lax.dynamic_slice_in_dim(b, start, length, 0), term[1])
            return total + jnp.matmul(left, right, precision=lax.Precision.HIGHEST), None

        return lax.scan(add_term, zeros, spans)[0]

    runs, rest = divmod(len(b), _RUN)
    total = run(runs * _RUN, rest) if rest else zeros
    return lax.fori_loop(0, runs, lambda i, total: total + run(i * _RUN, _RUN), total) if runs else total


def _on_tensor_cores(site: Site, x: jax.Array, b: jax.Array, multiplier: Multiplier, window: Any = None) -> jax.Array:
    """`b` is `(tap, channel, feature)`."""
    multiply = approx_terms.truncated if isinstance(multiplier, Truncated) else approx_terms.factored
    return multiply(site.gpu, site.items, x, *_expand(b, multiplier), window)


def _cuda(site: Site, a: jax.Array, b: jax.Array, *, multiplier: Multiplier) -> jax.Array:
    if isinstance(multiplier, Table) and not _is_factored(multiplier, a):
        return approx_products.table_rows(site.gpu, site.items, a, b, multiplier.values)
    # The second operand's terms are larger than it is, so a large one is expanded some columns at a time.
    rows, columns = len(a), b.shape[1]
    terms = jax.eval_shape(lambda b: _expand(b, multiplier)[1], b)
    term_bytes = terms.size * terms.dtype.itemsize
    budget = max(_SCRATCH_BYTES // site.items, (a.nbytes + b.nbytes + 4 * rows * columns) // 5)
    column_bytes = (term_bytes + b.nbytes) // columns + 4 * rows
    limit = columns if term_bytes <= budget else max(128, budget // column_bytes // 128 * 128)
    return _in_chunks(lambda part: _on_tensor_cores(site, a, part[None], multiplier), b, 1, limit)


def _cuda_simt(site: Site, a: jax.Array, b: jax.Array, *, multiplier: Multiplier) -> jax.Array:
    if isinstance(multiplier, Truncated):
        return approx_products.each_truncated(site.gpu, site.items, a, b, expansion(multiplier, BITS))
    return approx_products.each_table(site.gpu, site.items, a, b, multiplier.values)


def _pallas(site: Site, a: jax.Array, b: jax.Array, *, multiplier: Multiplier) -> jax.Array:
    from .pallas_kernels import approx

    if isinstance(multiplier, Table) and not _is_factored(multiplier, a):
        return approx.sum_of_lookups(a, b, look_up, flat_values(multiplier), site.interpret)
    recipe, terms = _expand(b, multiplier)
    if isinstance(multiplier, Truncated):
        return approx.sum_of_terms(a, lambda x, i: bit_span(x, recipe[i]), terms, [], site.interpret)

    def factor(codes: jax.Array, i: int, words: Any) -> jax.Array:
        return words[codes.astype(jnp.int32) + i // 4 * len(recipe)] >> 8 * (i % 4)

    return approx.sum_of_terms(
        a, factor, terms, [jnp.asarray(approx_terms.factor_words(recipe).ravel())], site.interpret
    )


def _prefer_matmul(site: Site, a: Any, b: Any, *, multiplier: Multiplier) -> tuple[str, ...]:
    if _is_factored(multiplier, a):
        return ("cuda", "reference") if isinstance(multiplier, Truncated) else FASTEST_FIRST
    return FASTEST_FIRST[1:] if a.shape[0] < _FEW_ROWS else FASTEST_FIRST


def _by_patches(matmul: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The convolution that multiplies the patches of a few images at a time with `matmul`."""

    def convolve(
        site: Site, x: jax.Array, kernel: jax.Array, *, multiplier: Multiplier, geometry: convolution.Geometry
    ) -> jax.Array:
        matrices = convolution.kernel_matrices(kernel, geometry)
        groups, depth, _ = matrices.shape
        per_group = functools.partial(
            matmul, dataclasses.replace(site, items=site.items * groups), multiplier=multiplier
        )
        pixels = math.prod(geometry.output_size)

        def some_images(images: jax.Array) -> jax.Array:
            rows = convolution.patches(images, geometry).reshape(len(images) * pixels, groups, depth)
            sums = jax.vmap(per_group, (1, 0), 1)(rows, matrices) if groups > 1 else per_group(rows[:, 0], matrices[0])
            return sums.reshape(len(images), *geometry.output_size, kernel.shape[-1])

        return _in_chunks(some_images, x, 0, _rows_that_fit(site, pixels * groups * depth * x.itemsize))

    return convolve


def _cuda_conv(
    site: Site, x: jax.Array, kernel: jax.Array, *, multiplier: Multiplier, geometry: convolution.Geometry
) -> jax.Array:
    if not _is_factored(multiplier, x):
        return _by_patches(_cuda)(site, x, kernel, multiplier=multiplier, geometry=geometry)
    shape = (len(x), *geometry.output_size, kernel.shape[-1])
    if max(geometry.input_dilation) > 1:
        x = convolution.pad(x, geometry)
        size, padding, ones = x.shape[1:3], ((0, 0), (0, 0)), (1, 1)
        geometry = dataclasses.replace(geometry, size=size, padding=padding, input_dilation=ones)
    taps = kernel.reshape(geometry.taps, *kernel.shape[2:])
    return _on_tensor_cores(site, x, taps, multiplier, geometry).reshape(shape)


def _prefer_conv(site: Site, x: Any, kernel: Any, *, multiplier: Multiplier, geometry: Any) -> tuple[str, ...]:
    rows = jax.ShapeDtypeStruct((x.shape[0] * math.prod(geometry.output_size),), x.dtype)
    return _prefer_matmul(site, rows, kernel, multiplier=multiplier)


_MATMULS = {"reference": _reference, "cuda": _cuda, "cuda_simt": _cuda_simt, "pallas": _pallas}

MATMUL = Operation("approx_matmul", _MATMULS, prefer=_prefer_matmul, merge_rows=True)

# Items are (image, height, width, channel) and (height, width, channel // groups, feature).
CONV = Operation(
    "approx_conv",
    {name: _by_patches(matmul) for name, matmul in _MATMULS.items()} | {"cuda": _cuda_conv},
    prefer=_prefer_conv,
    merge_rows=True,
)
