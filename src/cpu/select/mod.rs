//! Top-k and the median family, on integer keys of the element's width.

mod bracket;
mod kernels;
pub(super) mod key;
mod median;
mod neighbours;
mod quick;
mod results;
mod segments;
mod short;
mod source;
pub(super) mod target;
mod topk;
mod weighted;

use super::Cpu;
use crate::error::Result;
use crate::problem::{Segments, Select, TopK};

/// Calls the module's `run` with the key type of the problem's width.
macro_rules! by_width {
    ($module:ident, $cpu:expr, $problem:expr) => {
        by_width!($module, $cpu, $problem, $problem.rows)
    };
    ($module:ident, $cpu:expr, $problem:expr, $rows:expr) => {
        match $rows.dtype.size() {
            1 => $module::run::<i8>($cpu, $problem),
            2 => $module::run::<i16>($cpu, $problem),
            4 => $module::run::<i32>($cpu, $problem),
            _ => $module::run::<i64>($cpu, $problem),
        }
    };
}

/// # Safety
/// As for [`super::run`].
pub unsafe fn topk(cpu: Cpu, problem: &TopK) -> Result<()> {
    // SAFETY: passed on from the caller, with a key as wide as an element.
    unsafe { by_width!(topk, cpu, problem) }
}

/// # Safety
/// As for [`super::run`].
pub unsafe fn median(cpu: Cpu, problem: &Select) -> Result<()> {
    // SAFETY: passed on from the caller, with a key as wide as an element.
    unsafe { by_width!(median, cpu, problem) }
}

/// # Safety
/// As for [`super::run`].
pub unsafe fn segments(cpu: Cpu, problem: &Segments) -> Result<()> {
    // SAFETY: passed on from the caller, with a key as wide as an element.
    unsafe { by_width!(segments, cpu, problem, problem.rows()) }
}
