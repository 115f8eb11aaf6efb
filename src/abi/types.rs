//! Constants that every operation shares.

use crate::error::{Error, Result};
use crate::problem::DType;

/// A `cudaStream_t` or `CUstream`. Null is the legacy default stream.
pub type ferrostat_stream = *mut cudarc::driver::sys::CUstream_st;

/// Where every pointer of a call lives, and so where it runs: one of FERROSTAT_MEMORY_*.
pub type ferrostat_memory = i32;
pub const FERROSTAT_MEMORY_HOST: ferrostat_memory = 1;
/// Memory of the stream's GPU, or managed or pinned memory. Another GPU's is refused, even with peer access.
pub const FERROSTAT_MEMORY_CUDA: ferrostat_memory = 2;

/// An element type: one of FERROSTAT_F16 to FERROSTAT_U64.
pub type ferrostat_dtype = i32;
pub const FERROSTAT_F16: ferrostat_dtype = 1;
pub const FERROSTAT_BF16: ferrostat_dtype = 2;
pub const FERROSTAT_F32: ferrostat_dtype = 3;
pub const FERROSTAT_F64: ferrostat_dtype = 4;
pub const FERROSTAT_I8: ferrostat_dtype = 5;
pub const FERROSTAT_I16: ferrostat_dtype = 6;
pub const FERROSTAT_I32: ferrostat_dtype = 7;
pub const FERROSTAT_I64: ferrostat_dtype = 8;
pub const FERROSTAT_U8: ferrostat_dtype = 9;
pub const FERROSTAT_U16: ferrostat_dtype = 10;
pub const FERROSTAT_U32: ferrostat_dtype = 11;
pub const FERROSTAT_U64: ferrostat_dtype = 12;

/// Flag for any operation: use plain launches that are the same on every GPU, with no clusters
/// and at most 48 KB of shared memory. FERROSTAT_PORTABLE=1 in the environment sets it for every call.
pub const FERROSTAT_PORTABLE: u32 = 0x1;
/// Flag for top-k, median and k-th value: indices are int32_t, not int64_t.
pub const FERROSTAT_INDICES_I32: u32 = 0x2;
/// Flag for median and quantile: NaNs take no part, and a row of only NaNs gives NaN. Without it, one NaN
/// makes the result NaN. A rank filter takes it too.
pub const FERROSTAT_SKIP_NAN: u32 = 0x4;
/// Flag for quantile and FERROSTAT_MEDIAN_MEAN: the values are float64, not rounded to the input's type.
pub const FERROSTAT_VALUES_F64: u32 = 0x8;

/// Refuses a code that is none of the constants. A later release may add any positive one.
pub(super) fn unknown(name: &str, code: i32, known: &str) -> Error {
    match code {
        1.. => error!(Unsupported, "{name} is {code}; use {known}, or upgrade ferrostat"),
        _ => error!(Invalid, "{name} is {code}; use {known}"),
    }
}

pub(super) fn dtype(name: &str, code: ferrostat_dtype) -> Result<DType> {
    Ok(match code {
        FERROSTAT_F16 => DType::F16,
        FERROSTAT_BF16 => DType::BF16,
        FERROSTAT_F32 => DType::F32,
        FERROSTAT_F64 => DType::F64,
        FERROSTAT_I8 => DType::I8,
        FERROSTAT_I16 => DType::I16,
        FERROSTAT_I32 => DType::I32,
        FERROSTAT_I64 => DType::I64,
        FERROSTAT_U8 => DType::U8,
        FERROSTAT_U16 => DType::U16,
        FERROSTAT_U32 => DType::U32,
        FERROSTAT_U64 => DType::U64,
        _ => return Err(unknown(name, code, "one of FERROSTAT_F16 to FERROSTAT_U64")),
    })
}

/// Whether `code` names CUDA memory.
pub(super) fn is_cuda(name: &str, code: ferrostat_memory) -> Result<bool> {
    match code {
        FERROSTAT_MEMORY_HOST => Ok(false),
        FERROSTAT_MEMORY_CUDA => Ok(true),
        _ => Err(unknown(name, code, "FERROSTAT_MEMORY_HOST or FERROSTAT_MEMORY_CUDA")),
    }
}

/// The type of the indices into rows of `n`.
pub(super) fn index_dtype(flags: u32, n: u64) -> Result<DType> {
    if flags & FERROSTAT_INDICES_I32 == 0 {
        return Ok(DType::I64);
    }
    require!(n <= 1 << 31, "rows of {n} values need 64-bit indices; clear FERROSTAT_INDICES_I32");
    Ok(DType::I32)
}
