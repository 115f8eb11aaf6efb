"""Times weighted quantiles on the GPU beside a sort and a cumulative sum in PyTorch, and prints a table."""

import cupy
import ferrostat.cupy
import torch

from bench.clock import device_us

# The rows, their length, and the number of q.
SHAPES = [
    *((1, 100_000_000, count) for count in (1, 9, 99, 1000)),
    *((1, 1_000_000, count) for count in (1, 99)),
    *((rows, n, count) for rows, n in [(600, 50_000), (30_000, 1000), (1_000_000, 20)] for count in (1, 99)),
]


def by_sorting(values: torch.Tensor, weights: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    ordered, indices = values.sort()
    sums = weights.gather(1, indices).cumsum(1, dtype=torch.float64)
    return ordered.gather(1, torch.searchsorted(sums, q * sums[:, -1:])).T


def measure(rows: int, n: int, count: int) -> tuple[float, float]:
    values, weights = torch.randn(rows, n, device="cuda"), torch.rand(rows, n, device="cuda")
    q = torch.rand(count, dtype=torch.float64, device="cuda")
    a, a_weights, a_q = map(cupy.asarray, (values, weights, q))

    def ours() -> cupy.ndarray:
        return ferrostat.cupy.quantile(a, a_q, 1, method="inverted_cdf", weights=a_weights)

    if not torch.equal(torch.from_dlpack(ours()), by_sorting(values, weights, q)):
        raise SystemExit(f"{count} q of {rows} rows of {n} differ from the sort's")
    return device_us(ours), device_us(lambda: by_sorting(values, weights, q))


def main() -> None:
    torch.manual_seed(0)
    print(f"Microseconds for float32 on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| rows | length | q | ferrostat | sort |\n| --- | --- | --- | --- | --- |")
    for shape in SHAPES:
        print("".join(f"| {number:,.0f} " for number in (*shape, *measure(*shape))) + "|")


if __name__ == "__main__":
    main()
