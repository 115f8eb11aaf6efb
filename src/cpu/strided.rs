//! Copying between a strided view and dense memory. Items are counted in the view's row-major order.

use crate::problem::Dims;
use std::ops::Range;

/// Cuts `len` items from `start` into runs along the innermost dimension. Gives each one's offset in the view,
/// and its place among the `len`.
#[inline]
pub fn runs(dims: &Dims, start: usize, len: usize) -> impl Iterator<Item = (isize, Range<usize>)> {
    let extent = dims.innermost().extent as usize;
    let (mut done, mut room) = (0, extent - if start < extent { start } else { start % extent });
    std::iter::from_fn(move || {
        let run = done..len.min(done + room);
        (done, room) = (run.end, extent);
        (!run.is_empty()).then(|| (dims.offset((start + run.start) as u64) as isize, run))
    })
}

/// The offset of item `start`, if it and the `len - 1` after it are neighbours in memory.
#[inline]
pub fn dense_offset(dims: &Dims, start: usize, len: usize) -> Option<isize> {
    if dims.is_contiguous() {
        return Some(start as isize);
    }
    let (offset, run) = runs(dims, start, len).next()?;
    (dims.innermost().stride == 1 && run.len() == len).then_some(offset)
}

/// Fills `dense` with the items from `start`.
///
/// # Safety
/// Those items of the view at `base` are readable.
pub unsafe fn gather<T: Copy>(base: *const T, dims: &Dims, start: usize, dense: &mut [T]) {
    let stride = dims.innermost().stride as isize;
    for (offset, run) in runs(dims, start, dense.len()) {
        let run = &mut dense[run];
        // SAFETY: the run's items are among those that the caller vouches for.
        unsafe {
            let first = base.offset(offset);
            match stride {
                0 => run.fill(*first),
                1 => first.copy_to_nonoverlapping(run.as_mut_ptr(), run.len()),
                _ => (0..).zip(run).for_each(|(i, item)| *item = *first.offset(i * stride)),
            }
        }
    }
}

/// Writes `dense` to the items from `start`.
///
/// # Safety
/// Those items of the view at `base` are writable.
pub unsafe fn scatter<T: Copy>(base: *mut T, dims: &Dims, start: usize, dense: &[T]) {
    let stride = dims.innermost().stride as isize;
    for (offset, run) in runs(dims, start, dense.len()) {
        let run = &dense[run];
        // SAFETY: the run's items are among those that the caller vouches for.
        unsafe {
            let first = base.offset(offset);
            match stride {
                1 => first.copy_from_nonoverlapping(run.as_ptr(), run.len()),
                _ => (0..).zip(run).for_each(|(i, item)| *first.offset(i * stride) = *item),
            }
        }
    }
}

pub const CACHE_LINE: usize = 64;
/// How many bytes ahead a stream prefetches: memory's latency at one core's rate. Hardware stops at each page.
pub const AHEAD: usize = 2048;

/// [`prefetch`] for `len` items.
#[inline(always)]
pub fn prefetch_all<T>(first: *const T, len: usize) {
    (0..(len * size_of::<T>()).div_ceil(CACHE_LINE))
        .for_each(|line| prefetch(first.wrapping_byte_add(line * CACHE_LINE)));
}

/// Hints that the cache line at any address will be read soon.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
