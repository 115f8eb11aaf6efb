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
/// This serves the filter, the tile is one line of it, `keys` are its box, its outputs are this thread's to write, and
/// `K` is as wide as an input.
pub unsafe fn run<K: Key>(order: Order<K>, tile: &Tile, keys: &[K]) {
    let filter = tile.tiling.filter;
    let (count, first, stride) =
        (filter.count as usize, tile.first_output(), filter.axes[0].output_stride as i64);
    let is_skipped = |key: i64| u64::from(filter.skips_nan & (key == K::MAX.into()));
    let mut window = Sorted { keys: [i64::MAX; MOST_KEYS + 1], skipped: 0 };
    for key in &keys[..count - 1] {
        window.exchange(count, i64::MAX, (*key).into());
        window.skipped += is_skipped((*key).into());
    }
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
