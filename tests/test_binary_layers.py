import functools
import re
import runpy
from pathlib import Path

import binary_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdsp
from support import assert_close

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

import optax  # noqa: E402
import orbax.checkpoint as ocp  # noqa: E402

from jaxdsp import nn  # noqa: E402

ROOT = Path(__file__).parents[1]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def numpy_init(key, shape, dtype):
    """It spares compiling a random generator for every shape."""
    return jnp.asarray(normal(*shape, seed=shape), dtype)


def linear(*args, kind=nn.BinaryLinear, **options):
    return kind(*args, kernel_init=numpy_init, bias_init=numpy_init, rngs=nnx.Rngs(0), **options)


conv = functools.partial(linear, kind=nn.BinaryConv)


def norm(features, spread=4.0, **options):
    """Batch normalisation whose scales are positive, negative and zero."""
    layer = nnx.BatchNorm(features, rngs=nnx.Rngs(0), **options)
    scale, bias, mean = normal(3, features, seed=features)
    scale[:4], bias[:4] = [0, 0, 0, -1], [1, -1, 0, 0]
    mean = np.round(spread * mean)  # Sums then meet the mean exactly, where the sign of 0 decides.
    layer.scale[...], layer.bias[...], layer.mean[...] = scale, bias * (np.arange(features) % 3 < 2), mean
    layer.var[...] = np.full(features, spread**2, np.float32)
    return layer


@jax.jit
def run(model, x):
    return model(x)


def kinds(frozen):
    """The layers' names, with a * on those whose output is packed by thresholds."""
    return [type(x).__name__ + "*" * (getattr(x, "thresholds", None) is not None) for x in frozen.layers]


def check_frozen(model, x):
    frozen = nn.freeze(model)
    model.eval()
    expected, found = run(model, x), run(frozen, x)
    assert len(np.unique(expected.reshape(len(x), -1), axis=0)) > 1  # The network depends on its input.
    assert found.dtype == expected.dtype
    assert_array_equal(found, expected)
    return frozen


@pytest.mark.parametrize("binarize_input", [True, False])
def test_linear(binarize_input):
    layer, x = linear(33, 5, use_scale=True, binarize_input=binarize_input, precision="highest"), normal(2, 3, 33)
    kernel, bias = np.asarray(layer.kernel[...]), np.asarray(layer.bias[...])
    sums = (oracle.signs(x) if binarize_input else x) @ oracle.signs(kernel)
    assert_allclose(run(layer, x), sums * abs(kernel).mean(0) + bias, atol=1e-5)
    assert_allclose(run(layer, x[0, 0]), run(layer, x)[0, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((3, 2), {"strides": 2, "feature_group_count": 3}),
        ((3, 2), {"padding": "CIRCULAR", "kernel_dilation": (1, 3)}),
        ((3, 3), {"padding": "REFLECT", "binarize_input": False}),
        ((2, 2), {"padding": [(1, 0), 2], "input_dilation": 2}),
        ((2, 2), {"mask": np.tril(np.ones((2, 2, 6, 9), np.float32))}),
        (2, {"padding": "CAUSAL", "kernel_dilation": 2}),
    ],
)
def test_conv_is_flax_conv_on_signs_and_freezes(size, options):
    layer, x = conv(6, 9, size, precision="highest", **options), normal(2, 5, 7, 6)
    plain = conv(
        6, 9, size, kind=nnx.Conv, precision="highest", **{k: options[k] for k in options.keys() - {"binarize_input"}}
    )
    plain.kernel[...] = oracle.signs(layer.kernel[...]).astype(np.float32)
    assert_allclose(run(layer, x), run(plain, jaxdsp.sign(x) if layer.binarize_input else x), atol=1e-5)
    check_frozen(layer, x)


def test_surrogate_reaches_inputs_and_weights():
    layer, x = linear(7, 3, surrogate=jnp.square, precision="highest"), normal(4, 7)
    by_layer, by_x = jax.jit(jax.grad(lambda layer, x: layer(x).sum(), (0, 1)))(layer, x)
    kernel, ones = np.asarray(layer.kernel[...]), np.ones((4, 3))
    assert_allclose(by_layer.kernel[...], oracle.signs(x).T @ ones * kernel**2, rtol=1e-6)
    assert_allclose(by_x, ones @ oracle.signs(kernel).T * x**2, rtol=1e-6)


