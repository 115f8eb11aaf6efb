//! The medians of 3 x 3 and 5 x 5, whose networks are compiled, and so run in registers.

use super::tile::{Tile, Tiling, load, values_of};
use crate::cpu::number;
use crate::cpu::select::key::{Key, Order, Vector};
use crate::cpu::strided::prefetch;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

// `HEIGHT`, and `median_3` and `median_5`, which make so many outputs, one below the other.
include!(concat!(env!("OUT_DIR"), "/squares.rs"));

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
}

/// # Safety
/// This serves the tiling, whose lines are whole vectors. `keys` are the tile's box, its outputs are this thread's to
/// write, and `K` is as wide as they are.
pub unsafe fn run<K: Key>(level: Level, order: Order<K>, tile: &Tile, keys: &[K], next: &Tile) {
    // Staging alone would wait for memory, so the next tile is fetched meanwhile.
    let next = number::at::<K>(tile.tiling.filter.input, next.first_input());
    let down = tile.tiling.line_axes;
    tile.each_line([HEIGHT, 1, 1], |place, index, at| {
        let rows = (tile.outputs[down] - at[down]).min(HEIGHT);
        let (corner, first) = (keys[place..].as_ptr(), number::at(tile.tiling.filter.output, index));
        let ahead = next.wrapping_offset(at[down] as isize * tile.tiling.axes[down].stride as isize);
        // SAFETY: passed on from the caller.
        dispatch!(level, simd => unsafe { run_line(simd, order, tile, (corner, first, ahead), rows) });
    });
}

/// # Safety
/// As for [`run`], where a group of lines starts at `corner` and `first`, and `rows` of them exist.
#[inline(always)]
unsafe fn run_line<K: Key, S: Simd>(
    simd: S,
    order: Order<K>,
    tile: &Tile,
    (corner, first, ahead): (*const K, *mut K, *const K),
    rows: usize,
) {
    let (tiling, lanes) = (tile.tiling, Vector::<K, S>::LEN);
    let pitches = [0, 1].map(|i| tiling.pitches[tiling.filtered[i]] as usize);
    let (length, stride) = (tile.line_length(), tiling.filter.axes[1].output_stride as usize);
    let input_stride = tiling.filter.axes[1].stride as isize;
    // A macro, since a closure would lose the level's target features.
    macro_rules! along_the_line {
        ($median:ident) => {
            for x in (0..length.div_ceil(lanes)).map(|i| i * lanes) {
                for row in 0..HEIGHT as isize {
                    prefetch(ahead.wrapping_offset(row * input_stride + x as isize));
                }
                // SAFETY: passed on from the caller. Only outputs that exist are written.
                unsafe {
                    let medians = $median(simd, corner.add(x), pitches);
                    if rows == HEIGHT && x + lanes <= length {
                        for (row, median) in medians.into_iter().enumerate() {
                            values_of(simd, order, median).store_slice(std::slice::from_raw_parts_mut(
                                first.add(row * stride + x),
                                lanes,
                            ));
                        }
                    } else {
                        for (row, median) in medians.into_iter().enumerate().take(rows) {
                            let values = values_of(simd, order, median);
                            first
                                .add(row * stride + x)
                                .copy_from_nonoverlapping(values.as_slice().as_ptr(), lanes.min(length - x));
                        }
                    }
                }
            }
        };
    }
    if tiling.filter.count == 9 { along_the_line!(median_3) } else { along_the_line!(median_5) }
}
