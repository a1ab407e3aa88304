"""Flax layers, drop-in functions and whole models with approximate multipliers."""

import functools
import re
import runpy
import sys
from pathlib import Path

import approx_oracle as oracle
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import subjaxprs

from jaxdsp import Truncated
from support import assert_close

nnx = pytest.importorskip("flax.nnx", reason="needs the flax extra", exc_type=ImportError)
nn = pytest.importorskip("jaxdsp.nn")

EXACT, COARSE = Truncated(24), Truncated(3, 1)
call = nnx.jit(lambda model, x: model(x))


@pytest.fixture(autouse=True)
def float32_baselines():
    with jax.default_matmul_precision("highest"):
        yield


def normal(*shapes):
    return oracle.operands(EXACT, *shapes)


def products_in(model, x):
    """How many approximate products a call makes."""

    def count(jaxpr):
        own = sum(equation.params.get("name") == "_apply" for equation in jaxpr.eqns)
        return own + sum(map(count, subjaxprs(jaxpr)))

    return count(jax.make_jaxpr(lambda x: model(x))(x).jaxpr)


def test_linear_passes_activations_first_and_has_the_exact_gradient():
    table, (x,) = oracle.table("low"), normal((2, 3, 9))
    layer = nn.ApproxLinear(9, 4, multiplier=table, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    kernel = np.asarray(layer.kernel[...])
    (x_codes, x_scale), (codes, scale) = oracle.quantized(x, table), oracle.quantized(kernel, table, axis=0)
    assert_close(call(layer, x), oracle.matmul(x_codes, codes, table) * x_scale * scale + 1, 1e-6)
    gradients = nnx.jit(nnx.grad(lambda layer: layer(x).sum()))(layer)
    assert_close(gradients.kernel[...], np.outer(x.sum((0, 1)), np.ones(4)), 1e-6)


def test_layers_take_fixed_scales_and_keep_their_dtype():
    table, steps, (x,) = oracle.table("offset"), np.float32([0.01, 0.02]), normal((3, 5))
    layer = nn.ApproxLinear(5, 2, multiplier=table, scales=(0.01, steps), rngs=nnx.Rngs(0))
    codes = oracle.quantized(x, table, scale=0.01)[0], oracle.quantized(layer.kernel[...], table, scale=steps)[0]
    assert_close(call(layer, x), oracle.matmul(*codes, table) * 0.01 * steps, 1e-6)
    half = nn.ApproxLinear(5, 2, multiplier=COARSE, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert jax.eval_shape(half, x).dtype == jnp.bfloat16


def test_conv_equals_a_loop():
    options, (x,) = {"strides": (2, 1), "padding": ((1, 1), (0, 2))}, normal((2, 6, 5, 6))
    layer = nn.ApproxConv(6, 4, (3, 2), multiplier=COARSE, feature_group_count=2, rngs=nnx.Rngs(0), **options)
    assert_close(call(layer, x), oracle.conv(x, np.asarray(layer.kernel[...]), COARSE, groups=2, **options), 1e-6)


@pytest.mark.parametrize(
    ("shapes", "numbers"),
    [
        (((4,), (4,)), (((0,), (0,)), ((), ()))),
        (((2, 3, 4, 5), (5, 2, 6, 3)), (((3, 1), (0, 3)), ((), ()))),
        (((3, 2, 4, 5), (5, 6, 2)), (((3,), (0,)), ((1,), (2,)))),
        (((2, 3), (2,)), (((), ()), ((0,), (0,)))),
    ],
    ids=str,
)
def test_dot_general_has_the_axes_of_lax(shapes, numbers):
    a, b = normal(*shapes)
    assert_close(jax.jit(nn.dot_general(EXACT), static_argnums=2)(a, b, numbers), lax.dot_general(a, b, numbers), 1e-6)


@pytest.mark.parametrize("subscripts", ["mk,kn->nm", "km,nk", "...k,kn->n...", "kk,kn->n", "bm,bn->mbn", "ij,kl->k"])
def test_einsum_never_swaps_its_operands(subscripts):
    table = oracle.table("low")
    a, b = oracle.operands(table, (3, 3), (3, 3))
    x, w = a.astype(np.int64), b.astype(np.int64)
    expected = np.einsum(subscripts, x & ~3, w) + np.einsum(subscripts, x & 3, w & ~7)
    assert_close(jax.jit(nn.einsum(table), static_argnums=0)(subscripts, a, b), expected)


@pytest.mark.parametrize("numbers", [None, ("HWCN", "OHIW", "WNHC")])
def test_conv_general_dilated_has_the_axes_of_lax(numbers):
    x, kernel = normal((5, 4, 4, 6), (4, 3, 2, 2) if numbers else (4, 2, 3, 2))
    arguments = (2, 1), ((1, 0), (1, 2)), (1, 2), (1, 2), numbers, 2
    actual = nn.conv_general_dilated(EXACT)(x, kernel, *arguments)
    assert_close(actual, lax.conv_general_dilated(x, kernel, *arguments), 1e-6)


def attention(**options):
    return nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0), **options)


def test_all_six_products_of_attention_are_switched():
    model, (x,) = nn.approximate(attention(), COARSE), normal((5, 8))

    def times(a, b):
        return oracle.matmul(np.float32(a), np.float32(b), COARSE)

    q, k, v = (
        times(x, layer.kernel[...].reshape(8, 8)).reshape(5, 2, 4).swapaxes(0, 1)
        for layer in (model.query, model.key, model.value)
    )
    weights = np.exp(times(q / 2, k.swapaxes(1, 2)))
    mixed = times(weights / weights.sum(-1, keepdims=True), v).swapaxes(0, 1).reshape(5, 8)
    assert_close(call(model, x), times(mixed, model.out.kernel[...].reshape(8, 8)), 1e-6)
    assert products_in(model, x) == 6
    assert products_in(nn.approximate(attention(), COARSE, where=nnx.MultiHeadAttention), x) == 6


