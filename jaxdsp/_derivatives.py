"""An operation's derivatives, which are operations too.

So they batch and shard as it does, keep only its operands for the backward pass, and have derivatives of their own.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from ._batch import sum_to

if TYPE_CHECKING:
    from ._operation import ItemFunction, Operation, Site


@dataclasses.dataclass
class Derivatives:
    """Those of `primitive`, as its `reference` defines them. Each becomes a `kind` of operation on first use."""

    primitive: Primitive
    reference: "ItemFunction"
    fast_pullbacks: Mapping[str, "ItemFunction"]
    kind: type["Operation"]

    def jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any], *, params: tuple, **static: Any) -> tuple:
        results = self.primitive.bind(*primals, params=params, **static)
        wrt = tuple(i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero)
        pushed: list[jax.Array] = []
        if any(map(_is_inexact, results)):
            given = [*primals, *(tangents[i] for i in wrt)]
            derivative = (("count", len(primals)), ("params", params), ("wrt", wrt))
            pushed = list(self._pushforward.bind(given, params=derivative, **static))
        return results, [pushed.pop(0) if _is_inexact(r) else ad.Zero(jax.typeof(r).to_tangent_aval()) for r in results]

    def _of_some(self, site: "Site", primals: Sequence[jax.Array], wrt: Sequence[int], params: tuple) -> Callable:
        """The reference's floating-point results, as a function of the operands numbered `wrt`."""

        def function(*some: jax.Array) -> list[jax.Array]:
            operands = [some[wrt.index(i)] if i in wrt else primal for i, primal in enumerate(primals)]
            return list(filter(_is_inexact, jax.tree.leaves(self.reference(site, *operands, **dict(params)))))

        return function

    @functools.cached_property
    def _pushforward(self) -> "Operation":
        def push(site: "Site", *items: jax.Array, wrt: tuple[int, ...], count: int, params: tuple) -> Any:
            function = self._of_some(site, items[:count], wrt, params)
            return jax.jvp(function, tuple(items[i] for i in wrt), items[count:])[1]

        def transpose(cotangents: Sequence[Any], *operands: Any, params: tuple, **static: Any) -> list[Any]:
            count = dict(params)["count"]
            given = [*operands[:count], *map(ad.instantiate_zeros, cotangents)]
            pulled = zip(self._pullback.bind(given, params=params, **static), operands[count:], strict=True)
            return [None] * count + [sum_to(c, x.aval.shape) if ad.is_undefined_primal(x) else None for c, x in pulled]

        operation = self.kind(f"{self.primitive.name}_jvp", {"reference": push})
        ad.primitive_transposes[operation.primitive] = transpose
        return operation

    @functools.cached_property
    def _pullback(self) -> "Operation":
        def pull(site: "Site", *items: jax.Array, wrt: tuple[int, ...], count: int, params: tuple) -> Any:
            _, backward = jax.vjp(self._of_some(site, items[:count], wrt, params), *(items[i] for i in wrt))
            return backward(list(items[count:]))

        def adapt(fast: "ItemFunction") -> "ItemFunction":
            return lambda site, *items, wrt, count, params: fast(site, *items, wrt=wrt, **dict(params))

        fast = {name: adapt(function) for name, function in self.fast_pullbacks.items()}
        return self.kind(f"{self.primitive.name}_vjp", {"reference": pull, **fast})


def _is_inexact(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)
