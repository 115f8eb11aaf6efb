//! Copying between a strided view and dense memory. Items are counted in the view's row-major order.

use crate::problem::{Dim, Dims};
use std::array::from_fn;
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
    let (first, len) = (dense.as_mut_ptr(), dense.len());
    for Patch { offset, strides, place, shape } in patches(dims, start, len) {
        // SAFETY: the patch's items are among those that the caller vouches for, and have room in `dense`.
        unsafe { copy((base.offset(offset), strides), (first.add(place), [shape[1] as isize, 1]), shape) };
    }
}

/// Writes `dense` to the items from `start`.
///
/// # Safety
/// Those items of the view at `base` are writable.
pub unsafe fn scatter<T: Copy>(base: *mut T, dims: &Dims, start: usize, dense: &[T]) {
    for Patch { offset, strides, place, shape } in patches(dims, start, dense.len()) {
        // SAFETY: the patch's items are among those that the caller vouches for, and are in `dense`.
        unsafe {
            copy((dense.as_ptr().add(place), [shape[1] as isize, 1]), (base.offset(offset), strides), shape)
        };
    }
}

/// Part of one run, or some whole runs that are evenly spaced, as the rows of a matrix.
struct Patch {
    offset: isize,
    strides: [isize; 2],
    /// Among the items that are copied.
    place: usize,
    shape: [usize; 2],
}

#[inline]
fn patches(dims: &Dims, start: usize, len: usize) -> impl Iterator<Item = Patch> {
    let (columns, mut done) = (dims.innermost(), 0);
    let rows = if let [.., rows, _] = dims[..] { rows } else { Dim { extent: 1, stride: 0 } };
    let (height, width) = (rows.extent as usize, columns.extent as usize);
    std::iter::from_fn(move || {
        let (place, item, left) = (done, start + done, len - done);
        if left == 0 {
            return None;
        }
        let (row, column) = if item < width { (0, item) } else { (item / width, item % width) };
        let shape = if column > 0 || left <= width {
            [1, left.min(width - column)]
        } else {
            [(left / width).min(height - row % height), width]
        };
        done += shape[0] * shape[1];
        let strides = [rows.stride as isize, columns.stride as isize];
        Some(Patch { offset: dims.offset(item as u64) as isize, strides, place, shape })
    })
}

/// The side of the squares in which a matrix is transposed, and the items in which short rows are copied.
const SIDE: usize = 4;
/// From this many items, a row is worth a call to `memcpy`.
const LONG_ROW: usize = 32;

/// Copies a matrix. Each side is its first item, and the strides of its rows and its columns.
///
/// # Safety
/// The items of `from` are readable, those of `to` are writable, and the two do not overlap.
#[inline]
pub unsafe fn copy<T: Copy>(from: (*const T, [isize; 2]), to: (*mut T, [isize; 2]), shape: [usize; 2]) {
    let ((from, mut reads), (to, mut writes), [mut rows, mut columns]) = (from, to, shape);
    let is_large = rows >= SIDE && columns >= SIDE;
    let is_dense = reads[1] == 1 && writes[1] == 1 && columns >= SIDE;
    // Squares are written along their rows. Without them, the longer loop goes inside.
    if !is_dense && (if is_large { writes[0] == 1 } else { rows > columns }) {
        reads.reverse();
        writes.reverse();
        (rows, columns) = (columns, rows);
    }
    let source = |row: usize, column: usize| {
        from.wrapping_offset(row as isize * reads[0] + column as isize * reads[1])
    };
    let target = |row: usize, column: usize| {
        to.wrapping_offset(row as isize * writes[0] + column as isize * writes[1])
    };
    // The last piece ends with the line, and so may repeat some of the one before.
    let pieces = |len: usize| (0..len.div_ceil(SIDE)).map(move |i| (i * SIDE).min(len - SIDE));
    // SAFETY: items of the matrix. Those that are taken together have a stride of 1.
    unsafe {
        if is_dense && columns >= LONG_ROW {
            (0..rows).for_each(|row| source(row, 0).copy_to_nonoverlapping(target(row, 0), columns));
        } else if is_dense {
            for column in pieces(columns) {
                (0..rows)
                    .for_each(|row| *target(row, column).cast::<[T; SIDE]>() = *source(row, column).cast());
            }
        } else if is_large && reads[0] == 1 && writes[1] == 1 {
            for row in pieces(rows) {
                for column in pieces(columns) {
                    let square = transposed::<T>(from_fn(|i| *source(row, column + i).cast()));
                    (0..SIDE).for_each(|i| *target(row + i, column).cast() = square[i]);
                }
            }
        } else if reads[1] == 0 && writes[1] == 1 {
            (0..rows).for_each(|row| {
                std::slice::from_raw_parts_mut(target(row, 0), columns).fill(*source(row, 0))
            });
        } else {
            for row in 0..rows {
                (0..columns).for_each(|column| *target(row, column) = *source(row, column));
            }
        }
    }
}

#[inline(always)]
fn transposed<T: Copy>(square: [[T; SIDE]; SIDE]) -> [[T; SIDE]; SIDE] {
    from_fn(|i| from_fn(|j| square[j][i]))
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
