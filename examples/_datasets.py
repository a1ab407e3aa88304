"""Labelled images for the network examples."""

import gzip
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    images: np.ndarray  # float32 (example, row, column, 1), from 0 to 1
    labels: np.ndarray  # int32 (example,), from 0 to 9


def load(folder: Path | None = None) -> tuple[Split, Split]:
    """The training and test splits of Fashion-MNIST in `folder`, or of scikit-learn's digits if there is none."""
    if folder is None:
        return _digits()
    return _fashion_mnist(folder, "train"), _fashion_mnist(folder, "t10k")


def _digits() -> tuple[Split, Split]:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    images, labels = (digits.images[..., None] / 16).astype(np.float32), digits.target.astype(np.int32)
    train, test = train_test_split(np.arange(len(labels)), test_size=0.2, random_state=0, stratify=labels)
    return Split(images[train], labels[train]), Split(images[test], labels[test])


def _fashion_mnist(folder: Path, split: str) -> Split:
    """Read the gzipped IDX files, as published and as in Debian's dataset-fashion-mnist."""

    def read(name: str, header_bytes: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header_bytes)

    images = read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
    return Split(images.astype(np.float32) / 255, read(f"{split}-labels-idx1-ubyte.gz", 8).astype(np.int32))
