"""`launch`: a kernel as a JAX primitive that takes any batch in one launch, and that XLA can partition."""

import functools
import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

from . import _nvrtc
from ._errors import Unavailable, Unsupported
from ._gpu import Gpu
from ._kernel import Kernel

# XLA passes a slice of a larger buffer in place, even at an address that kernels cannot load from. Calls of the first
# target hide their arrays behind barriers, so that XLA copies slices. The second copies only those at such an address,
# for which it has to allocate, and so it cannot be part of a CUDA graph.
TARGETS = ("jaxdsp_launch", "jaxdsp_launch_slices")
_LARGE_BYTES = 2**24  # From here on, a copy costs more than a graph saves.

# The byte that results hold before a kernel writes them, or -1 to leave them alone. The tests set it.
POISON = -1


def load_launcher() -> Any:
    """The launcher's FFI handlers, one for each of `TARGETS`."""
    try:
        return importlib.import_module("._launcher", __package__).handlers()
    except ImportError as error:
        raise Unavailable(
            f"the kernel launcher was not built ({error}). Install a C++ compiler and Python's headers, "
            "then install jaxdsp-kernels again"
        ) from error


@functools.cache
def register() -> None:
    """Makes the launcher known to XLA, or raises `Unavailable`."""
    handlers = load_launcher()
    jax.devices()  # Before the back ends have started, a refused handler would break the whole CUDA back end.
    for target, handler in zip(TARGETS, handlers, strict=True):
        try:
            jax.ffi.register_ffi_target(target, handler, platform="CUDA")
        except RuntimeError as error:
            message = f"jaxlib refused the kernel launcher ({error}). Install a newer jaxdsp-kernels"
            raise Unavailable(message) from error
        jax.ffi.register_ffi_target_as_batch_partitionable(target)


def launch(gpu: Gpu, kernel: Kernel, operands: Sequence[jax.Array], results: Any) -> Any:
    """Runs `kernel` on one item. Under `vmap` the items of a batch share one launch.

    `results` is a `jax.ShapeDtypeStruct` or a tuple of them, and arrays come back in its place.
    """
    if kernel.shared_bytes > gpu.shared_bytes:
        raise Unsupported(f"it needs {kernel.shared_bytes} bytes of shared memory, and the GPU has {gpu.shared_bytes}")
    shapes, tree = jax.tree.flatten(results)
    avals = tuple(ShapedArray(shape.shape, shape.dtype) for shape in shapes)
    return jax.tree.unflatten(tree, launch_p.bind(*operands, kernel=kernel, gpu=gpu, results=avals, batch_rank=0))


def may_be_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will split the program that is being lowered over several devices."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) != set(context.mesh.axis_names)
    return getattr(context, "num_devices", 1) > 1


def _abstract_eval(*operands: ShapedArray, results: Sequence[ShapedArray], batch_rank: int, **_: Any) -> list:
    batch = np.broadcast_shapes(*(operand.shape[:batch_rank] for operand in operands))
    return [ShapedArray(batch + result.shape, result.dtype) for result in results]


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], *, batch_rank: int, **params: Any) -> tuple:
    leading = (x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True))
    results = launch_p.bind(*leading, batch_rank=batch_rank + 1, **params)
    return results, [0] * len(results)


def _sharding_rule(shapes: Sequence[tuple[int, ...]], operands: int, batch_rank: int) -> str:
    """Shardy's rule for buffers that share their first `batch_rank` axes and nothing else."""
    sizes = list(shapes[0][:batch_rank])
    letters = (chr(ord("i") + i) if i < 18 else f"z_{i - 17}" for i in itertools.count())
    names = list(itertools.islice(letters, sum(map(len, shapes))))
    terms = []
    for shape in shapes:
        own = names[len(sizes) : len(sizes) + len(shape) - batch_rank]
        sizes += shape[batch_rank:]
        terms.append(f"[{', '.join(names[:batch_rank] + own)}]")
    factors = ", ".join(f"{name}={size}" for name, size in zip(names, sizes, strict=False))
    mapping = f"({', '.join(terms[:operands])})->({', '.join(terms[operands:])})"
    return f"#sdy.op_sharding_rule<{mapping} {{{factors}}}, custom>"


def _lower(ctx: Any, *values: Any, kernel: Kernel, gpu: Gpu, batch_rank: int, **rest: Any) -> Any:
    if batch_rank and kernel.in_place:
        raise ValueError(f"{kernel.name} works in place, which a batch of items cannot")
    partitioning = {}
    if batch_rank and may_be_partitioned(ctx):
        batch = ctx.avals_out[0].shape[:batch_rank]
        shapes = [aval.shape for aval in (*ctx.avals_in, *ctx.avals_out)]
        if any(shape[:batch_rank] != batch for shape in shapes):
            # XLA's batch partitioner returns wrong values, in silence, if an operand's batch axis has size 1.
            def expanded(*operands: jax.Array) -> Any:
                whole = (jnp.broadcast_to(x, batch + x.shape[batch_rank:]) for x in operands)
                return launch_p.bind(*whole, kernel=kernel, gpu=gpu, batch_rank=batch_rank, **rest)

            return mlir.lower_fun(expanded)(ctx, *values)
        partitioning = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(batch_rank)}),
            "sdy.sharding_rule": mlir.ir.Attribute.parse(_sharding_rule(shapes, len(values), batch_rank)),
        }
    cubin = _nvrtc.compile_cubin(kernel.source(), kernel.name, gpu.architecture)
    grid = [kernel.blocks, kernel.items_per_block, kernel.max_blocks or 0]
    aliases, fill = ({len(values) - 1: 0}, -1) if kernel.in_place else (None, 0 if kernel.zeroed else POISON)
    large = any(aval.size * aval.dtype.itemsize >= _LARGE_BYTES for aval in (*ctx.avals_in, *ctx.avals_out))
    slices = large and not kernel.in_place

    def guarded(arrays: Sequence[Any]) -> Sequence[Any]:
        return arrays if slices else [stablehlo.OptimizationBarrierOp([array]).result for array in arrays]

    results = jax.ffi.ffi_lowering(TARGETS[slices], operand_output_aliases=aliases, extra_attributes=partitioning)(
        ctx,
        *guarded(values),
        image=cubin.image,
        key=cubin.key,
        name=kernel.name,
        launch=np.array([batch_rank, *grid, kernel.threads, kernel.shared_bytes, fill], "i8"),
        maps=np.array([word for view in kernel.maps for word in view.words()], "i8"),
    )
    return guarded(results)


launch_p = Primitive("jaxdsp_launch")
launch_p.multiple_results = True
launch_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[launch_p] = _batch
mlir.register_lowering(launch_p, _lower)