def test_clipping_stops_binary_kernels_at_one_where_they_still_learn():
    model = nnx.Sequential(linear(5, 4), linear(4, 3, kind=nnx.Linear))
    optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(1.0), nn.clip_weights(model)), wrt=nnx.Param)
    binary, plain = model.layers
    binary.kernel[...] = np.clip(binary.kernel[...], -1, 1)
    before = jax.tree.map(np.array, nnx.state(model, nnx.Param))
    optimizer.update(model, jax.tree.map(lambda x: np.full_like(x, -9), before))
    assert_allclose(binary.kernel[...], 1, atol=2**-24, rtol=0)
    assert_allclose(binary.bias[...], before["layers"][0]["bias"][...] + 9)
    assert_allclose(plain.kernel[...], before["layers"][1]["kernel"][...] + 9)
    assert_array_equal(jax.grad(lambda layer: layer(np.ones(5, np.float32)).sum())(binary).kernel[...], 1)


def test_clipping_without_a_model_takes_any_pytree():
    clip, params = nn.clip_weights(limit=2), {"w": np.float32([1.5, -1.5, 0.25])}
    updates, _ = clip.update({"w": np.float32([1, -1, 1e-9])}, clip.init(params), params)
    assert_array_equal(updates["w"], np.float32([0.5, -0.5, 1e-9]))


def perceptron(**options):
    return nnx.Sequential(
        nnx.Sequential(linear(50, 70, use_scale=True, **options), norm(70), nnx.Dropout(0.5, rngs=nnx.Rngs(0))),
        nnx.Sequential(linear(70, 64, use_bias=False, **options), norm(64), nnx.hard_tanh),
        linear(64, 10, **options),
    )


def test_frozen_perceptron_stays_packed(implementation):
    model, x = perceptron(implementation=implementation), normal(200, 50)
    frozen = check_frozen(model, x)
    assert kinds(frozen) == ["FrozenLayer*", "FrozenLayer*", "FrozenLayer"]
    assert_array_equal(run(frozen, jaxdsp.pack_signs(x)), run(model, x))


def test_frozen_convolutions_stay_packed_through_pooling(implementation):
    binary_conv = functools.partial(conv, use_bias=False, implementation=implementation)
    model = nnx.Sequential(
        *(binary_conv(3, 33, (3, 3), binarize_input=False), norm(33)),
        *(binary_conv(33, 40, (3, 3), strides=2), nn.MaxPool((2, 2), (1, 1), "SAME"), norm(40, 12.0)),
        *(binary_conv(40, 20, (2, 2), padding="VALID"), norm(20), nn.MaxPool((2, 2)), nn.Flatten()),
        linear(2 * 2 * 20, 7, kind=nn.BinaryLinear),
    )
    frozen = check_frozen(model, np.round(4 * normal(6, 10, 11, 3)))
    assert kinds(frozen)[2:] == [*["FrozenLayer*", "PackedMaxPool"] * 2, "PackedFlatten", "FrozenLayer"]


def test_a_sign_ahead_of_a_float_layer_is_folded_and_unknown_layers_stay():
    pool = functools.partial(nnx.max_pool, window_shape=(2,))
    model = nnx.Sequential(
        *(conv(8, 12, 3, padding="CAUSAL", pad_value=1), nnx.relu, norm(12, 1.0)),
        *(conv(12, 32, 2, feature_group_count=2), norm(32), pool, norm(32, 0.3), jaxdsp.sign),
        *(nn.Flatten(2), linear(8 * 32, 4, kind=nnx.Linear)),
    )
    assert kinds(check_frozen(model, normal(16, 9, 8)))[2:6] == ["BatchNorm", "FrozenLayer*", "PackedMaxPool", "Unpack"]


def test_any_module_freezes_and_the_original_is_untouched():
    class Residual(nnx.Module):
        def __init__(self):
            self.stem, self.branch = linear(50, 10), perceptron()

        def __call__(self, x):
            return self.stem(x) + self.branch(x)

    model = Residual()
    frozen = check_frozen(model, normal(20, 50))
    assert kinds(frozen.branch)[0] == "FrozenLayer*"
    assert frozen.stem.words.shape == (2, 10)
    assert model.stem.kernel.shape == (50, 10)


def test_max_pool_takes_one_stride_and_padding_for_all_axes():
    x = normal(2, 7, 6, 3)
    assert_array_equal(nn.MaxPool((3, 3), 2, 1)(x), nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))))


