//! Large rectangles of bytes, at a cost that is free of their size (Perreault and Hébert 2007).
//!
//! Each column has a histogram of the window's rows, and the window has the sum of its columns'. A histogram has two
//! levels of 16 running counts: one for the high four bits, and one for the low bits under each of those. The
//! window's second level is brought up to date only where the answer is.

use super::tile::{Tile, Tiling, even_share};
use crate::cpu::select::key::{Key, Order};
use crate::cpu::{Cpu, number, scratch};
use crate::error::Result;
use crate::problem::Filter;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, i16x16, i32x16};

/// A column's histogram takes 544 bytes, and those of a tile stay in the L2 cache.
const WIDTH: usize = 512;
/// Starting a tile costs as much as a window's height of rows does.
const HEIGHT: usize = 256;
/// No side is longer, which bounds a tile's memory.
const LONGEST: u64 = 1 << 15;

/// An integer that holds a window's count.
pub trait Count: Key + Default {
    type Vector<S: Simd>: SimdInt<S, Element = Self>;
    /// What one value adds to the running counts.
    const STEPS: &[Counts<Self>; 16];
}

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
pub struct Counts<C>([C; 16]);

macro_rules! counts {
    ($($integer:ty: $vector:ident),*) => {$(
        impl Count for $integer {
            type Vector<S: Simd> = $vector<S>;
            const STEPS: &[Counts<Self>; 16] = &{
                let (mut steps, mut i) = ([Counts([0; 16]); 16], 0);
                while i < 256 {
                    steps[i / 16].0[i % 16] = (i % 16 >= i / 16) as Self;
                    i += 1;
                }
                steps
            };
        }
    )*};
}
counts!(i16: i16x16, i32: i32x16);

/// Unless another method is quicker.
pub fn tiling(cpu: Cpu, filter: &Filter) -> Option<Tiling<'_>> {
    let [x, y] = filter.axes[..] else { return None };
    let suits = filter.count >= cpu.tuning.histogram_window && x.reach.size.max(y.reach.size) <= LONGEST;
    if filter.dtype.size() > 1 || filter.footprint.is_some() || !suits {
        return None;
    }
    let rows_for_each_thread = (filter.elements() as usize / WIDTH).div_ceil(cpu.threads);
    let height = HEIGHT.min(rows_for_each_thread).max(y.reach.size as usize);
    let mut outputs = vec![even_share(x.extent, WIDTH, 1), even_share(y.extent, height, 1)];
    outputs.resize(2 + filter.batch.len(), 1);
    Some(Tiling::new(filter, outputs, 0))
}

/// # Safety
/// The tile is of [`tiling`], `keys` are its box, its outputs are this thread's to write, `K` is a byte, and `C`
/// holds the window's count.
pub unsafe fn run<K: Key, C: Count>(
    level: Level,
    order: Order<K>,
    tile: &Tile,
    keys: &[K],
    counts: &mut Vec<Counts<C>>,
) -> Result<()> {
    let counts = scratch::take(counts, 17 * tile.tiling.pitches[1] as usize)?;
    counts.fill(Counts::default());
    // SAFETY: passed on from the caller.
    dispatch!(level, simd => unsafe { run_rows(simd, order, tile, keys, counts) });
    Ok(())
}

#[inline(always)]
fn vector<C: Count, S: Simd>(simd: S, counts: &Counts<C>) -> C::Vector<S> {
    C::Vector::<S>::from_slice(simd, &counts.0)
}

#[inline(always)]
fn sum<C: Count, S: Simd>(simd: S, columns: &[Counts<C>]) -> C::Vector<S> {
    let mut sum = C::Vector::<S>::splat(simd, C::wrap(0));
    for column in columns {
        sum += vector(simd, column);
    }
    sum
}

/// Enters a row in the columns' histograms, or takes it out. `counts` has the first level of every column, and then
/// each of the second levels of every column.
#[inline(always)]
fn count_row<K: Key, C: Count, S: Simd, const ENTERS: bool>(simd: S, row: &[K], counts: &mut [Counts<C>]) {
    for (x, key) in row.iter().enumerate() {
        let byte = usize::from(key.bits() as u8 ^ 0x80);
        for (place, digit) in [(x, byte / 16), ((1 + byte / 16) * row.len() + x, byte % 16)] {
            let (old, step) = (vector(simd, &counts[place]), vector(simd, &C::STEPS[digit]));
            if ENTERS { old + step } else { old - step }.store_slice(&mut counts[place].0);
        }
    }
}

/// The digit that holds a rank.
#[inline(always)]
fn digit_of<C: Count, S: Simd>(running: C::Vector<S>, rank: C) -> usize {
    running.simd_gt(rank).to_bitmask().trailing_zeros() as usize % 16
}

/// # Safety
/// As for [`run`].
#[inline(always)]
unsafe fn run_rows<K: Key, C: Count, S: Simd>(
    simd: S,
    order: Order<K>,
    tile: &Tile,
    keys: &[K],
    counts: &mut [Counts<C>],
) {
    let Tiling { filter, axes, pitches, .. } = tile.tiling;
    let (pitch, rank) = (pitches[1] as usize, C::wrap(filter.rank as i64));
    let [width, height] = [0, 1].map(|i| axes[i].reach.size as usize);
    let key_of_zero = order.key(K::wrap(0));
    for y in 0..height - 1 {
        count_row::<K, C, S, true>(simd, &keys[y * pitch..][..pitch], counts);
    }
    for y in 0..tile.outputs[1] {
        count_row::<K, C, S, true>(simd, &keys[(y + height - 1) * pitch..][..pitch], counts);
        let mut high = sum(simd, &counts[..width - 1]);
        // The second levels, each with the x that it is for.
        let mut lows = [(C::Vector::<S>::splat(simd, C::wrap(0)), usize::MAX / 2); 16];
        let first =
            number::at::<K>(filter.output, tile.first_output() + (y as u64 * axes[1].output_stride) as i64);
        for x in 0..tile.outputs[0] {
            high += vector(simd, &counts[x + width - 1]);
            let digit = digit_of::<C, S>(high, rank);
            let below = high.as_slice()[digit.wrapping_sub(1) % 16] * C::wrap((digit > 0).into());
            let (columns, (mut low, last)) = (&counts[(1 + digit) * pitch..][..pitch], lows[digit]);
            if x.wrapping_sub(last) > width / 2 {
                low = sum(simd, &columns[x..x + width]);
            } else {
                for left in last..x {
                    low += vector(simd, &columns[left + width]) - vector(simd, &columns[left]);
                }
            }
            lows[digit] = (low, x);
            let key = K::wrap((16 * digit + digit_of::<C, S>(low, rank - below)) as i64 ^ 0x80);
            // SAFETY: passed on from the caller.
            unsafe { first.add(x * axes[0].output_stride as usize).write(key ^ key_of_zero) };
            high -= vector(simd, &counts[x]);
        }
        count_row::<K, C, S, false>(simd, &keys[y * pitch..][..pitch], counts);
    }
}
