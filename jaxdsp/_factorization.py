"""Exact factorisation of an integer matrix into a few outer products of int8 vectors, on the host.

Products are `einsum`s and not BLAS calls: on matrices this small, BLAS's threads make a busy machine 100 times slower.
"""

import math

import numpy as np

type Factors = tuple[np.ndarray, np.ndarray]  # (rows, term) and (columns, term)

_MAX_EXCHANGES = 400


def factorize(matrix: np.ndarray, max_terms: int, lowest: int = -128) -> Factors | None:
    """int8 `left` and `right`, no entry below `lowest`, with `left @ right.T == matrix`; None if none is found.

    The rows span a lattice, and have integer coordinates in any basis of it. Shortening the basis and the coordinates
    together brings most terms into int8. Those that stay too wide are split.
    """
    matrix = matrix.astype(np.int64)
    if (factors := _lattice(matrix, max_terms)) is None:
        return None
    coordinates, basis = factors
    if (np.abs(coordinates).max(axis=0) * np.abs(basis).max(axis=1)).sum() > max_terms * 128**2:
        return None
    terms = [part for u, v in zip(coordinates.T, basis, strict=True) for part in _split(u, v, lowest)]
    terms = terms or [(np.zeros(matrix.shape[0], np.int64), np.zeros(matrix.shape[1], np.int64))]
    left, right = (np.stack(side, axis=1).astype(np.int8) for side in zip(*terms, strict=True))
    exact = np.array_equal(left.astype(np.int64) @ right.T, matrix)
    return (left, right) if exact and len(terms) <= max_terms else None


def _lattice(matrix: np.ndarray, max_rank: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Short integer `coordinates` and `basis` whose product is `matrix`, by Euclid's algorithm in many dimensions."""
    rows = matrix.astype(float)  # Integers below 2^53 are exact.
    if (basis := _independent_rows(rows, max_rank)) is None:
        return None
    for _ in range(_MAX_EXCHANGES):
        coordinates = _coordinates(rows, basis)
        _shorten(coordinates, basis)
        whole = np.rint(coordinates)
        remainders = rows - _dots(whole, basis.T)
        lengths = np.linalg.norm(remainders, axis=1)
        if not lengths.any():
            return whole.astype(np.int64), basis.astype(np.int64)
        # A remainder is in the lattice too. Exchanging it for a basis vector at least halves the basis's volume.
        row = np.where(lengths > 0, lengths, np.inf).argmin()
        basis[np.abs(coordinates[row] - whole[row]).argmax()] = remainders[row]
    return None


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ik,jk->ij", a, b)


def _coordinates(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The real numbers that combine `basis` into `rows`, by way of an orthonormal basis."""
    axes = basis.copy()
    for i in range(len(axes)):
        axes[i] /= np.linalg.norm(axes[i])
        axes[i + 1 :] -= _dots(axes[i + 1 :], axes[i, None]) * axes[i]
    return _dots(_dots(rows, axes), np.linalg.inv(_dots(axes, basis)))


def _independent_rows(rows: np.ndarray, most: int) -> np.ndarray | None:
    """As many rows as the rank, each the farthest from the span of those before it; None if that is above `most`."""
    rest = rows.copy()
    chosen: list[int] = []
    while (distances := np.linalg.norm(rest, axis=1)).max() > 1e-6:
        if len(chosen) == most:
            return None
        chosen.append(int(distances.argmax()))
        direction = rest[chosen[-1], None] / distances.max()
        rest -= _dots(rest, direction) * direction
    return rows[chosen]


def _shorten(left: np.ndarray, right: np.ndarray) -> None:
    """Seysen's reduction, in place: keep `left @ right`, and lower the sum of its terms' squared norms."""
    u, v = _dots(left.T, left.T), _dots(right, right)
    while len(right) > 1:
        weights = np.outer(u.diagonal(), v.diagonal())
        ideal = (v / v.diagonal() - u / u.diagonal()[:, None]) / 2  # How much of right[j] to take from right[i].
        steps = np.rint(ideal)
        gains = weights * steps * (2 * ideal - steps)
        i, j = np.unravel_index(gains.argmax(), gains.shape)
        if gains[i, j] <= 1e-9 * weights.trace():
            return
        right[i] -= steps[i, j] * right[j]
        left[:, j] += steps[i, j] * left[:, i]
        u[j] = u[:, j] = _dots(left.T, left.T[j, None])[:, 0]
        v[i] = v[:, i] = _dots(right, right[i, None])[:, 0]


def _split(u: np.ndarray, v: np.ndarray, lowest: int) -> list[Factors]:
    """The outer product of `u` and `v` as a sum of outer products with entries from `lowest` to 127."""
    if not (u.any() and v.any()):
        return []
    common = int(np.gcd.reduce(u)), int(np.gcd.reduce(v))
    scale, plain_u, plain_v = math.prod(common), u // common[0], v // common[1]
    for share in range(-128, 129):
        if share and scale % share == 0:
            pair = plain_u * share, plain_v * (scale // share)
            if all(lowest <= side.min() and side.max() <= 127 for side in pair):
                return [pair]
    if np.abs(plain_u).max() < np.abs(plain_v).max():
        return [(u, v) for v, u in _split(v, u, lowest)]
    # Peel off as much of the wider side as one term holds, and pass any room in the narrower side on to it.
    u, v = plain_u * scale, plain_v
    room = max(1, 127 // int(np.abs(v).max()))
    part = np.clip(np.rint(u / room).astype(np.int64), -127, 127)
    return _split(part, v * room, lowest) + _split(u - part * room, v, lowest)
