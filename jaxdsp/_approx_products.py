"""The implementations of approximate matmuls and convolutions, for one item.

Operands are float32 for a `Truncated` multiplier and codes for a `Table`, and results are float32 and int32.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax import lax

from . import _convolution as convolution
from . import ffi
from ._factorization import Factors
from ._operation import FASTEST_FIRST, Operation, Site
from ._table import Table, code_factors, flat_values, look_up
from ._tiles import even_size, in_chunks, sum_of_runs, tiled
from ._truncated import BITS, Truncated, bit_span, expansion
from .ffi import approx_products, approx_terms

type Multiplier = Truncated | Table

_CACHE_BYTES = 2 * 2**20  # What intermediate arrays may take on the CPU, where they should stay in its cache.
_RUN = 1024  # Elements of K in one of the reference's float matmuls.
_FEW_ROWS = 96  # Below this, expanding a table costs more than looking every product up.
_FEW_COLUMNS = 2  # They leave a kernel's tile nearly empty, so XLA's gather is faster.


def _rows_that_fit(site: Site, row_bytes: int, fewest: int = 1) -> int:
    budget = _CACHE_BYTES if site.platform == "cpu" else ffi.SCRATCH_BYTES
    return max(fewest, budget // max(1, site.items * row_bytes))


def _factors(table: Table, codes: Any) -> Factors | None:
    return code_factors(table, codes.dtype.itemsize)


def _is_looked_up(multiplier: Multiplier, codes: Any) -> TypeGuard[Table]:
    return isinstance(multiplier, Table) and _factors(multiplier, codes) is None


def _reference(site: Site, a: jax.Array, b: jax.Array, *, multiplier: Multiplier) -> jax.Array:
    depth, columns = b.shape
    if isinstance(multiplier, Truncated):
        run, fewest = _RUN, 1024
        if site.platform == "cpu":  # A thin product costs less than making its terms, unless they stay in the cache.
            run = min(run, max(64, 4 * len(a), _CACHE_BYTES // max(16 * columns, 1)))
            fewest = min(fewest, max(32, 8 * columns))
        rows = _rows_that_fit(site, 8 * (min(depth, run) + columns), fewest)
        return in_chunks(lambda some: _sum_of_terms(some, b, multiplier, run), a, rows)
    # On CUDA, XLA's int8 matmul has returned wrong sums for short K, so the products are looked up there.
    if site.platform != "cuda" and (factors := _factors(multiplier, a)):
        left, right = map(jnp.asarray, factors)
        tall = right[b].swapaxes(1, 2).reshape(depth * right.shape[1], columns)

        def product(rows: jax.Array) -> jax.Array:
            wide = left[rows].reshape(len(rows), len(tall))
            return jnp.matmul(wide, tall, preferred_element_type=jnp.int32)

        return in_chunks(product, a, _rows_that_fit(site, len(tall), 256))

    def look_up_rows(rows: jax.Array) -> jax.Array:
        return look_up(rows[:, :, None], b[None], flat_values(multiplier)).sum(axis=1, dtype=jnp.int32)

    # On an accelerator XLA fuses the lookups into the sum.
    return in_chunks(look_up_rows, a, _rows_that_fit(site, 4 * b.size if site.platform == "cpu" else columns))


def _sum_of_terms(a: jax.Array, b: jax.Array, multiplier: Truncated, run_length: int) -> jax.Array:
    """One float32 matmul for each term and run of K. Short runs stay in the cache, and keep long sums accurate."""
    spans = jnp.asarray(expansion(multiplier, BITS, for_sums=True), jnp.int32)
    zeros = jnp.zeros((len(a), b.shape[1]), jnp.float32)

    def run(start: int | jax.Array, length: int) -> jax.Array:
        def add_term(total: jax.Array, term: jax.Array) -> tuple[jax.Array, None]:
            left = bit_span(lax.dynamic_slice_in_dim(a, start, length, 1), term[0])
            right = bit_span(lax.dynamic_slice_in_dim(b, start, length, 0), term[1])
            return total + jnp.matmul(left, right, precision=lax.Precision.HIGHEST), None

        return lax.scan(add_term, zeros, spans)[0]

    return sum_of_runs(run, len(b), run_length)


def _on_tensor_cores(
    site: Site, x: jax.Array, b: jax.Array, multiplier: Multiplier, window: Any = None, scratch: int | None = None
) -> jax.Array:
    """`b` is `(tap, channel, feature)`."""
    if isinstance(multiplier, Truncated):
        return approx_terms.truncated(site.gpu, site.items, x, b, expansion(multiplier, 8, for_sums=True), window)
    factors = _factors(multiplier, x)
    assert factors is not None
    return approx_terms.factored(site.gpu, site.items, x, b, factors, window, scratch)


def _cuda(site: Site, a: jax.Array, b: jax.Array, *, multiplier: Multiplier, scratch: int | None = None) -> jax.Array:
    if _is_looked_up(multiplier, a):
        return approx_products.table_rows(site.gpu, site.items, a, b, multiplier.values)
    return _on_tensor_cores(site, a, b[None], multiplier, scratch=scratch)


def _cuda_simt(site: Site, a: jax.Array, b: jax.Array, *, multiplier: Multiplier) -> jax.Array:
    if isinstance(multiplier, Truncated):
        return approx_products.each_truncated(site.gpu, site.items, a, b, expansion(multiplier, BITS))
    return approx_products.each_table(site.gpu, site.items, a, b, multiplier.values)


def _pallas(site: Site, a: jax.Array, b: jax.Array, *, multiplier: Multiplier) -> jax.Array:
    from .pallas_kernels import approx

    if isinstance(multiplier, Truncated):
        terms = expansion(multiplier, 8, for_sums=True)
        b_terms = jnp.stack([bit_span(b, span) for _, span in terms]).astype(jnp.bfloat16)
        return approx.sum_of_terms(
            a, lambda x, i: bit_span(x, terms[i][0]), b_terms, [], site.interpret, site.items, multiplier.frac_bits <= 8
        )
    if (factors := _factors(multiplier, a)) is None:
        return approx.sum_of_lookups(a, b, look_up, flat_values(multiplier), site.interpret, site.items)
    left, right = factors

    def factor(codes: jax.Array, i: int, words: Any) -> jax.Array:
        return words[codes.astype(jnp.int32) + i // 4 * len(left)] >> 8 * (i % 4)

    words = jnp.asarray(approx_terms.factor_words(left).ravel())
    return approx.sum_of_terms(a, factor, jnp.asarray(right.T)[:, b], [words], site.interpret, site.items)


def _prefer_matmul(site: Site, a: Any, b: Any, *, multiplier: Multiplier) -> tuple[str, ...]:
    if isinstance(multiplier, Truncated):
        return "cuda", "reference"  # Even with no tensor cores, a few float32 matmuls beat emulating each product.
    if not _is_looked_up(multiplier, a):
        return FASTEST_FIRST
    if b.shape[-1] <= _FEW_COLUMNS:
        return ("reference",)
    return FASTEST_FIRST[1:] if a.shape[0] < _FEW_ROWS else FASTEST_FIRST


def _in_parts(
    convolve: Callable[..., jax.Array], x: jax.Array, geometry: convolution.Geometry, pixels: int
) -> jax.Array:
    """`convolve(x, geometry)`, for at most `pixels` of the result at a time: whole images, or else parts of one."""
    height, width = geometry.output_size
    if height * width <= pixels or x.size == 0:
        return in_chunks(lambda images: convolve(images, geometry), x, pixels // max(1, height * width))
    part = even_size(height, pixels // width), even_size(width, pixels)
    axes = zip(part, geometry.strides, geometry.window, geometry.dilation, strict=True)
    size = tuple((n - 1) * stride + (taps - 1) * dilation + 1 for n, stride, taps, dilation in axes)
    padded, inner = convolution.pad(x, geometry), dataclasses.replace(geometry.after_padding(), size=size)

    def one_part(image: Any, row: Any, column: Any) -> jax.Array:
        corner = image, row * geometry.strides[0], column * geometry.strides[1], jnp.zeros_like(image)
        return convolve(lax.dynamic_slice(padded, corner, (1, *size, x.shape[-1])), inner)

    return tiled(one_part, (len(x), height, width), (1, *part))


def _by_patches(matmul: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The convolution that multiplies patches, some at a time, with `matmul`."""

    def convolve(
        site: Site, x: jax.Array, kernel: jax.Array, *, multiplier: Multiplier, geometry: convolution.Geometry
    ) -> jax.Array:
        matrices = convolution.kernel_matrices(kernel, geometry)
        groups, depth, _ = matrices.shape
        per_group = functools.partial(
            matmul, dataclasses.replace(site, items=site.items * groups), multiplier=multiplier
        )

        def of_images(images: jax.Array, geometry: convolution.Geometry) -> jax.Array:
            pixels = len(images) * math.prod(geometry.output_size)
            rows = convolution.patches(images, geometry).reshape(pixels, groups, depth)
            sums = jax.vmap(per_group, (1, 0), 1)(rows, matrices) if groups > 1 else per_group(rows[:, 0], matrices[0])
            return sums.reshape(len(images), *geometry.output_size, kernel.shape[-1])

        return _in_parts(of_images, x, geometry, _rows_that_fit(site, groups * depth * x.itemsize, 256))

    return convolve


