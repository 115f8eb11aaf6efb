"""A call of every operation on one float32 matrix of SHAPE, for tests of what they all must do."""

import numpy as np

SHAPE = (6, 500)


def _gradient(norm, backward, x, **options):
    return backward(x, norm(x, axis=1, activation="silu", return_saved=True, **options)[1]).input


# Each takes the module and the matrix.
CALLS = {
    "median": lambda fs, x: fs.median(x, 1),
    "nanmedian": lambda fs, x: fs.nanmedian(x),
    "quantile": lambda fs, x: fs.quantile(x, [0.1, 0.7], 1),
    "nanquantile": lambda fs, x: fs.nanquantile(x, 0.3, 0, method="inverted_cdf", weights=[1, 5, 0, 2, 2, 7]),
    "percentile": lambda fs, x: fs.percentile(x, 30, 1, method="lower"),
    "nanpercentile": lambda fs, x: fs.nanpercentile(x, [30], 1),
    "topk": lambda fs, x: fs.topk(x, 5, lengths=np.arange(10, 70, 10, np.int16)).indices,
    "median_filter": lambda fs, x: fs.median_filter(x, 3),
    "rank_filter": lambda fs, x: fs.rank_filter(x, 1, footprint=np.eye(3), output=np.float64),
    "percentile_filter": lambda fs, x: fs.percentile_filter(x, 20, (1, 31)),
    "move_median": lambda fs, x: fs.move_median(x, 9, 1),
    "segment_topk": lambda fs, x: fs.segment_topk(x, 2, offsets=[0, 1, 1, 6]).indices,
    "segment_median": lambda fs, x: fs.segment_median(x, index=[2, 0, 2, 0, 1, 2], segments=3),
    "segment_quantile": lambda fs, x: fs.segment_quantile(x, [0.2, 0.9], offsets=np.int32([0, 2, 6])),
    "batch_norm": lambda fs, x: fs.batch_norm(x, training=True, residual=x),
    "batch_norm_backward": lambda fs, x: _gradient(fs.batch_norm, fs.batch_norm_backward, x, training=True),
    "instance_norm": lambda fs, x: fs.instance_norm(x),
    "instance_norm_backward": lambda fs, x: _gradient(fs.instance_norm, fs.instance_norm_backward, x),
}


def matrix(name, seed=0):
    """Instance norm needs a third axis."""
    values = np.random.default_rng(seed).standard_normal(SHAPE, np.float32)
    return values.reshape(6, 10, -1) if name.startswith("instance") else values


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
