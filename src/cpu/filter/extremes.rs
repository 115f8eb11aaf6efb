//! The least or the greatest of a window. A box's can be taken along one axis after another, where each pass over a
//! tile doubles what every key covers. A footprint's elements are simply all compared, a vector of windows at a time.

use super::sliding;
use super::tile::{BLOCK, Tile, Tiling, even_share, load, vector_axis, write_values};
use crate::cpu::select::key::{Key, Order, Vector};
use crate::cpu::threads::pieces;
use crate::cpu::{Cpu, number};
use crate::problem::Filter;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

/// A tile's lines are at least this long, as far as the input and so many keys allow.
const LINE: usize = 256;
const KEYS: usize = 1 << 17;
/// Lines across the window's own must be this long to repay starting each.
const SHORTEST_LINE: usize = 16;
/// With more bytes in a footprint's values, sliding it is quicker.
const FOOTPRINT_BYTES: u64 = 4096;

/// If this serves the filter.
pub fn tiling(cpu: Cpu, filter: &Filter) -> Option<Tiling<'_>> {
    let is_extreme = filter.rank == 0 || filter.rank + 1 == filter.count;
    let is_affordable = filter.footprint.is_none() || filter.count * filter.dtype.size() <= FOOTPRINT_BYTES;
    if !is_extreme || !is_affordable || filter.min_count.is_some() {
        return None;
    }
    let narrow = sliding::tiling(cpu, filter);
    let line =
        |along: usize| narrow.outputs[along].max(LINE.min(KEYS * narrow.span(along) / narrow.values()));
    // Indices are quicker to look up along the window's own lines.
    let is_quicker = |&along: &usize| filter.indices == 0 && line(along) >= SHORTEST_LINE;
    let (along, mut outputs) =
        (Some(vector_axis(filter)).filter(is_quicker).unwrap_or(0), narrow.outputs.clone());
    outputs[along] = even_share(narrow.axes[along].extent, line(along), 1);
    Some(Tiling::new(filter, outputs, along))
}

/// Makes each of the first `count` keys the extreme of itself and the one `distance` after it.
#[inline(always)]
fn combine<K: Key, S: Simd>(simd: S, keys: &mut [K], count: usize, distance: usize, is_least: bool) {
    let (keys, lanes) = (&mut keys[..count + distance], Vector::<K, S>::LEN);
    for x in (0..count / lanes).map(|i| i * lanes) {
        // SAFETY: both vectors lie within the keys.
        let (a, b) =
            unsafe { (load(simd, keys.as_ptr().add(x)), load(simd, keys.as_ptr().add(x + distance))) };
        if is_least { a.min(b) } else { a.max(b) }.store_slice(&mut keys[x..x + lanes]);
    }
    for x in count / lanes * lanes..count {
        if (keys[x + distance] < keys[x]) == is_least {
            keys[x] = keys[x + distance];
        }
    }
}

/// # Safety
/// As for [`of_box`], and a [`BLOCK`] of spare bytes follows the box. `taps` are the footprint's places in it.
pub unsafe fn of_footprint<K: Key>(level: Level, order: Order<K>, tile: &Tile, keys: &[K], taps: &[u32]) {
    #[inline(always)]
    fn extremes<K: Key, S: Simd>(simd: S, keys: &[K], taps: &[u32], is_least: bool, results: &mut [K]) {
        let lanes = Vector::<K, S>::LEN;
        for (i, results) in results.chunks_exact_mut(lanes).enumerate() {
            let mut best = Vector::<K, S>::splat(simd, if is_least { K::MAX } else { K::MIN });
            for &tap in taps {
                let next = Vector::<K, S>::from_slice(simd, &keys[i * lanes + tap as usize..][..lanes]);
                best = if is_least { best.min(next) } else { best.max(next) };
            }
            best.store_slice(results);
        }
    }
    let Tiling { filter, axes, .. } = tile.tiling;
    let (mut results, stride) = ([K::MIN; BLOCK], axes[0].output_stride);
    let results = &mut results[..BLOCK / size_of::<K>()];
    tile.each_line([1; 3], |place, index, _| {
        for outputs in pieces(0..tile.line_length(), results.len()) {
            let first = number::at(filter.output, index + (outputs.start as u64 * stride) as i64);
            dispatch!(level, simd => {
                extremes(simd, &keys[place + outputs.start..], taps, filter.rank == 0, results);
                // SAFETY: passed on from the caller.
                unsafe { write_values(simd, order, &results[..outputs.len()], (first, stride)) }
            });
        }
    });
}

/// # Safety
/// The tile is of [`tiling`], `keys` are its box, its outputs are this thread's to write, and `K` is as wide as they are.
pub unsafe fn of_box<K: Key>(level: Level, order: Order<K>, tile: &Tile, keys: &mut [K]) {
    let Tiling { filter, axes, pitches, .. } = tile.tiling;
    let mut count = keys.len();
    // The slowest axis first, as that leaves the fewest keys.
    for (axis, &pitch) in axes.iter().zip(pitches).rev() {
        let (size, mut covered) = (axis.reach.size as usize, 1);
        while covered < size {
            let step = covered.min(size - covered);
            (covered, count) = (covered + step, count - step * pitch as usize);
            dispatch!(level, simd => combine(simd, keys, count, step * pitch as usize, filter.rank == 0));
        }
    }
    tile.each_line([1; 3], |place, index, _| {
        let (line, first) = (&keys[place..][..tile.line_length()], number::at(filter.output, index));
        // SAFETY: passed on from the caller.
        dispatch!(level, simd => unsafe { write_values(simd, order, line, (first, axes[0].output_stride)) });
    });
}