def _is_depthwise(kernel: Any, geometry: convolution.Geometry) -> bool:
    return kernel.shape[2] == 1 < geometry.groups


def _reference_conv(
    site: Site, x: jax.Array, kernel: jax.Array, *, multiplier: Multiplier, geometry: convolution.Geometry
) -> jax.Array:
    if not _is_depthwise(kernel, geometry):
        return _by_patches(_reference)(site, x, kernel, multiplier=multiplier, geometry=geometry)

    # With one channel a group there is no matmul to speak of, and XLA fuses all the products into one pass.
    def product(pixels: jax.Array, weights: jax.Array) -> jax.Array:
        a, b = pixels[..., None], weights.reshape(1, 1, 1, geometry.groups, len(weights) // geometry.groups)
        if isinstance(multiplier, Table):
            return look_up(a, b, flat_values(multiplier))
        return functools.reduce(jnp.add, (bit_span(a, p) * bit_span(b, q) for p, q in expansion(multiplier, BITS)))

    products = map(product, convolution.tap_views(x, geometry), kernel.reshape(geometry.taps, kernel.shape[-1]))
    return functools.reduce(jnp.add, products).reshape(len(x), *geometry.output_size, kernel.shape[-1])


def _cuda_conv(
    site: Site, x: jax.Array, kernel: jax.Array, *, multiplier: Multiplier, geometry: convolution.Geometry
) -> jax.Array:
    if _is_looked_up(multiplier, x):
        return _by_patches(_cuda)(site, x, kernel, multiplier=multiplier, geometry=geometry)
    shape = (len(x), *geometry.output_size, kernel.shape[-1])
    if max(geometry.input_dilation) > 1:
        x, geometry = convolution.pad(x, geometry), geometry.after_padding()
    taps = kernel.reshape(geometry.taps, *kernel.shape[2:])
    return _on_tensor_cores(site, x, taps, multiplier, geometry).reshape(shape)


def _prefer_conv(site: Site, x: Any, kernel: Any, *, multiplier: Multiplier, geometry: Any) -> tuple[str, ...]:
    if _is_depthwise(kernel, geometry):
        return ("reference",)
    rows = jax.ShapeDtypeStruct((x.shape[0] * math.prod(geometry.output_size),), x.dtype)
    return _prefer_matmul(site, rows, kernel, multiplier=multiplier)


MATMUL = Operation(
    "approx_matmul",
    {"reference": _reference, "cuda": _cuda, "cuda_simt": _cuda_simt, "pallas": _pallas},
    prefer=_prefer_matmul,
    merge_rows=1,
)

# Items are (image, height, width, channel) and (height, width, channel // groups, feature).
CONV = Operation(
    "approx_conv",
    {
        "reference": _reference_conv,
        "cuda": _cuda_conv,
        "cuda_simt": _by_patches(_cuda_simt),
        "pallas": _by_patches(_pallas),
    },
    prefer=_prefer_conv,
    merge_rows=1,
)
