"""Trains a binary perceptron, freezes it, and plots its learning curve.

python examples/binary_network.py [--fashion-mnist FOLDER]
"""

import argparse
from pathlib import Path

import _datasets
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

from jaxdsp import nn

BATCH = 100


def perceptron(pixels: int, width: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """Every weight is binary. A binary layer takes the signs of its input, so there is no other activation."""

    def block(inputs: int, outputs: int, **options) -> nnx.Sequential:
        linear = nn.BinaryLinear(inputs, outputs, use_bias=False, rngs=rngs, **options)
        return nnx.Sequential(linear, nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs))

    return nnx.Sequential(
        nn.Flatten(), block(pixels, width, binarize_input=False), block(width, width), block(width, 10)
    )


@nnx.jit
def train_step(model, optimizer, images, labels):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


@nnx.jit
def predict(model, images):
    return model(images).argmax(-1)


def size(model: nnx.Module) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fashion-mnist", type=Path, metavar="FOLDER", help="default: scikit-learn's digits")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--output", type=Path, default=Path("binary_network.png"))
    args = parser.parse_args()

    train, test = _datasets.load(args.fashion_mnist)
    steps = len(train.labels) // BATCH
    model = perceptron(train.images[0].size, args.width, nnx.Rngs(0))
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, args.epochs * steps))
    optimizer = nnx.Optimizer(model, optax.chain(adam, nn.clip_weights(model)), wrt=nnx.Param)

    rng, losses, accuracies = np.random.default_rng(0), [], []
    for epoch in range(1, args.epochs + 1):
        model.train()
        batches = rng.permutation(len(train.labels))[: steps * BATCH].reshape(steps, BATCH)
        losses.append(np.mean([train_step(model, optimizer, train.images[i], train.labels[i]) for i in batches]))
        model.eval()
        trained = np.asarray(predict(model, test.images))
        accuracies.append(100 * np.mean(trained == test.labels))
        print(f"epoch {epoch}: training loss {losses[-1]:.3f}, test accuracy {accuracies[-1]:.1f}%")

    frozen = nn.freeze(model)
    deployed = np.asarray(predict(frozen, test.images))
    accuracy = 100 * np.mean(deployed == test.labels)
    print(f"frozen: {size(frozen):,} bytes in place of {size(model):,}")
    print(f"frozen: test accuracy {accuracy:.1f}%, with {np.sum(deployed != trained)} predictions changed")

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    epochs = range(1, args.epochs + 1)
    left.semilogy(epochs, losses)
    left.set(xlabel="epoch", ylabel="training loss")
    right.plot(epochs, accuracies, label="in training")
    right.plot(args.epochs, accuracy, "o", label=f"frozen: {accuracy:.1f}%")
    right.set(xlabel="epoch", ylabel="test accuracy (%)")
    right.legend()
    figure.savefig(args.output)


if __name__ == "__main__":
    main()
