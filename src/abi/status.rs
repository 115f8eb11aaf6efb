//! Statuses, the error text, and the barrier that keeps panics on this side.

use crate::error::{Error, Kind, Result};
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};

/// FERROSTAT_OK, or one of FERROSTAT_ERROR_*. Later releases may add errors.
pub type ferrostat_status = i32;

pub const FERROSTAT_OK: ferrostat_status = 0;
/// The call is wrong. Nothing was written.
pub const FERROSTAT_ERROR_INVALID_ARGUMENT: ferrostat_status = 1;
/// The call makes sense, but is past a limit or needs a newer library. Nothing was written.
pub const FERROSTAT_ERROR_UNSUPPORTED: ferrostat_status = 2;
/// The workspace is smaller than the operation's workspace function says. Nothing was written.
pub const FERROSTAT_ERROR_WORKSPACE_TOO_SMALL: ferrostat_status = 3;
/// There is no usable CUDA driver or GPU.
pub const FERROSTAT_ERROR_NO_DRIVER: ferrostat_status = 4;
/// This build has no kernel for this GPU.
pub const FERROSTAT_ERROR_NO_KERNEL: ferrostat_status = 5;
/// The CUDA driver reported an error, perhaps from earlier work in the context.
pub const FERROSTAT_ERROR_CUDA: ferrostat_status = 6;
/// A call on host memory could not allocate its scratch.
pub const FERROSTAT_ERROR_OUT_OF_MEMORY: ferrostat_status = 7;
/// A bug in ferrostat.
pub const FERROSTAT_ERROR_INTERNAL: ferrostat_status = 8;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why this thread's latest failed call failed, or "". The text lasts until its next failed call.
#[unsafe(no_mangle)]
pub extern "C" fn ferrostat_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an entry point.
pub(super) fn guard(body: impl FnOnce() -> Result<()>) -> ferrostat_status {
    // The hook belongs to this library's own copy of std, so the caller's Rust code is not affected.
    #[cfg(not(test))]
    {
        static SILENCE: std::sync::Once = std::sync::Once::new();
        SILENCE.call_once(|| panic::set_hook(Box::new(|_| {})));
    }
    let outcome = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(error!(Internal, "internal error, please report it: {text}"))
    });
    let Err(Error { kind, message }) = outcome else { return FERROSTAT_OK };
    // A thread that is being torn down has nowhere to keep the text, and gets the status alone.
    let _ = LAST_ERROR.try_with(|text| text.replace(CString::new(message).unwrap_or_default()));
    match kind {
        Kind::Invalid => FERROSTAT_ERROR_INVALID_ARGUMENT,
        Kind::Unsupported => FERROSTAT_ERROR_UNSUPPORTED,
        Kind::Workspace => FERROSTAT_ERROR_WORKSPACE_TOO_SMALL,
        Kind::NoDriver => FERROSTAT_ERROR_NO_DRIVER,
        Kind::NoKernel => FERROSTAT_ERROR_NO_KERNEL,
        Kind::Cuda => FERROSTAT_ERROR_CUDA,
        Kind::OutOfMemory => FERROSTAT_ERROR_OUT_OF_MEMORY,
        Kind::Internal => FERROSTAT_ERROR_INTERNAL,
    }
}
