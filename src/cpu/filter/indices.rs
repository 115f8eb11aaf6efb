//! The index of each window's first element that holds its result.

use super::sliding::sort;
use super::tile::{Tile, Tiling};
use crate::cpu::select::key::{Key, Order};
use crate::cpu::{Cpu, number, scratch};
use crate::error::Result;

/// The first of `places`, which rise, that is a tap of the window at `corner`. Each list skips to where the other is,
/// so a box takes at most two steps for each of its lines.
fn first_in_window(mut places: &[u64], mut taps: &[u32], corner: u32) -> Option<usize> {
    loop {
        let from = corner + taps.first()?;
        places = &places[places.partition_point(|&place| (place as u32) < from)..];
        let place = *places.first()? as u32;
        if place == from {
            return Some(place as usize);
        }
        taps = &taps[taps.partition_point(|&tap| corner + tap < place)..];
    }
}

/// A small window is read again. For a larger one the tile is sorted, and each result is looked up.
///
/// # Safety
/// The tile's outputs are written, and its indices are this thread's to write.
pub unsafe fn locate<K: Key>(
    cpu: Cpu,
    taps: &[u32],
    order: Order<K>,
    tile: &Tile,
    keys: &[K],
    entries: &mut Vec<u64>,
) -> Result<()> {
    let Tiling { filter, axes, .. } = tile.tiling;
    // Lines across the window's rows, which only networks have, leave the taps out of order.
    let sorts = filter.count > cpu.tuning.reread_window && taps.is_sorted();
    let sorted = if sorts { sort(keys, scratch::take(entries, 2 * keys.len())?) } else { &[] };
    let key_of = |entry: &u64| keys[*entry as u32 as usize];
    let mut equal: &[u64] = &[];
    tile.each_line([1; 3], |place, index, _| {
        for x in 0..tile.line_length() {
            let (place, index) = (place + x, index + (x as u64 * axes[0].output_stride) as i64);
            // SAFETY: passed on from the caller.
            let result = order.key(unsafe { number::at::<K>(filter.output, index).read() });
            let first = if sorts {
                if equal.first().map(key_of) != Some(result) {
                    let rest = &sorted[sorted.partition_point(|entry| key_of(entry) < result)..];
                    let is_alone = rest.get(1).map(key_of) != Some(result);
                    let near = if is_alone { &rest[..rest.len().min(1)] } else { rest };
                    equal = &near[..near.partition_point(|entry| key_of(entry) == result)];
                }
                first_in_window(equal, taps, place as u32)
            } else {
                taps.iter().map(|&tap| place + tap as usize).find(|&place| keys[place] == result)
            };
            let first = first.and_then(|place| tile.index_of(place)).unwrap_or(-1);
            // SAFETY: passed on from the caller.
            unsafe { number::at::<i64>(filter.indices, index).write(first) };
        }
    });
    Ok(())
}
