"""Top-k, median and batchnorm on CuPy arrays, on a stream of the caller's."""

import cupy
import ferrostat.cupy as fs
import numpy as np

with cupy.cuda.Stream(non_blocking=True):
    x = cupy.asarray(np.array([[0, 7, 2, 9], [4, 11, 6, 1], [8, 3, 10, 5]], np.float32))

    values, indices = fs.topk(x, 2)
    print("top-k values:", *values.get().ravel())
    print("top-k indices:", *indices.get().ravel())

    print("median:", fs.median(x).get())

    weight = cupy.asarray(np.ones(4, np.float32))
    y, saved = fs.batch_norm(x, weight=weight, training=True, return_saved=True)
    print("batchnorm:", *y.get().ravel())
    print("weight gradient:", *fs.batch_norm_backward(y, saved).weight.get())
