"""`Operation`: a JAX primitive with several implementations, each written for one item of a batch."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from . import ffi
from ._batch import align, batch_shape, batch_spec, in_groups, map_items, mesh_of, with_rank
from ._derivatives import Derivatives

Implementation = Literal["reference", "cuda", "cuda_simt", "pallas"]
FASTEST_FIRST = ("cuda", "cuda_simt", "reference")
HAS_TRITON = jax.__version_info__ < (0, 12, 2)

_GROUP_BYTES = 2**20  # The items that a CPU takes side by side fit in its cache.
_MAX_COPIED_BYTES = 2**25  # A group is a copy, so larger items stay where they are.


@dataclasses.dataclass(frozen=True)
class Site:
    """Where an implementation is being lowered.

    Attributes:
        items: How many items the batch has, over all devices. Use it to size tiles and chunks, and for nothing else.
        platform: "cuda", "cpu" or "other".
    """

    items: int
    platform: str

    @property
    def gpu(self) -> ffi.Gpu:
        if self.platform != "cuda":
            raise ffi.Unsupported("it needs an NVIDIA GPU, and the operands are not on one")
        return ffi.usable_gpu()

    @property
    def interpret(self) -> bool:
        """Whether Pallas has to interpret its kernels."""
        return self.platform != "cuda"


type ItemFunction = Callable[..., Any]  # (site, *operands, **params) -> an array or a tuple of arrays

OPERATIONS: dict[str, "Operation"] = {}


class Operation:
    """A primitive that broadcasts its operands' batch axes, and picks an implementation when it is lowered.

    Args:
        implementations: Functions `(site, *operands, **params)` of one item. "reference" defines the results and the
            derivatives. The others raise `ffi.Unsupported` for a call that they do not serve.
        prefer: `(site, *operands, **params)` to the names that the default tries in turn on a GPU.
        merge_rows: How many of the first operands have, like the results, a first axis of rows that do not affect each
            other. A batch that shares the other operands can then run as one tall item.
        cpu_groups: An item's operands to whether a CPU copies a few items at a time from a batch, to stay in its cache.
        pullback: Implementations of the reverse derivative that beat the reference's. Each is a function
            `(site, *operands, *cotangents, wrt, **params)` that returns the cotangents of the operands numbered `wrt`.
    """

    def __init__(
        self,
        name: str,
        implementations: Mapping[str, ItemFunction],
        *,
        prefer: Callable[..., Sequence[str]] = lambda *args, **params: FASTEST_FIRST,
        merge_rows: int = 0,
        cpu_groups: Callable[..., bool] = lambda *operands: True,
        pullback: Mapping[str, ItemFunction] | None = None,
    ) -> None:
        self.name, self.implementations, self.prefer, self.merge_rows = name, implementations, prefer, merge_rows
        self._cpu_groups = cpu_groups
        self.primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        derivatives = Derivatives(primitive, implementations["reference"], pullback or {}, _Derivative)
        ad.primitive_jvps[primitive] = derivatives.jvp
        mlir.register_lowering(primitive, functools.partial(self._lower, "other"))
        for platform in ("cpu", "cuda"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform=platform)
        OPERATIONS[name] = self

    def __call__(self, *operands: jax.Array, ranks: Sequence[int], implementation: str | None, **params: Any) -> Any:
        """Applies the operation. The last `ranks[i]` axes of operand `i` are one item, and `params` are hashable."""
        if implementation is not None and implementation not in self.implementations:
            names = ", ".join(map(repr, self.implementations))
            raise ValueError(f"implementation is {implementation!r}, but {self.name} needs None or one of {names}")
        rank = max(operand.ndim - own for operand, own in zip(operands, ranks, strict=True))
        padded = [with_rank(x, rank + own) for x, own in zip(operands, ranks, strict=True)]
        results = self.bind(padded, rank=rank, implementation=implementation, params=tuple(sorted(params.items())))
        return results[0] if len(results) == 1 else tuple(results)

    def explain(self, platform: str, avals: Sequence[Any], *, rank: int, params: tuple, **_: Any) -> str:
        """What the default is for one of the primitive's equations, and why."""
        site = Site(math.prod(batch_shape(avals, rank)), platform)
        name, reasons = self._choose(site, _items(avals, rank), dict(params))
        return f"{name}: {'; '.join(reasons) or 'the fastest for this shape and GPU'}"

    def _choose(self, site: Site, items: Sequence[Any], params: Mapping[str, Any]) -> tuple[str, list[str]]:
        """The default implementation for items of these shapes and dtypes, and why each better one was passed over."""
        if site.platform != "cuda":
            return "reference", ["the operands are not on an NVIDIA GPU"]
        reasons: list[str] = []
        try:
            for name in self.prefer(site, *items, **params):
                if name == "reference":
                    break
                if name in self.implementations:
                    try:
                        jax.eval_shape(self._item_function(name, site, params), *items)
                        return name, reasons
                    except ffi.Unsupported as refusal:
                        reasons.append(f"not {name}: {refusal}")
        except ffi.Unavailable as error:
            _warn_once(f"jaxdsp runs its slow reference code on the GPU, because {error}.")
            reasons.append(str(error))
        return "reference", reasons

    def _item_function(self, name: str, site: Site, params: Any) -> Callable[..., list[jax.Array]]:
        return lambda *items: jax.tree.leaves(self.implementations[name](site, *items, **dict(params)))

    def bind(self, operands: Sequence[jax.Array], *, rank: int, **static: Any) -> list[jax.Array]:
        """Applies the primitive to operands with `rank` batch axes each. Calls and `vmap` both come through here."""
        return self.primitive.bind(*align(operands, rank), rank=rank, **static)

    @functools.cached_property
    def _jitted(self) -> Callable[..., Any]:
        return jax.jit(self.primitive.bind, static_argnames=("rank", "implementation", "params"))

    def _run(self, *operands: jax.Array, **static: Any) -> Any:
        with jax.disable_jit(False):
            return self._jitted(*operands, **static)

    def _abstract_eval(self, *avals: Any, rank: int, params: tuple, **_: Any) -> list[ShapedArray]:
        with _without_mesh():
            results = jax.eval_shape(self._item_function("reference", Site(1, "cpu"), params), *_items(avals, rank))
        batch, sharding = (
            batch_shape(avals, rank),
            NamedSharding(mesh_of(avals), PartitionSpec(*batch_spec(avals, rank))),
        )
        varying = avals[0].manual_axis_type
        return [ShapedArray(batch + r.shape, r.dtype, sharding=sharding, manual_axis_type=varying) for r in results]

    def _batch(self, operands: Sequence[jax.Array], axes: Sequence[int | None], *, rank: int, **static: Any) -> tuple:
        leading = [
            x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)
        ]
        results = self.bind(leading, rank=rank + 1, **static)
        return results, [0] * len(results)

    def _lower(
        self, platform: str, ctx: Any, *values: Any, rank: int, implementation: str | None, params: tuple
    ) -> Any:
        partitioned = ffi.may_be_partitioned(ctx)
        if implementation == "pallas":
            self._check_pallas(platform, partitioned)

        def apply(operands: Sequence[jax.Array], rank: int) -> list[jax.Array]:
            site, name = Site(math.prod(batch_shape(operands, rank)), platform), implementation
            if any(operand.size == 0 for operand in operands) or all(aval.size == 0 for aval in ctx.avals_out):
                site, name = Site(max(site.items, 1), platform), "reference"  # There is nothing to launch.
            items = _items(operands, rank)
            name = name or self._choose(site, items, dict(params))[0]
            if platform == "cpu" and name == "reference" and not partitioned and self._cpu_groups(*items):
                group = _group_size([*operands, *ctx.avals_out], rank)
                if group is not None and group < site.items:
                    return in_groups(functools.partial(apply, rank=rank), operands, rank, group)
            try:
                return map_items(self._item_function(name, site, params), operands, rank)
            except ffi.Unsupported as refusal:
                raise ValueError(f"implementation={name!r} cannot serve this call of {self.name}: {refusal}") from None

        def batched(*operands: jax.Array) -> list[jax.Array]:
            with_rows, others = operands[: self.merge_rows], operands[self.merge_rows :]
            if not with_rows or partitioned or any(math.prod(other.shape[:rank]) != 1 for other in others):
                return apply(operands, rank)
            whole = (jnp.broadcast_to(x, batch_shape(with_rows, rank) + x.shape[rank:]) for x in with_rows)
            tall = (x.reshape(math.prod(x.shape[: rank + 1]), *x.shape[rank + 1 :]) for x in whole)
            results = apply((*tall, *(other.reshape(other.shape[rank:]) for other in others)), 0)
            return [result.reshape(aval.shape) for result, aval in zip(results, ctx.avals_out, strict=True)]

        # The abstract evaluation has settled the shardings, so implementations see plain arrays.
        plain = ctx.replace(avals_in=[ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in])
        with _without_mesh():
            results = mlir.lower_fun(batched)(plain, *values)
        ctx.set_tokens_out(plain.tokens_out)
        return results

    def _check_pallas(self, platform: str, partitioned: bool) -> None:
        problem = f"implementation='pallas' cannot serve this call of {self.name}"
        if not HAS_TRITON:
            raise ValueError(f"{problem}: JAX {jax.__version__} has no Triton back end. Install the `pallas` extra")
        if partitioned and platform == "cuda":
            raise ValueError(f"{problem}: it runs on one device, or inside shard_map")


class _Derivative(Operation):
    """Takes its parent's `implementation`. Only "reference" binds it: any other name leaves it the default."""

    def bind(self, operands: Sequence[jax.Array], *, rank: int, **static: Any) -> list[jax.Array]:
        static["implementation"] = "reference" if static["implementation"] == "reference" else None
        return super().bind(operands, rank=rank, **static)


def _items(operands: Sequence[Any], rank: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(operand.shape[rank:], operand.dtype) for operand in operands]


def _group_size(arrays: Sequence[Any], rank: int) -> int | None:
    """How many items of these operands and results a CPU should take at a time, or None for all."""
    item_bytes = sum(item.size * item.dtype.itemsize for item in _items(arrays, rank))
    if any(array.size == 0 for array in arrays) or item_bytes > _MAX_COPIED_BYTES:
        return None
    return max(1, _GROUP_BYTES // item_bytes)


def _without_mesh() -> Any:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
