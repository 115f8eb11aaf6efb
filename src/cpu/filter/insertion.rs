//! Short windows along one axis, where a network's one fixed rank will not do: the window is kept in order.

use super::results::{self, Ranked};
use super::tile::Tile;
use crate::cpu::select::key::{Key, Order};
use crate::problem::Filter;
use std::hint::select_unpredictable;

/// With more, sorting a tile is quicker.
const MOST_KEYS: usize = 16;

pub fn serves(filter: &Filter) -> bool {
    filter.axes.len() == 1 && filter.footprint.is_none() && filter.count <= MOST_KEYS as u64
}

struct Sorted {
    /// The window, and after it the greatest keys.
    keys: [i64; MOST_KEYS + 1],
    skipped: u64,
}

impl Sorted {
    /// Takes one key out and puts one in, in one pass without a branch.
    #[inline(always)]
    fn exchange(&mut self, count: usize, old: i64, new: i64) {
        let (mut before, mut here) = (i64::MIN, self.keys[0]);
        for i in 0..count.min(MOST_KEYS) {
            let next = self.keys[i + 1];
            let kept = select_unpredictable(here < old, here, next);
            let lesser = select_unpredictable(kept < new, kept, new);
            self.keys[i] = select_unpredictable(before < lesser, lesser, before);
            (before, here) = (kept, next);
        }
    }
}

impl<K: Key> Ranked<K> for Sorted {
    #[inline(always)]
    fn skipped(&self) -> u64 {
        self.skipped
    }

    #[inline(always)]
    fn nth(&mut self, n: u64) -> K {
        K::wrap(self.keys[n as usize])
    }
}

/// # Safety
/// This serves the filter, the tile's lines run along the window, `keys` are its box, its outputs are this thread's to
/// write, and `K` is as wide as an input.
pub unsafe fn run<K: Key>(order: Order<K>, tile: &Tile, keys: &[K]) {
    // SAFETY: passed on from the caller.
    tile.each_line([1; 3], |place, first, _| unsafe { run_line(order, tile, &keys[place..], first) });
}

/// # Safety
/// As for [`run`], where the keys start with a line whose first output has the index `first`.
unsafe fn run_line<K: Key>(order: Order<K>, tile: &Tile, keys: &[K], first: i64) {
    let filter = tile.tiling.filter;
    let (count, stride) = (filter.count as usize, filter.axes[0].output_stride as i64);
    let is_skipped = |key: i64| u64::from(filter.skips_nan & (key == K::MAX.into()));
    let mut window = Sorted { keys: [i64::MAX; MOST_KEYS + 1], skipped: 0 };
    for (place, &key) in window.keys.iter_mut().zip(&keys[..count - 1]) {
        *place = key.into();
        window.skipped += is_skipped(*place);
    }
    window.keys[..count - 1].sort_unstable();
    let mut old = i64::MAX;
    for (x, span) in keys.windows(count).take(tile.outputs[0]).enumerate() {
        window.exchange(count, old, span[count - 1].into());
        window.skipped += is_skipped(span[count - 1].into());
        // SAFETY: passed on from the caller.
        unsafe { results::write(order, tile, &mut window, x, first + x as i64 * stride) };
        old = span[0].into();
        window.skipped -= is_skipped(old);
    }
}