def test_real_inputs_are_not_rounded_to_tf32():
    for layer, x in (
        (linear(3, 2, binarize_input=False), normal(1, 3)),
        (conv(3, 2, 3, binarize_input=False), normal(1, 4, 3)),
    ):
        assert "HIGHEST" in run.lower(layer, x).as_text()


def test_stacked_layers_keep_packed_weights():
    stacked = jax.tree.map(lambda x: jnp.stack([x, -x]), nnx.Sequential(linear(9, 9), linear(9, 4)))
    each, x = jax.vmap(run, (0, None)), normal(5, 9)
    assert_array_equal(each(nn.freeze(stacked), x), each(stacked, x))


def test_half_precision_freezes_exactly():
    first, last = linear(600, 40, dtype=jnp.bfloat16, use_bias=False), linear(40, 5, dtype=jnp.bfloat16)
    check_frozen(nnx.Sequential(first, norm(40, dtype=jnp.bfloat16), last), normal(64, 600))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_training_and_inference_are_data_parallel(kind):
    model = nnx.Sequential(conv(3, 8, (2, 2)), norm(8), nn.MaxPool((2, 2)), nn.Flatten(), linear(2 * 2 * 8, 5))
    frozen, x = nn.freeze(model), normal(8, 4, 4, 3)
    model.eval()

    @jax.jit
    def step(model, frozen, x):
        return jax.grad(lambda model: (model(x) ** 2).mean())(model), frozen(x)

    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType[kind],), devices=jax.devices("cpu"))
    placed = jax.device_put((model, frozen, x), tuple(jax.NamedSharding(mesh, jax.P(*s)) for s in ((), (), ("data",))))
    with jax.set_mesh(mesh):
        compiled = step.lower(*placed).compile()
    assert "all-gather" not in compiled.as_text()
    with jax.default_matmul_precision("highest"):
        assert_close(compiled(*placed), step(model, frozen, x), 1e-5)


def test_frozen_weights_take_a_32nd():
    frozen = nn.freeze(linear(256, 64, use_bias=False))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(frozen)) == 256 * 64 * 4 // 32


def clip_for_another_model():
    nn.clip_weights(perceptron()).update({"w": 1.0}, (), {"w": 1.0})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linear(4, 2)(np.ones(4, np.uint8)), TypeError, "inputs has dtype uint8"),
        (lambda: linear(4, 2, surrogate="none"), ValueError, "surrogate is 'none'"),
        (lambda: conv(4, 2, (1, 1, 1)), ValueError, "kernel_size"),
        (lambda: conv(4, 2, 1, pad_value=2), ValueError, "pad_value is 2"),
        (lambda: nn.freeze(linear(4, 2, kind=nnx.Linear)), ValueError, "nothing to freeze"),
        (lambda: nn.freeze(nn.freeze(linear(4, 2))), ValueError, "frozen already"),
        (lambda: nn.freeze(linear(4, 2))(np.ones(5, np.float32)), ValueError, "needs 4 features"),
        (lambda: nn.clip_weights(limit=0), ValueError, "limit is 0"),
        (clip_for_another_model, ValueError, "none of the model's binary kernels"),
        (lambda: linear(40, 8)(normal(2, 39)), ValueError, r"inputs has shape \(2, 39\), but needs 40 features"),
        (lambda: nn.MaxPool(2), TypeError, "window_shape is 2"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Blocks(nnx.Module):
    def __init__(self):
        self.blocks = nnx.List([nnx.data((linear(50, 50), norm(50))) for _ in range(2)])

    def __call__(self, x):
        for layer, normalise in self.blocks:
            x += normalise(layer(x))
        return x


@pytest.mark.parametrize("network", [perceptron, Blocks])
def test_orbax_restores_a_frozen_model(tmp_path, network):
    x = normal(200, 50)
    frozen = check_frozen(network(), x)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "frozen", frozen)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "frozen", jax.eval_shape(lambda: nn.freeze(network())))
    assert_array_equal(run(restored, x), run(frozen, x))


def test_the_example_reaches_96_percent_on_digits(tmp_path, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("sys.argv", ["binary_network.py", "--output", str(tmp_path / "curve.png")])
    runpy.run_path(str(ROOT / "examples/binary_network.py"), run_name="__main__")
    accuracy, changed = re.search(r"frozen: test accuracy (.*)%, with (\d+) ", capsys.readouterr().out).groups()
    assert float(accuracy) >= 96
    assert changed == "0"
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