def test_attention_keeps_masks_dropout_shared_heads_and_rotation():
    rotary = functools.partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE())
    model, (x,) = attention(num_kv_heads=1, dropout_rate=0.3, attention_fn=rotary), normal((3, 5, 8))
    mask = np.arange(5)[None, None, None] != 2

    @nnx.jit
    def run(model):
        return model(x, mask=np.broadcast_to(mask, (3, 1, 5, 5)), is_causal=True, deterministic=False, rngs=nnx.Rngs(1))

    expected = run(model)
    assert_close(run(nn.approximate(model, EXACT)), expected, 1e-5)
    assert nn.approximate(model, None).attention_fn.func is rotary.func


def test_linen_attention_keeps_its_dropout():
    linen, (x,) = pytest.importorskip("flax.linen"), normal((2, 5, 8))
    exact = linen.MultiHeadDotProductAttention(2, dropout_rate=0.5, deterministic=False)
    layers = exact, exact.clone(attention_fn=nn.attention_fn(EXACT))
    expected, actual = jax.jit(lambda key: [layer.init_with_output(key, x)[0] for layer in layers])(jax.random.key(0))
    assert_close(actual, expected, 1e-5)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(2, 3, 3, padding="CIRCULAR", rngs=rngs)
        self.body = nnx.Sequential(nnx.Einsum("btc,cd->btd", (3, 4), rngs=rngs), nnx.LinearGeneral(4, 5, rngs=rngs))
        self.head = nnx.Linear(5, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.body(self.stem(x)))


def test_approximate_switches_chosen_layers_and_keeps_the_weights():
    model, (x,) = Model(nnx.Rngs(0)), normal((2, 6, 2))
    weights, expected = nnx.state(nnx.clone(model)), call(model, x)
    assert products_in(nn.approximate(model, COARSE, where=nnx.PathContains("body")), x) == 2
    assert products_in(nn.approximate(model, COARSE, where=lambda path, _: path == ("head",)), x) == 3
    assert not np.allclose(call(model, x), expected, atol=1e-2)
    assert products_in(nn.approximate(model, EXACT), x) == 4
    assert_close(call(model, x), expected, 1e-6)
    assert nnx.graphdef(model) == nnx.graphdef(nn.approximate(nnx.clone(model), Truncated(24)))
    assert products_in(nn.approximate(model, None), x) == 0
    assert_close(nnx.state(model), weights)


def test_approximate_refuses_what_it_cannot_switch():
    rngs = nnx.Rngs(0)
    for stubborn in (
        nnx.ConvTranspose(2, 2, 3, rngs=rngs),
        nn.BinaryLinear(2, 2, rngs=rngs),
        nnx.Linear(2, 2, dot_general=print, rngs=rngs),
    ):
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), stubborn)
        with pytest.raises(ValueError, match=r"at \('layers', 1\).*where="):
            nn.approximate(model, COARSE)
        assert model.layers[0].dot_general is lax.dot_general
    mixed = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nn.BinaryLinear(2, 2, rngs=rngs))
    nn.approximate(mixed, COARSE, where=nnx.PathContains(0))
    assert nn.approximate(mixed, None).layers[0].dot_general is lax.dot_general
    with pytest.raises(ValueError, match="chooses no layer"):
        nn.approximate(model, COARSE, where=nnx.Conv)
    with pytest.raises(TypeError, match="multiplier is a str"):
        nn.approximate(model, "mul8u_2AC")


def test_the_example_sweeps_multipliers_and_retrains(tmp_path, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    examples, plot = Path(__file__).parents[1] / "examples", tmp_path / "plot.png"
    monkeypatch.syspath_prepend(examples)
    monkeypatch.setattr(sys, "argv", ["example", "--output", str(plot)])
    runpy.run_path(str(examples / "approximate_network.py"), run_name="__main__")
    percent = {name: float(value) for name, value in re.findall(r"(.*): ([\d.]+)%", capsys.readouterr().out)}
    assert min(percent["float32"], percent["Truncated(8, 8)"]) > 95
    assert percent["int8 less 4 bits"] < percent["float32"]
    assert percent["retrained through Truncated(1, 0)"] > 94
    assert plot.stat().st_size > 10_000


@pytest.mark.parametrize(("axis_type", "name"), [("Auto", (3, 0)), ("Explicit", "low")], ids=str)
def test_a_sharded_batch_stays_sharded_through_training(axis_type, name):
    def loss_and_gradient(x):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Conv(2, 8, 3, rngs=rngs), attention(), lambda x: x.mean(1), nnx.Linear(8, 2, rngs=rngs)
        )
        nn.approximate(model, oracle.multiplier(name))
        return nnx.value_and_grad(lambda model: (model(x) ** 2).sum())(model)

    (x,) = normal((8, 5, 2))
    expected = jax.jit(loss_and_gradient)(x)
    with jax.set_mesh(jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType[axis_type],), devices=jax.devices("cpu"))):
        sharded = jax.device_put(x, jax.P("batch"))
        compiled = jax.jit(loss_and_gradient).lower(sharded).compile()
        assert "all-gather" not in compiled.as_text()
        actual = jax.device_get(compiled(sharded))
    assert_close(*(jax.flatten_util.ravel_pytree(tree)[0] for tree in (actual, expected)), 1e-5)
