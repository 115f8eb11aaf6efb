//! The median of 3 x 3 is so quick that a copy would show. So where lines are dense, its network reads the input itself.

use super::squares::HEIGHT;
use super::tile::{Tile, Tiling, even_share, load, values_of, vector_starts};
use crate::cpu::select::key::{Key, Order, Vector};
use crate::cpu::{number, scratch};
use crate::error::Result;
use crate::problem::{Border, Filter};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

/// The most bytes in a vector.
const VECTOR: usize = 64;
/// A tile has whole lines, of at most so many values, and so many of them.
const LONGEST: u64 = 1 << 16;
const LINES: usize = 32;

/// If this serves the filter.
pub fn tiling(filter: &Filter) -> Option<Tiling<'_>> {
    let [x, y] = filter.axes[..] else { return None };
    let is_median = filter.footprint.is_none() && filter.rank == 4 && [x.reach.size, y.reach.size] == [3, 3];
    let is_dense = x.stride == 1 && x.output_stride == 1 && (VECTOR as u64 + 2..=LONGEST).contains(&x.extent);
    let is_plain =
        x.reach.before == 1 && !filter.skips_nan && filter.indices == 0 && filter.dtype.size() <= 4;
    (is_median && is_dense && is_plain).then(|| {
        let mut outputs = vec![x.extent as usize, even_share(y.extent, LINES, HEIGHT)];
        outputs.resize(2 + filter.batch.len(), 1);
        Tiling::new(filter, outputs, 0)
    })
}

/// The first value of each line that a group of outputs reads, the first of each of its own, and their length.
type Group<K> = ([*const K; HEIGHT + 2], [*mut K; HEIGHT], usize);

/// # Safety
/// The tile is of [`tiling`], the input is readable, the tile's outputs are this thread's to write, and `K` is as wide
/// as they are.
pub unsafe fn run<K: Key>(level: Level, order: Order<K>, tile: &Tile, buffer: &mut Vec<K>) -> Result<()> {
    let Tiling { filter, axes, .. } = tile.tiling;
    let (width, fill) = (axes[0].extent as usize, K::wrap(filter.fill as i64));
    // A line of the constant, and one for outputs that do not exist.
    let (constant, spare) = scratch::take(buffer, 2 * width)?.split_at_mut(width);
    if axes[1].reach.border == Border::Constant {
        constant.fill(fill);
    }
    let (constant, spare) = (constant.as_ptr(), spare.as_mut_ptr());
    let image = tile.first_input() - tile.corner[1] * axes[1].stride;
    // The windows of a line's first and last output, side by side.
    let columns = [-1, 0, 1, axes[0].extent as i64 - 2, axes[0].extent as i64 - 1, axes[0].extent as i64];
    let columns = columns.map(|x| axes[0].source(x));
    let (mut ends, mut results) = ([[fill; VECTOR + 2]; HEIGHT + 2], [[fill; VECTOR]; HEIGHT]);
    let first = number::at::<K>(filter.output, tile.first_output());
    let (mut y, mut kind) = (0, if order.has_nan() { NUMBERS } else { INTEGERS });
    while y < tile.outputs[1] {
        let (mut inputs, mut outputs) = ([constant; HEIGHT + 2], [spare; HEIGHT]);
        for (row, line) in inputs.iter_mut().enumerate() {
            if let Some(y) = tile.source(1, y + row) {
                *line = number::at::<K>(filter.input, image + y * axes[1].stride);
            }
        }
        for (line, y) in outputs.iter_mut().zip(y..tile.outputs[1]) {
            *line = first.wrapping_add(y * axes[1].output_stride as usize);
        }
        // SAFETY: passed on from the caller. The lines have `width` values, and the ends a vector and two more.
        let meets_nan = unsafe {
            let inside = run_group(level, order, kind, &(inputs, outputs.map(|line| line.add(1)), width - 2));
            // Only now are the ends in the cache.
            for (i, x) in columns.into_iter().enumerate() {
                let Some(x) = x else { continue };
                ends.iter_mut().zip(inputs).for_each(|(ends, line)| ends[i] = line.add(x as usize).read());
            }
            let from = ends.each_ref().map(|row| row.as_ptr());
            let at_ends =
                run_group(level, order, kind, &(from, results.each_mut().map(|row| row.as_mut_ptr()), 5));
            for (line, results) in outputs.into_iter().zip(&results) {
                line.write(results[0]);
                line.add(width - 1).write(results[3]);
            }
            inside || at_ends
        };
        if meets_nan { kind = FLOATS } else { y += HEIGHT }
    }
    Ok(())
}

