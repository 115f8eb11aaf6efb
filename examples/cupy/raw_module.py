"""Launches ferrostat's top-k between two kernels of your own: on one stream, and then as one graph."""

import cupy
import ferrostat.cupy as fs
import numpy as np

own = cupy.RawModule(
    code="""
    extern "C" __global__ void square(const float* x, float* power) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      power[i] = x[i] * x[i];
    }
    extern "C" __global__ void drop_peaks(const long long* peaks, float* x, long long length) {
      x[blockIdx.x * length + peaks[blockIdx.x * blockDim.x + threadIdx.x]] = 0;
    }"""
)
square, drop_peaks = own.get_function("square"), own.get_function("drop_peaks")
rows, length, k = 8, 100_000, 10

with cupy.cuda.Stream(non_blocking=True) as stream:
    x = cupy.asarray(np.random.default_rng(0).standard_normal((rows, length), np.float32))
    power = cupy.empty_like(x)
    plan = fs.plan(fs.topk, power, k)

    def step() -> None:
        square((x.size // 256,), (256,), (x, power))
        for kernel, grid, block, args, shared_mem in plan.launches:  # or plan.run()
            kernel(grid, block, args, shared_mem=shared_mem)
        drop_peaks((rows,), (k,), (plan.result.indices, x, length))

    step()
    print("the first peaks:", *plan.result.indices.get()[0])

    stream.begin_capture()
    step()
    graph = stream.end_capture()
    graph.launch()
    print("the next peaks:", *plan.result.indices.get()[0])
