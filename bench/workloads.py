"""The named workloads: shapes from real uses of each operation."""

from bench.batchnorm import BatchNorm
from bench.segments import Segments
from bench.selection import CupyStack, Select, TopK
from bench.trial import bf16, f16


def _both_halves(name: str, *shape: int, **options: object) -> dict[str, BatchNorm]:
    return {f"bn/{name}/{phase}": BatchNorm(shape, phase, **options) for phase in ("forward", "backward")}


WORKLOADS = {
    "topk/headline": TopK((512, 2_000_000), 100, fill="uniform"),
    "topk/one-long-row": TopK((1, 100_000_000), 100),
    "topk/gradient-1pct": TopK((1, 25_000_000), 250_000, ordered=False),
    "topk/sampling-1": TopK((1, 151_936), 50),
    "topk/sampling-64": TopK((64, 151_936), 50, bf16),
    "topk/sampling-256": TopK((256, 128_256), 50),
    "topk/attention-single": TopK((1, 131_072), 2048, ordered=False),
    "topk/attention-decode": TopK((64, 131_072), 2048, ordered=False),
    "topk/attention-prefill": TopK((4096, 16_384), 2048, ordered=False),
    "topk/router": TopK((16_384, 256), 8),
    "topk/retrieval": TopK((4096, 100_000), 10, largest=False),
    "topk/point-knn": TopK((32_768, 2048), 20),
    "topk/autoencoder": TopK((4096, 32_768), 64, bf16, ordered=False),
    "topk/columns": TopK((65_536, 1024), 10, dim=0),
    **{
        f"topk/fill-{fill}": TopK((64, 2_000_000), 100, fill=fill)
        for fill in ("normal", "ascending", "constant", "narrow", "masked")
    },
    **{f"median/headline-{d}": Select("median", (d, d)) for d in (100, 1000, 5000, 10_000)},
    "median/rows": Select("median", (8192, 8192), 1),
    "median/few-long-rows": Select("median", (16, 4_000_000), 1),
    "median/filter-window": Select("median", (4_000_000, 9), 1),
    "median/image-stack": Select("median", (31, 2048, 2048), 0),
    "median/cupy-stack": CupyStack((20, 2048, 2048)),
    "median/features": Select("median", (1_000_000, 64), 0),
    "median/bf16": Select("median", (10_000, 10_000), dtype=bf16),
    "median/nan-rows": Select("nanmedian", (4096, 4096), 1, fill="gaps"),
    "median/kthvalue": Select("kthvalue", (50_000_000,), 0, 45_000_000),
    "median/quantiles": Select("quantile", (16_000_000,), None, (0.01, 0.5, 0.99)),
    "median/row-quantile": Select("quantile", (64, 196_608), 1, (0.995,)),
    **{
        f"median/fill-{fill}": Select("median", (25_000_000,), fill=fill)
        for fill in ("ascending", "constant", "relu", "narrow")
    },
    "segment/topk-tiny": Segments((1_000_000,), 20, 0.8, k=3),
    "segment/topk-groups": Segments((32_768,), 2000, 0.7, k=5),
    "segment/topk-skewed": Segments((20_000,), 100, 2.6, k=100),
    "segment/median-neighbours": Segments((170_000, 64), 6, 1.2),
    "segment/median-groups": Segments((32_768,), 2000, 0.7),
    "segment/median-skewed": Segments((20_000,), 100, 2.6),
    **_both_halves("headline-100k", 100_000, 256),
    **_both_halves("headline-120k", 120_000, 256),
    **_both_halves("headline-140k", 140_000, 256),
    **_both_halves("headline-160k", 160_000, 256),
    **_both_halves("points-32", 1_000_000, 32, dtype=f16),
    **_both_halves("points-96", 2_000_000, 96),
    **_both_halves("graph-300", 30_000, 300),
    **_both_halves("tabular", 4096, 1024),
    **_both_halves("nhwc-56", 128, 256, 56, 56, dtype=f16, layout="channels-last"),
    **_both_halves("nhwc-14", 256, 1024, 14, 14, dtype=bf16, layout="channels-last"),
    **_both_halves("nchw-56", 64, 256, 56, 56),
    **_both_halves("nchw-7", 256, 2048, 7, 7, dtype=f16),
    **_both_halves("volume", 2, 32, 128, 128, 128),
    **_both_halves("fused-relu", 215_857, 64, activation="relu"),
    **_both_halves(
        "fused-add-relu",
        128,
        512,
        28,
        28,
        dtype=bf16,
        layout="channels-last",
        activation="relu",
        residual=True,
    ),
    **_both_halves("fused-silu", 128, 144, 56, 56, dtype=bf16, layout="channels-last", activation="silu"),
    **_both_halves(
        "fused-hardswish", 128, 672, 14, 14, dtype=f16, layout="channels-last", activation="hardswish"
    ),
    **_both_halves("fused-leaky", 16, 128, 104, 104, activation="leaky_relu"),
    "bn/headline-140k/eval": BatchNorm((140_000, 256), "eval"),
    "bn/nchw-56/eval": BatchNorm((64, 256, 56, 56), "eval"),
    # Inputs so small that the host's work for each call decides, timed on the wall clock.
    "call/topk": TopK((8, 1000), 5),
    "call/median": Select("median", (100, 100)),
    "call/bn-forward": BatchNorm((256, 64), "forward"),
    "call/bn-backward": BatchNorm((256, 64), "backward"),
}

# Also timed beside another stream: one or two of each strategy whose blocks work together, and two others.
BESIDE_A_STREAM = (
    "bn/headline-140k/forward",
    "bn/headline-140k/backward",
    "bn/nhwc-14/backward",
    "bn/tabular/backward",
    "bn/nchw-7/backward",
    "bn/volume/backward",
    "bn/fused-add-relu/backward",
    "median/headline-1000",
    "median/headline-5000",
    "median/headline-10000",
    "median/features",
    "median/quantiles",
    "topk/gradient-1pct",
    "topk/attention-single",
    "topk/sampling-64",
    "topk/one-long-row",
)