/// What the values are. The keys of floats that are no NaNs take far fewer steps.
const INTEGERS: u8 = 0;
const NUMBERS: u8 = 1;
const FLOATS: u8 = 2;

/// Returns whether there was a NaN among what were taken for numbers.
///
/// # Safety
/// The group's outputs are writable, and their windows readable, for at least a vector.
unsafe fn run_group<K: Key>(level: Level, order: Order<K>, kind: u8, group: &Group<K>) -> bool {
    // SAFETY: passed on from the caller.
    unsafe {
        match kind {
            NUMBERS if size_of::<K>() > 1 => {
                dispatch!(level, simd => run_rows::<K, _, NUMBERS>(simd, order, group))
            }
            FLOATS if size_of::<K>() > 1 => {
                dispatch!(level, simd => run_rows::<K, _, FLOATS>(simd, order, group))
            }
            _ => dispatch!(level, simd => run_rows::<K, _, INTEGERS>(simd, order, group)),
        }
    }
}

/// # Safety
/// As for [`run_group`].
#[inline(always)]
#[allow(clippy::identity_op)]
unsafe fn run_rows<K: Key, S: Simd, const KIND: u8>(simd: S, order: Order<K>, group: &Group<K>) -> bool {
    let (lanes, order) = (Vector::<K, S>::LEN, if KIND == INTEGERS { order } else { order.of_floats() });
    let (zero, key_of_zero) = (Vector::<K, S>::splat(simd, K::wrap(0)), order.key(K::wrap(0)));
    let (sign, mut magnitudes) = (Vector::<K, S>::splat(simd, K::MIN), zero);
    // Integers wait for memory. Where lines are whole pages apart, ten at once would not fit a set of the L1 cache.
    let rows = if KIND == INTEGERS { HEIGHT / 2 } else { HEIGHT };
    for first in (0..HEIGHT / rows).map(|turn| turn * rows) {
        // What only the other rows need is compiled away.
        let inputs: [_; HEIGHT + 2] = std::array::from_fn(|row| group.0[(first + row) % (HEIGHT + 2)]);
        let outputs: [_; HEIGHT] = std::array::from_fn(|row| group.1[(first + row) % HEIGHT]);
        for x in vector_starts(group.2.max(lanes), lanes) {
            // A macro, since a closure would lose the level's target features.
            macro_rules! key_at {
                ($x:literal, $y:literal) => {{
                    // SAFETY: passed on from the caller.
                    let raw = unsafe { load(simd, inputs[$y].add(x + $x)) };
                    // Each value is the centre of some window.
                    if KIND == NUMBERS && $x == 1 {
                        magnitudes = magnitudes.max(raw & K::MAX);
                    }
                    match KIND {
                        INTEGERS => raw ^ key_of_zero,
                        NUMBERS => raw.simd_lt(zero).select(sign - raw, raw),
                        _ => order.keys(simd, raw),
                    }
                }};
            }
            for (line, key) in outputs.into_iter().zip(median_3!(key_at)).take(rows) {
                let values = match KIND {
                    INTEGERS => key ^ key_of_zero,
                    NUMBERS => key.simd_lt(zero).select(sign - key, key),
                    _ => values_of(simd, order, key),
                };
                // SAFETY: passed on from the caller.
                values.store_slice(unsafe { std::slice::from_raw_parts_mut(line.add(x), lanes) });
            }
        }
    }
    KIND == NUMBERS && magnitudes.as_slice().iter().any(|&magnitude| order.key(magnitude) == K::MAX)
}
