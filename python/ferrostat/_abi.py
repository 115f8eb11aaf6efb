"""ferrostat.h in ctypes: the same names, without the prefix."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

from ferrostat import library_path

PORTABLE = 1
INDICES_I32 = 2
SKIP_NAN = 4
VALUES_F64 = 8
OFFSETS_I32 = 0x10
TOPK_SMALLEST = 0x100
TOPK_UNSORTED = 0x200
TOPK_BY_MAGNITUDE = 0x400
TOPK_LENGTHS_I32 = 0x800
MEDIAN_MEAN = 0x1000
QUANTILE_ELEMENTS = 0x2000
BATCHNORM_EVAL = 0x10000
BATCHNORM_RELU = 0x20000
BATCHNORM_CUMULATIVE = 0x40000
BATCHNORM_INSTANCE = 0x80000
ACTIVATION_RELU = 1
ACTIVATION_RELU6 = 2
ACTIVATION_LEAKY_RELU = 3
ACTIVATION_SILU = 4
ACTIVATION_HARDSWISH = 5
ACTIVATION_GELU = 6
OK = 0
ERROR_INVALID_ARGUMENT = 1
ERROR_UNSUPPORTED = 2
ERROR_WORKSPACE_TOO_SMALL = 3
ERROR_NO_DRIVER = 4
ERROR_NO_KERNEL = 5
ERROR_CUDA = 6
ERROR_OUT_OF_MEMORY = 7
ERROR_INTERNAL = 8
MEMORY_HOST = 1
MEMORY_CUDA = 2
F16 = 1
BF16 = 2
F32 = 3
F64 = 4
I8 = 5
I16 = 6
I32 = 7
I64 = 8
U8 = 9
U16 = 10
U32 = 11
U64 = 12
INTERPOLATION_LINEAR = 0
INTERPOLATION_LOWER = 1
INTERPOLATION_HIGHER = 2
INTERPOLATION_NEAREST = 3
INTERPOLATION_MIDPOINT = 4
INTERPOLATION_INVERTED_CDF = 5
INTERPOLATION_AVERAGED_INVERTED_CDF = 6
INTERPOLATION_CLOSEST_OBSERVATION = 7
INTERPOLATION_INTERPOLATED_INVERTED_CDF = 8
INTERPOLATION_HAZEN = 9
INTERPOLATION_WEIBULL = 10
INTERPOLATION_MEDIAN_UNBIASED = 11
INTERPOLATION_NORMAL_UNBIASED = 12
BORDER_REFLECT = 0
BORDER_CONSTANT = 1
BORDER_NEAREST = 2
BORDER_MIRROR = 3
BORDER_WRAP = 4
OPERATION_TOPK = 1
OPERATION_MEDIAN = 2
OPERATION_KTHVALUE = 3
OPERATION_QUANTILE = 4
OPERATION_BATCHNORM_FORWARD = 5
OPERATION_BATCHNORM_BACKWARD = 6
OPERATION_BATCHNORM_STATISTICS = 7
OPERATION_BATCHNORM_MERGE = 8
OPERATION_BATCHNORM_APPLY = 9
OPERATION_BATCHNORM_BACKWARD_REDUCE = 10
OPERATION_BATCHNORM_BACKWARD_APPLY = 11
OPERATION_RANK_FILTER = 12
OPERATION_MOVING_MEDIAN = 13
OPERATION_SEGMENT_TOPK = 14
OPERATION_SEGMENT_MEDIAN = 15
OPERATION_SEGMENT_QUANTILE = 16

# Every descriptor starts with these.
_COMMON_FIELDS = (
    ("struct_size", c_uint32),
    ("flags", c_uint32),
    ("memory", c_int32),
    ("dtype", c_int32),
    ("threads", c_int32),
    ("ndim", c_int32),
    ("shape", POINTER(c_int64)),
    ("strides", POINTER(c_int64)),
)


class TopkDesc(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        ("k", c_int64),
        ("axis", c_int32),
        ("reserved", c_int32),
        ("lengths", c_void_p),
    )


class MedianDesc(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        ("axes", c_uint64),
    )


class KthvalueDesc(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        ("axes", c_uint64),
        ("k", c_int64),
    )


class QuantileDesc(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        ("axes", c_uint64),
        ("q_count", c_int32),
        ("q_dtype", c_int32),
        ("q_memory", c_int32),
        ("interpolation", c_int32),
        ("neighbours", c_void_p),
        ("weights", c_void_p),
        ("input_weights", c_void_p),
        ("input_weight_strides", POINTER(c_int64)),
        ("input_weight_dtype", c_int32),
        ("reserved", c_int32),
    )


class BatchnormDesc(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        ("axis", c_int32),
        ("max_sms", c_int32),
        ("parameter_dtype", c_int32),
        ("running_dtype", c_int32),
        ("eps", c_double),
        ("momentum", c_double),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("running_mean", c_void_p),
        ("running_var", c_void_p),
        ("batches_tracked", c_void_p),
        ("output_strides", POINTER(c_int64)),
        ("residual", c_void_p),
        ("residual_strides", POINTER(c_int64)),
        ("mask", c_void_p),
        ("mask_strides", POINTER(c_int64)),
        ("relu_bits", c_void_p),
        ("grad_output_strides", POINTER(c_int64)),
        ("grad_input_strides", POINTER(c_int64)),
        ("grad_residual", c_void_p),
        ("grad_residual_strides", POINTER(c_int64)),
        ("ranks", c_int64),
        ("activation", c_int32),
        ("saved_dtype", c_int32),
        ("negative_slope", c_double),
        ("saved_mean", c_void_p),
        ("saved_inverse_deviation", c_void_p),
    )


class RankFilterDesc(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        ("sizes", POINTER(c_int64)),
        ("rank", c_int64),
        ("origins", POINTER(c_int64)),
        ("borders", POINTER(c_int32)),
        ("footprint", c_char_p),
        ("fill", c_char_p),
    )


class MovingMedianDesc(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        ("window", c_int64),
        ("min_count", c_int64),
        ("axis", c_int32),
        ("reserved", c_int32),
    )


class SegmentTopkDesc(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        ("segments", c_int64),
        ("k", c_int64),
    )


class SegmentMedianDesc(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        ("segments", c_int64),
        ("fill", c_char_p),
    )


class SegmentQuantileDesc(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        ("segments", c_int64),
        ("fill", c_char_p),
        ("q_count", c_int32),
        ("q_dtype", c_int32),
        ("q_memory", c_int32),
        ("interpolation", c_int32),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("shared_bytes", c_uint32),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("module", c_char_p),
        ("kernel", c_char_p),
        ("parameters", c_void_p),
        ("parameter_bytes", c_size_t),
    )


LaunchVisitor = ctypes.CFUNCTYPE(None, POINTER(Launch), c_void_p)

# Each operation's descriptor, and how many pointers come between it and the workspace.
_OPERATIONS: dict[str, tuple[type[ctypes.Structure], int]] = {
    "topk": (TopkDesc, 3),
    "median": (MedianDesc, 3),
    "kthvalue": (KthvalueDesc, 3),
    "quantile": (QuantileDesc, 3),
    "batchnorm_forward": (BatchnormDesc, 3),
    "batchnorm_backward": (BatchnormDesc, 6),
    "batchnorm_statistics": (BatchnormDesc, 2),
    "batchnorm_merge": (BatchnormDesc, 2),
    "batchnorm_apply": (BatchnormDesc, 3),
    "batchnorm_backward_reduce": (BatchnormDesc, 6),
    "batchnorm_backward_apply": (BatchnormDesc, 5),
    "rank_filter": (RankFilterDesc, 3),
    "moving_median": (MovingMedianDesc, 2),
    "segment_topk": (SegmentTopkDesc, 4),
    "segment_median": (SegmentMedianDesc, 4),
    "segment_quantile": (SegmentQuantileDesc, 5),
}


def workspace_query(operation: str) -> str:
    """The name of the function that sizes an operation's workspace. Batchnorm's stages share one."""
    return "batchnorm_workspace" if operation.startswith("batchnorm") else f"{operation}_workspace"


def _load() -> ctypes.CDLL:
    loaded = ctypes.CDLL(library_path())
    for name, (desc, pointers) in _OPERATIONS.items():
        loaded_function = getattr(loaded, f"ferrostat_{name}")
        loaded_function.argtypes = (POINTER(desc), *[c_void_p] * pointers, c_void_p, c_size_t, c_void_p)
        query = getattr(loaded, f"ferrostat_{workspace_query(name)}")
        query.argtypes = (POINTER(desc), POINTER(c_size_t))
    loaded.ferrostat_batchnorm_relu_bits_size.argtypes = (POINTER(BatchnormDesc), POINTER(c_size_t))
    loaded.ferrostat_workspace_bound.argtypes = (c_size_t, c_size_t, POINTER(c_size_t))
    loaded.ferrostat_preload.argtypes = (c_void_p,)
    loaded.ferrostat_describe.argtypes = (
        c_int32,
        c_void_p,
        POINTER(c_void_p),
        c_size_t,
        c_void_p,
        c_size_t,
        LaunchVisitor,
        c_void_p,
    )
    loaded.ferrostat_last_error.restype = c_char_p
    loaded.ferrostat_cuda_targets.restype = c_char_p
    return loaded


library = _load()


def last_error() -> str:
    text: bytes = library.ferrostat_last_error()
    return text.decode()
