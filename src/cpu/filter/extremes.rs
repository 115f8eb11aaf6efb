//! The least or the greatest of a box, which can be taken along one axis after another. Each pass over a tile doubles
//! what every key covers.

use super::sliding;
use super::tile::{Tile, Tiling, even_share, load, write_values};
use crate::cpu::select::key::{Key, Order, Vector};
use crate::cpu::{Cpu, number};
use crate::problem::Filter;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

/// A tile's lines are at least this long, as far as the input and so many keys allow.
const LINE: usize = 256;
const KEYS: usize = 1 << 17;

/// If this serves the filter.
pub fn tiling(cpu: Cpu, filter: &Filter) -> Option<Tiling<'_>> {
    let is_extreme = filter.rank == 0 || filter.rank + 1 == filter.count;
    if !is_extreme || filter.footprint.is_some() || filter.min_count.is_some() {
        return None;
    }
    let narrow = sliding::tiling(cpu, filter);
    let (line, mut outputs) = (LINE.min(KEYS * narrow.line_values() / narrow.values()), narrow.outputs);
    outputs[0] = even_share(filter.axes[0].extent, outputs[0].max(line), 1);
    Some(Tiling::new(filter, outputs, 0))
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
/// The tile is of [`tiling`], `keys` are its box, its outputs are this thread's to write, and `K` is as wide as they are.
pub unsafe fn run<K: Key>(level: Level, order: Order<K>, tile: &Tile, keys: &mut [K]) {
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
