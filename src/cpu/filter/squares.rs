//! The medians of 3 x 3 and 5 x 5, whose networks are compiled, and so run in registers.

use super::tile::{Tile, Tiling, load, values_of, vector_starts};
use crate::cpu::select::key::{Key, Order, Vector};
use crate::cpu::strided::{CACHE_LINE, prefetch};
use crate::cpu::{number, scratch};
use crate::error::Result;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

// `HEIGHT`, and `median_3!` and `median_5!`, which make so many outputs, one below the other. They take a macro that gives
// the keys at x and y.
include!(concat!(env!("OUT_DIR"), "/squares.rs"));

/// The bytes from one line of keys to the next. As a constant, it leaves the addresses of a window in a few registers.
const PITCH: usize = 41 * CACHE_LINE;

/// Whether the first of a filter's axes runs along the lines, and a compiled network serves it.
pub fn serves(tiling: &Tiling) -> bool {
    let filter = tiling.filter;
    let sizes: Vec<_> = filter.axes.iter().map(|axis| axis.reach.size).collect();
    let is_median = filter.footprint.is_none() && filter.rank == filter.count / 2;
    let is_along = tiling.filtered[0] + 1 == tiling.line_axes && tiling.axes[0].output_stride == 1;
    is_median
        && is_along
        && matches!(sizes[..], [3, 3] | [5, 5])
        && tiling.outputs[tiling.line_axes].is_multiple_of(HEIGHT)
        && tiling.line_values() * filter.dtype.size() as usize <= PITCH
}

/// # Safety
/// This serves the tiling, whose lines are whole vectors. The input is readable, the tile's outputs are this thread's to
/// write, and `K` is as wide as they are.
pub unsafe fn run<K: Key>(
    level: Level,
    order: Order<K>,
    tile: &Tile,
    buffer: &mut Vec<K>,
    next: &Tile,
) -> Result<()> {
    let (tiling, pitch, unit) = (tile.tiling, PITCH / size_of::<K>(), CACHE_LINE / size_of::<K>());
    let values = tiling.values() / tiling.line_values() * pitch;
    let buffer = scratch::take(buffer, values + (1 + HEIGHT) * unit + pitch)?;
    // The windows' centres start cache lines.
    let centre = tiling.filter.axes[0].reach.size as usize / 2 * tiling.pitches[tiling.filtered[0]] as usize;
    let start = buffer.as_ptr().wrapping_add(centre).align_offset(CACHE_LINE) % unit;
    let (keys, spare) = buffer[start..].split_at_mut(values);
    // SAFETY: passed on from the caller.
    unsafe {
        tile.stage(level, order, keys, pitch);
        dispatch!(level, simd => run_lines(simd, order, tile, keys, spare.as_mut_ptr(), next));
    }
    Ok(())
}

/// # Safety
/// As for [`run`]. `keys` are the tile's box, and `spare` has room for a line and [`HEIGHT`] cache lines.
#[inline(always)]
#[allow(clippy::erasing_op, clippy::identity_op)]
unsafe fn run_lines<K: Key, S: Simd>(
    simd: S,
    order: Order<K>,
    tile: &Tile,
    keys: &[K],
    spare: *mut K,
    next: &Tile,
) {
    let (filter, lanes, pitch) = (tile.tiling.filter, Vector::<K, S>::LEN, PITCH / size_of::<K>());
    let (length, height) = (tile.line_length(), tile.outputs[tile.tiling.line_axes]);
    let across = tile.tiling.pitches[tile.tiling.filtered[0]] as usize;
    let (stride, input_stride) = (filter.axes[1].output_stride as usize, filter.axes[1].stride as isize);
    let first = number::at::<K>(filter.output, tile.first_output());
    // Staging alone would wait for memory, so the next tile is fetched meanwhile.
    let next = number::at::<K>(filter.input, next.first_input());
    for y in (0..height).step_by(HEIGHT) {
        let corner = keys[y * pitch..].as_ptr();
        // What does not exist, or is less than a vector, goes to the spare room.
        let line = |row: usize| first.wrapping_add((y + row) * stride);
        let lines: [_; HEIGHT] = std::array::from_fn(|row| {
            if y + row < height && length >= lanes { line(row) } else { spare.wrapping_add(row * lanes) }
        });
        let ahead = next.wrapping_offset((y as isize + 1) * input_stride);
        // A macro, since a closure would lose the level's target features.
        macro_rules! along_the_line {
            ($median:ident) => {
                for x in vector_starts(length.max(lanes), lanes) {
                    // A cache line lasts for several vectors, so they share out the rows.
                    let rows = (HEIGHT * lanes * size_of::<K>() / CACHE_LINE).max(1);
                    for row in (0..rows).map(|i| (x / lanes * rows + i) % HEIGHT) {
                        prefetch(ahead.wrapping_offset(row as isize * input_stride + x as isize));
                    }
                    macro_rules! key_at {
                        ($x:literal, $y:literal) => {
                            load(simd, corner.add(x + $y * pitch + $x * across))
                        };
                    }
                    // SAFETY: passed on from the caller.
                    unsafe {
                        let medians = $median!(key_at);
                        for row in 0..HEIGHT {
                            values_of(simd, order, medians[row])
                                .store_slice(std::slice::from_raw_parts_mut(lines[row].add(x), lanes));
                        }
                    }
                }
            };
        }
        if filter.count == 9 {
            along_the_line!(median_3)
        } else {
            along_the_line!(median_5)
        }
        for row in (0..HEIGHT.min(height - y)).filter(|_| length < lanes) {
            // SAFETY: these outputs exist.
            unsafe { line(row).copy_from_nonoverlapping(lines[row], length) };
        }
    }
}
