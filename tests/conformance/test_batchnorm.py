"""Batchnorm's passes and stages over every class of shape, type, layout and option."""

import random

import pytest

from . import batchnorm, data, variety
from .batchnorm import BatchNorm

CLASSES = [
    (300, 64),  # Channels innermost: a round count, a small odd one, and a large odd one.
    (1001, 3),
    (70, 301),
    (5, 6, 16, 16),  # Planes: the same.
    (9, 10, 7, 7),
    (3, 30, 17, 19),
    (5003, 1),  # One channel.
]


def sizes():
    rng = random.Random(6)
    for channels in (1, 3, 50, 256, 300, 5000):
        for inner in (1, 3, 49, 3136, 20_011):
            most = 300_000 // (channels * inner)
            outers = {1 + (inner == 1), min(most, 7), min(most, 133), most} if most else {1}
            for outer in sorted(outers) if channels * inner < 1_000_000 else []:
                shape = (outer, channels, inner)
                yield variety.norm(rng, shape)
                if outer == max(outers):
                    yield BatchNorm(shape, dtype=rng.choice(list(data.FLOATS)))
    for shape, axis in [((6, 5, 4, 3, 7), 1), ((7, 33, 20), -1), ((12, 500), 0), ((2, 3) * 4, 3)]:
        for _ in range(4):
            yield variety.norm(rng, shape, axis)


@pytest.mark.parametrize("case", list(sizes()))
def test_sizes(backend, case):
    case.run(backend)


@pytest.mark.parametrize("case", [BatchNorm(shape) for shape in CLASSES])
class TestEachClass:
    @pytest.mark.parametrize("dtype", data.FLOATS)
    def test_type(self, backend, case, dtype):
        for distribution in batchnorm.DISTRIBUTIONS:
            case.but(dtype=dtype, data=distribution).run(backend)
        case.but(dtype=dtype, own_parameters=True).run(backend)
        case.but(dtype=dtype, relu=True, bits=True).run(backend)
        case.but(dtype=dtype, relu=True, bits=True, layout="padded").run(backend)
        case.but(dtype=dtype, own_running=True, training=False).run(backend)

    @pytest.mark.parametrize("layout", data.LAYOUTS[1:])
    def test_layout(self, backend, case, layout):
        case.but(layout=layout).run(backend)
        case.but(grad_layout=layout).run(backend)
        case.but(output_layout=layout, residual=layout, mask=layout, relu=True).run(backend)

    @pytest.mark.parametrize("dtype", ["f32", "bf16"])
    @pytest.mark.parametrize("mode", ["training", "eval", "stages"])
    def test_fusions(self, backend, case, mode, dtype):
        cuts = (0, case.shape[0] // 3) if mode == "stages" else None
        case = case.but(dtype=dtype, training=mode != "eval", cuts=cuts)
        for options in [
            {},
            {"relu": True},
            {"relu": True, "bits": True},
            {"residual": "dense"},
            {"relu": True, "residual": "dense"},
            {"mask": "dense"},
            {"relu": True, "residual": "dense", "mask": "dense"},
            {"in_place": "input"},
            {"in_place": "residual", "residual": "dense", "relu": True},
        ]:
            case.but(**options).run(backend)

    def test_optional_fields(self, backend, case):
        for options in [
            *({"parameters": names} for names in ("", "weight", "bias")),
            *({"gradients": name, "residual": "dense"} for name in ("input", "weight", "bias", "residual")),
            *({"momentum": momentum} for momentum in (None, 0.0, 1.0)),
            {"running": False, "counter": False},
            {"running": False},
            {"save": False},
            {"save": False, "training": False},
            {"eps": 0.0},
            {"eps": 0.0, "data": "constant"},
            {"eps": 2.0},
        ]:
            case.but(**options).run(backend)


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("channels", [384, 640, 1000, 1001])
def test_passes_that_slice_wide_rows_differently(backend, channels, dtype):
    case = BatchNorm((267, channels), dtype=dtype)
    for options in [{}, {"relu": True}, {"relu": True, "bits": True}, {"relu": True, "residual": "dense"}]:
        case.but(training=False, **options).run(backend)
        case.but(cuts=(100,), **options).run(backend)


@pytest.mark.parametrize("max_sms", [1, 2, 31, 100, 10_000])
@pytest.mark.parametrize("shape", [(20, 101, 256), (20, 2, 24, 784)], ids=str)
def test_max_sms(backend, shape, max_sms):
    BatchNorm(shape, 2, periodic=True, max_sms=max_sms).run(backend)


# From tensors that just fit on a large GPU's chip to ones that it must take in rounds.
@pytest.mark.parametrize(
    "case",
    [
        BatchNorm((200, 101, 256), 2, periodic=True),
        BatchNorm((331, 423, 256), 2, periodic=True, data="drift"),
        BatchNorm((301, 601, 300), 2, periodic=True, dtype="bf16", relu=True, residual="dense"),
        BatchNorm((43, 3, 64, 3136), 2, periodic=True, relu=True, bits=True),
        BatchNorm((61, 3, 2048, 49), 2, periodic=True, dtype="f16"),
        BatchNorm((101, 3001, 50), 2, periodic=True, mask="dense", in_place="input"),
        BatchNorm((23, 3, 200_003), 1, periodic=True),
    ],
)
def test_large(backend, case):
    case.run(backend)
