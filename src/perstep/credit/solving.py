"""Solving a graph's linear system in time that grows with its edges."""

import numpy as np
from scipy.sparse import csr_array, diags_array, triu
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, gmres, splu, spsolve

from perstep.core.arrays import Floats

LARGEST_DIRECT = 500
"""A part of the graph with no more states than this is factorised, however it fills in."""

_TOLERANCE = 1e-14
_ROUNDS, _ITERATIONS = 12, 40


def solve(system: csr_array, paid: Floats) -> Floats:
    """Return x with `system @ x = paid`, for a diagonally dominant system.

    Each large connected part is solved alone, so that its precision is relative to its own values.
    """
    _, part = connected_components(system, directed=False)
    sizes = np.bincount(part)
    values = np.zeros(len(paid))
    if len(small := np.flatnonzero(sizes[part] <= LARGEST_DIRECT)):
        values[small] = spsolve(system[small][:, small], paid[small])
    for large in np.flatnonzero(sizes > LARGEST_DIRECT):
        own = np.flatnonzero(part == large)
        values[own] = _iterated(system[own][:, own], paid[own])
    return values


def _iterated(system: csr_array, paid: Floats) -> Floats:
    """GMRES with a Gauss-Seidel sweep, which is exact along a chain of states met in order.

    A well-mixed graph fills a factorisation in, and converges quickly. One that converges slowly,
    such as a long corridor, has narrow cuts and factorises cheaply.
    """
    scale = 1 / system.diagonal()
    system, paid = diags_array(scale) @ system, scale * paid
    sweep = splu(triu(system, format="csc"), permc_spec="NATURAL", diag_pivot_thresh=0).solve
    swept = LinearOperator(system.shape, lambda x: system @ sweep(x), dtype=np.float64)
    values: Floats = np.zeros(len(paid))
    for _ in range(_ROUNDS):
        residual = paid - system @ values
        if (error := np.abs(residual).max()) <= _TOLERANCE * np.abs(values).max():
            return values
        change, _ = gmres(swept, residual / error, rtol=1e-8, restart=_ITERATIONS, maxiter=1)
        values += error * sweep(change)
    return np.asarray(spsolve(system, paid))
