//! Questions about the library itself.

use super::call::answer;
use super::status::{ferrostat_status, guard};
use super::types::ferrostat_stream;
use crate::cuda;
use std::ffi::c_char;

pub const FERROSTAT_VERSION_MAJOR: i32 = 0;
pub const FERROSTAT_VERSION_MINOR: i32 = 1;
pub const FERROSTAT_VERSION_PATCH: i32 = 0;
/// The header's version, as major * 1000000 + minor * 1000 + patch.
pub const FERROSTAT_VERSION: i32 =
    FERROSTAT_VERSION_MAJOR * 1000000 + FERROSTAT_VERSION_MINOR * 1000 + FERROSTAT_VERSION_PATCH;

/// The loaded library's FERROSTAT_VERSION.
#[unsafe(no_mangle)]
pub extern "C" fn ferrostat_version() -> i32 {
    FERROSTAT_VERSION
}

/// The GPU code in this build, such as "sm_90 compute_75", or "" for none. The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn ferrostat_cuda_targets() -> *const c_char {
    cuda::TARGETS.as_ptr()
}

/// Loads every kernel into the stream's context, so that no later call pays for loading. For a default
/// stream that is the current context, and there must be one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_preload(stream: ferrostat_stream) -> ferrostat_status {
    // SAFETY: the caller vouches for the stream.
    guard(|| unsafe { cuda::preload(stream) })
}

/// A workspace size that is enough for any call with inputs and outputs no larger than these:
/// input_bytes / 8 + 2 * output_bytes + 4 MiB. Count the input's elements, not the memory that they span, and
/// a call's offsets with them.
/// Count optional outputs too: values and indices, or batchnorm's 16 saved bytes for each mean.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_workspace_bound(
    input_bytes: usize,
    output_bytes: usize,
    bytes: *mut usize,
) -> ferrostat_status {
    guard(|| {
        let bound =
            output_bytes.checked_mul(2).and_then(|twice| twice.checked_add(input_bytes / 8 + (4 << 20)));
        let bound =
            bound.ok_or_else(|| error!(Invalid, "output_bytes is {output_bytes}, past any memory"))?;
        // SAFETY: the caller vouches for the pointer.
        unsafe { answer("bytes", bytes, bound) }
    })
}
