"""Ridge regression whose penalty is chosen from the data."""

from typing import TYPE_CHECKING

import numpy as np

from perstep.core.arrays import Floats
from perstep.credit.batch import Pool
from perstep.credit.operations import denoise, mean

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_RATIOS = np.geomspace(1e-3, 1e3, 25)  # of a weight's variance to the noise's, for a unit feature


def ridge(gram: Floats, moment: Floats, squares: float, rows: int) -> Floats:
    """Return the posterior mean of w in y = X w + noise, from X'X, X'y, y'y and the free rows.

    The weights' prior variance is the likeliest for these data, which MacKay 1992 calls the
    evidence. If the likeliest is that X explains nothing, every weight is 0.
    """
    if rows < 1 or squares <= 0 or not gram.any():
        return np.zeros(len(moment))
    sizes, axes = np.linalg.eigh(gram)
    sizes, along = sizes.clip(min=0), axes.T @ moment
    ratios = np.append(0.0, _RATIOS / (gram.trace() / rows))[:, None]
    gains = ratios / (1 + ratios * sizes)
    unexplained = (squares - gains @ along**2).clip(min=1e-12 * squares)
    evidence = -rows * np.log(unexplained) - np.log1p(ratios * sizes).sum(1)
    return np.asarray(axes @ (gains[evidence.argmax()] * along))


def pooled_ridge(x: "csr_array", y: Floats, pool: Pool) -> Floats:
    """Return the `ridge` weights of sparse features, with a free mean for each pool of rows."""
    y = denoise(y - mean(y, pool), np.abs(y))
    if not y.any():
        return np.zeros(x.shape[1])
    sizes = np.bincount(pool)
    sums = one_hot(pool, 1 / np.sqrt(sizes[pool].astype(np.float64))).T @ x
    squares = (x.T @ x).toarray()
    gram = denoise(squares - (sums.T @ sums).toarray(), np.abs(squares))
    return ridge(gram, x.T @ y, float(y @ y), len(y) - int(np.count_nonzero(sizes)))


def one_hot(pool: Pool, values: Floats | None = None) -> "csr_array":
    """Return a matrix with a column for each pool, and in each row a 1 or that row's value."""
    from scipy.sparse import coo_array  # slow to import

    entries = np.ones(len(pool)) if values is None else values
    return coo_array((entries, (np.arange(len(pool)), pool))).tocsr()
