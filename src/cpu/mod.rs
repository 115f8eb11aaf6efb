//! The operations on host memory.

use crate::error::Result;
use crate::problem::Problem;

/// Runs a problem that is not empty on at most `threads` threads, or on every core for 0.
///
/// # Safety
/// The problem's addresses are host buffers of the sizes that it describes.
pub unsafe fn run(_problem: &Problem, _threads: usize) -> Result<()> {
    Err(error!(Unsupported, "this build has no CPU back end"))
}
