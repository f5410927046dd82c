"""What the feature vectors say before any label is known. It is the slow part of a fit, and new labels can reuse it."""

import numpy as np
from scipy.sparse import csr_array, diags_array
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

MAX_ROWS = 15_000  # that are learned from without a label: the search for neighbours is quadratic
MAX_WIDTH = 384
WHITENING = 0.45  # the power of the variance that a direction is divided by
NEIGHBOURS = 5
ONE_SIDED = 0.25  # the weight of a link that only one of two rows asks for
HOPS = 2
POWER, FLOOR = 0.7, 0.24  # a direction's weight is its agreement to this power, plus the floor
OWN_SHARE, SMOOTHING_STEPS = 0.2, 10
TINY = 1e-12


def sample(count: int, most: int, seed: int) -> np.ndarray:
    """At most this many of the numbers below `count`, ascending."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:most])


def nearest(queries: np.ndarray, rows: np.ndarray, count: int, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each unit-length query, the most similar rows and their cosines. `own` is its place in `rows`, or -1.

    For so few neighbours, repeated `argmax` in float32 is several times as fast as scikit-learn's search.
    """
    places, cosines = np.empty((len(queries), count), int), np.empty((len(queries), count), np.float32)
    for start in range(0, len(queries), 256):
        part = slice(start, start + 256)
        similar = queries[part] @ rows.T
        lines, inside = np.arange(len(similar)), own[part] >= 0
        similar[lines[inside], own[part][inside]] = -np.inf
        for rank in range(count):
            places[part, rank] = best = similar.argmax(axis=1)
            cosines[part, rank], similar[lines, best] = similar[lines, best], -np.inf
    return places, cosines


class Space:
    """Principal coordinates, and a map that stretches the directions along which rows agree with their neighbours.

    Neighbours mostly share their class, and differ in pose, colour and background. `rows` are the rows of the features
    that it was made from, and `points` their coordinates, of length about 1. `smoothed` has them stretched, averaged
    over the neighbour graph, and of length 1.
    """

    def __init__(self, features: np.ndarray, seed: int = 0) -> None:
        self.rows, width = sample(len(features), MAX_ROWS, seed), min(MAX_WIDTH, features.shape[1])
        x = features[self.rows]
        self.centre = x.mean(axis=0, dtype=np.float64).astype(x.dtype)
        self.axes = _principal_axes(x - self.centre, seed)
        self.points = self.project(x)
        self.gram = self.points.T @ self.points

        # The directions are evened out only in part, since the faint ones are mostly noise.
        self.whitening = (self.gram.diagonal() / len(x) * width + 1) ** -WHITENING
        self.whitened = normalize(self.points * self.whitening)
        graph = _graph(self.whitened)
        stretching = self.whitening[:, None] * _stretching(self.whitened, graph, width)
        self.stretching = stretching / np.sqrt(np.sum(self.gram @ stretching * stretching) / len(x) + TINY)

        smoothed = own = self.points @ self.stretching
        for _ in range(SMOOTHING_STEPS):
            smoothed = graph @ smoothed
            smoothed += OWN_SHARE / (1 - OWN_SHARE) * own
            smoothed *= 1 - OWN_SHARE
        self.smoothed = normalize(smoothed)

    def project(self, features: np.ndarray) -> np.ndarray:
        return (features - self.centre).astype(np.float32, copy=False) @ self.axes

    def whiten(self, features: np.ndarray) -> np.ndarray:
        """Unit-length rows, among which neighbours are sought."""
        return normalize(self.project(features) * self.whitening)

    def places(self, rows: np.ndarray) -> np.ndarray:
        """Where these rows of the features are in `self.rows`, or -1."""
        places = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        return np.where(self.rows[places] == rows, places, -1)

    def smooth(self, features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """`smoothed` for any rows. One that is not in the graph borrows from its neighbours there."""
        places = self.places(rows)
        smoothed, outside = self.smoothed[places], places < 0
        if outside.any():
            strangers = features[rows[outside]]
            around, _ = nearest(self.whiten(strangers), self.whitened, NEIGHBOURS, places[outside])
            borrowed = self.smoothed[around].mean(axis=1)
            own = normalize(self.project(strangers) @ self.stretching)
            smoothed[outside] = normalize((1 - OWN_SHARE) * borrowed + OWN_SHARE * own)
        return smoothed


def _principal_axes(centred: np.ndarray, seed: int) -> np.ndarray:
    count, width = centred.shape
    if not (length := np.sqrt(np.square(centred).sum(dtype=np.float64) / count)):
        return np.zeros((width, 1), np.float32)
    solver = "covariance_eigh" if width <= min(count, 1024) else "auto"
    pca = PCA(min(MAX_WIDTH, count - 1, width), svd_solver=solver, random_state=seed)
    return (pca.fit((centred * float(1 / length)).astype(np.float32, copy=False)).components_.T / length).astype(
        np.float32
    )


def _graph(unit: np.ndarray) -> csr_array:
    """A matrix that averages over each row's neighbours."""
    count, each = len(unit), min(NEIGHBOURS, len(unit) - 1)
    places, _ = nearest(unit, unit, each, np.arange(count))
    asked = csr_array((np.ones(places.size, np.float32), places.ravel(), each * np.arange(count + 1)), (count, count))
    links = ONE_SIDED * asked.maximum(asked.T) + (1 - ONE_SIDED) * asked.minimum(asked.T)
    return (diags_array(1 / links.sum(axis=1)) @ links).tocsr()


def _stretching(unit: np.ndarray, graph: csr_array, width: int) -> np.ndarray:
    around = centred = unit - unit.mean(axis=0)
    for _ in range(HOPS):
        around = graph @ around
    variances, axes = np.linalg.eigh(centred.T @ centred)
    even = axes / np.sqrt(variances.clip(0) + variances.sum() / width + TINY)
    shared = even.T @ (centred.T @ around) @ even
    agreement, directions = np.linalg.eigh(shared + shared.T)
    return even @ directions * ((agreement.clip(0) / max(TINY, agreement.max())) ** POWER + FLOOR)
