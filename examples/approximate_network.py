"""Trains a float network, plots its accuracy across approximate multipliers, and retrains it through a poor one.

python examples/approximate_network.py [--fashion-mnist FOLDER] [--table mul8u_2AC.bin ...]
"""

import argparse
from pathlib import Path

import _datasets
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import jaxdsp
from jaxdsp import nn

BATCH = 100
POOR = jaxdsp.Truncated(1, 0)  # It keeps only signs and exponents.


def network(side: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """An ordinary Flax model, which knows nothing of approximate multipliers."""
    return nnx.Sequential(
        nnx.Conv(1, 16, (3, 3), strides=2, rngs=rngs),
        nnx.relu,
        nn.Flatten(),
        nnx.Linear(16 * (side // 2) ** 2, 128, rngs=rngs),
        nnx.relu,
        nnx.Linear(128, 10, rngs=rngs),
    )


def without_low_bits(bits: int) -> jaxdsp.Table:
    """An int8 multiplier that ignores the lowest bits of both operands."""
    return jaxdsp.Table.from_function(lambda a, b: (a >> bits) * (b >> bits) << 2 * bits, signed=True)


@nnx.jit
def train_step(model, optimizer, images, labels):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    optimizer.update(model, nnx.grad(loss)(model))


@nnx.jit
def predict(model, images):
    return model(images).argmax(-1)


def accuracy(model: nnx.Module, test: _datasets.Split) -> float:
    return 100 * np.mean(np.asarray(predict(model, test.images)) == test.labels)


def fit(model: nnx.Module, train: _datasets.Split, test: _datasets.Split, epochs: int) -> list[float]:
    """Trains `model` in place, and returns its test accuracy before the first epoch and after each."""
    rng, steps = np.random.default_rng(0), len(train.labels) // BATCH
    optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(1e-2, epochs * steps)), wrt=nnx.Param)
    curve = [accuracy(model, test)]
    for _ in range(epochs):
        for batch in rng.permutation(len(train.labels))[: steps * BATCH].reshape(steps, BATCH):
            train_step(model, optimizer, train.images[batch], train.labels[batch])
        curve.append(accuracy(model, test))
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fashion-mnist", type=Path, metavar="FOLDER", help="default: scikit-learn's digits")
    parser.add_argument("--table", type=Path, nargs="+", default=[], help="TFApprox files of unsigned multipliers")
    parser.add_argument("--epochs", type=int, help="of training, and again of retraining (default: 30, or 4)")
    parser.add_argument("--output", type=Path, default=Path("approximate_network.png"))
    args = parser.parse_args()
    epochs = args.epochs or (4 if args.fashion_mnist else 30)
    settings = [(8, 0), (8, 8), (4, 4), (2, 0), (1, 0)]
    multipliers = {f"Truncated{setting}": jaxdsp.Truncated(*setting) for setting in settings}
    multipliers |= {f"int8 less {bits} bits": without_low_bits(bits) for bits in (0, 2, 4)}
    multipliers |= {path.stem: jaxdsp.Table.from_file(path) for path in args.table}

    train, test = _datasets.load(args.fashion_mnist)
    model = network(train.images.shape[1], nnx.Rngs(0))
    exact = fit(model, train, test, epochs)[-1]
    print(f"float32: {exact:.1f}%")

    accuracies = {}
    for name, multiplier in multipliers.items():
        accuracies[name] = accuracy(nn.approximate(model, multiplier), test)
        error = jaxdsp.error_metrics(multiplier).mean_relative_error
        print(f"{name}: {accuracies[name]:.1f}%, with a mean relative error of {error:.3f}")

    curve = fit(nn.approximate(model, POOR), train, test, epochs)
    print(f"retrained through Truncated(1, 0): {curve[-1]:.1f}%")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.plot(list(accuracies.values()), list(accuracies), "o")
    left.axvline(exact, color="gray", linestyle=":")
    left.set(xlabel="test accuracy (%)", title="Float weights, approximate products")
    left.invert_yaxis()
    right.plot(curve, ".-", label="Truncated(1, 0)")
    right.axhline(exact, color="gray", linestyle=":", label="float32")
    right.set(xlabel="epoch", ylabel="test accuracy (%)", title="Retraining")
    right.legend()
    figure.savefig(args.output)


if __name__ == "__main__":
    main()
