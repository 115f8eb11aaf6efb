//! Tiles of outputs, and the keys that their windows cover.

use crate::cpu::number;
use crate::cpu::select::key::{Key, Order, Vector};
use crate::problem::{Filter, FilterAxis, MAX_DIMS, dense_pitches};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

/// The bytes in several vectors, on every level. A network's step takes whole blocks.
pub const BLOCK: usize = 128;

/// A tile's keys are a dense box. A key's place is its index in that box.
pub struct Tiling<'a> {
    pub filter: &'a Filter,
    /// All axes, in the box's order, fastest first.
    pub axes: Vec<FilterAxis>,
    /// Its lines run along the first axis. With 2, that is a few channels, and they go on along the second.
    pub line_axes: usize,
    /// In a whole tile, along each axis.
    pub outputs: Vec<usize>,
    pub pitches: Vec<i64>,
    /// Where each of the filter's own axes is among `axes`.
    pub filtered: Vec<usize>,
    /// The axes in the output's order, so that tiles with neighbouring numbers are close in memory.
    by_memory: Vec<usize>,
}

/// The outputs in each of the fewest equal tiles of at most `most`, rounded up to whole `unit`s.
pub fn even_share(extent: u64, most: usize, unit: usize) -> usize {
    (extent as usize).div_ceil((extent as usize).div_ceil(most)).next_multiple_of(unit)
}

/// Which of the filter's axes, and then its batch's, the vectors run along: the fastest, unless that is short.
pub fn vector_axis(filter: &Filter) -> usize {
    let axes = filter.axes.iter().chain(&filter.batch).enumerate();
    let long_enough = (BLOCK as u64 / filter.dtype.size()).min(24);
    axes.min_by_key(|(_, axis)| (std::cmp::Reverse(axis.extent.min(long_enough)), axis.output_stride))
        .map_or(0, |(i, _)| i)
}

impl<'a> Tiling<'a> {
    /// `outputs` has a number for each of the filter's axes and then for each of its batch, and `along` says which of
    /// them the lines run along.
    pub fn new(filter: &'a Filter, mut outputs: Vec<usize>, along: usize) -> Self {
        let mut axes = [&filter.axes[..], &filter.batch].concat();
        axes[..=along].rotate_right(1);
        outputs[..=along].rotate_right(1);
        let filtered =
            (0..filter.axes.len()).map(|i| if i == along { 0 } else { i + usize::from(i < along) }).collect();
        let pitches = dense_pitches(
            axes.iter().zip(&outputs).map(|(axis, &outputs)| outputs as u64 + axis.reach.size - 1),
        );
        let mut by_memory: Vec<_> = (0..axes.len()).collect();
        by_memory.sort_by_key(|&i| axes[i].output_stride);
        Self { filter, axes, line_axes: 1, outputs, pitches, filtered, by_memory }
    }

    /// The box's extent along an axis.
    pub fn span(&self, axis: usize) -> usize {
        self.outputs[axis] + self.axes[axis].reach.size as usize - 1
    }

    /// In a tile's box.
    pub fn values(&self) -> usize {
        (0..self.axes.len()).map(|axis| self.span(axis)).product()
    }

    /// In one line of that box.
    pub fn line_values(&self) -> usize {
        (0..self.line_axes).map(|axis| self.span(axis)).product()
    }

    fn tiles_along(&self, axis: usize) -> usize {
        (self.axes[axis].extent as usize).div_ceil(self.outputs[axis])
    }

    pub fn count(&self) -> usize {
        (0..self.axes.len()).map(|axis| self.tiles_along(axis)).product()
    }

    pub fn tile(&self, mut number: usize) -> Tile<'_> {
        let mut tile = Tile { tiling: self, corner: [0; MAX_DIMS], outputs: [1; MAX_DIMS] };
        for &axis in &self.by_memory {
            let first = number % self.tiles_along(axis) * self.outputs[axis];
            tile.corner[axis] = first as i64;
            tile.outputs[axis] = self.outputs[axis].min(self.axes[axis].extent as usize - first);
            number /= self.tiles_along(axis);
        }
        tile
    }
}

pub struct Tile<'a> {
    pub tiling: &'a Tiling<'a>,
    /// The coordinates of its first output.
    pub corner: [i64; MAX_DIMS],
    /// Those that exist, along each axis.
    pub outputs: [usize; MAX_DIMS],
}

impl Tile<'_> {
    /// The coordinate of the element at `at` along an axis of the box, or `None` for the constant.
    #[inline]
    pub fn source(&self, axis: usize, at: usize) -> Option<i64> {
        let along = &self.tiling.axes[axis];
        along.source(self.corner[axis] + at as i64 - along.reach.before as i64)
    }

    /// The row-major index of the input's element at a place, or `None` for the constant.
    pub fn index_of(&self, mut place: usize) -> Option<i64> {
        let mut index = 0;
        for (i, axis) in self.tiling.axes.iter().enumerate() {
            index += self.source(i, place % self.tiling.span(i))? * axis.output_stride as i64;
            place /= self.tiling.span(i);
        }
        Some(index)
    }

    /// The offset of the input's element at the first output.
    pub fn first_input(&self) -> i64 {
        self.tiling.axes.iter().zip(self.corner).map(|(axis, at)| at * axis.stride).sum()
    }

    pub fn first_output(&self) -> i64 {
        self.tiling.axes.iter().zip(self.corner).map(|(axis, at)| at * axis.output_stride as i64).sum()
    }

    /// The outputs in a line.
    pub fn line_length(&self) -> usize {
        self.outputs[..self.tiling.line_axes].iter().product()
    }

    /// Visits the lines of outputs, with these steps along the axes across them. Each comes with the
    /// place of its first window, the index of its first output, and its coordinates in the tile.
    #[inline(always)]
    pub fn each_line(&self, steps: [usize; 3], mut visit: impl FnMut(usize, i64, &[usize; MAX_DIMS])) {
        let Tiling { axes, pitches, line_axes, .. } = self.tiling;
        let (mut at, first) = ([0; MAX_DIMS], self.first_output());
        loop {
            let place: i64 = pitches.iter().zip(at).map(|(pitch, at)| pitch * at as i64).sum();
            let index: u64 = axes.iter().zip(at).map(|(axis, at)| axis.output_stride * at as u64).sum();
            visit(place as usize, first + index as i64, &at);
            let step = |axis: usize| steps.get(axis - line_axes).copied().unwrap_or(1);
            let Some(axis) =
                (*line_axes..axes.len()).find(|&axis| at[axis] + step(axis) < self.outputs[axis])
            else {
                return;
            };
            at[..axis].fill(0);
            at[axis] += step(axis);
        }
    }

    /// Fills `keys` with the box, whose lines start `pitch` apart.
    ///
    /// # Safety
    /// The input is readable, and `K` is as wide as its elements.
    pub unsafe fn stage<K: Key>(&self, level: Level, order: Order<K>, keys: &mut [K], pitch: usize) {
        // SAFETY: passed on from the caller.
        dispatch!(level, simd => unsafe { self.stage_lines(simd, order, keys, pitch) })
    }

    /// # Safety
    /// As for [`Self::stage`].
    #[inline(always)]
    unsafe fn stage_lines<K: Key, S: Simd>(&self, simd: S, order: Order<K>, keys: &mut [K], pitch: usize) {
        let Tiling { filter, axes, line_axes, pitches, .. } = self.tiling;
        let (along, stride, fill) = (line_axes - 1, axes[0].stride, order.key(K::wrap(filter.fill as i64)));
        let (channels, width) = (pitches[along] as usize, self.tiling.span(along));
        let start = self.corner[along] - axes[along].reach.before as i64;
        let inside = (-start).max(0) as usize..width.min((axes[along].extent as i64 - start) as usize);
        // No window of an output that exists reaches further.
        let reached = self.outputs[along] + axes[along].reach.size as usize - 1;
        let mut at = [0; MAX_DIMS];
        for line in keys.chunks_exact_mut(pitch) {
            let line = &mut line[..channels * width];
            let across = *line_axes..axes.len();
            let offset: Option<i64> =
                across.clone().map(|i| Some(self.source(i, at[i])? * axes[i].stride)).sum();
            if let Some(offset) = offset {
                let element = |x: i64, channel: usize| {
                    number::at::<K>(filter.input, offset + x * axes[along].stride + channel as i64 * stride)
                };
                // SAFETY: these are the line's elements, which the caller vouches for.
                unsafe {
                    let first = element(start + inside.start as i64, 0);
                    read_keys(
                        simd,
                        order,
                        (first, stride),
                        &mut line[channels * inside.start..channels * inside.end],
                    );
                    for x in (0..inside.start).chain(inside.end..reached) {
                        let source = self.source(along, x);
                        for channel in 0..channels {
                            line[x * channels + channel] =
                                source.map_or(fill, |x| order.key(element(x, channel).read()));
                        }
                    }
                }
                if reached < width {
                    line[channels * reached..].fill(K::MIN);
                }
            } else {
                line.fill(fill);
            }
            for axis in across {
                at[axis] += 1;
                if at[axis] < self.tiling.span(axis) {
                    break;
                }
                at[axis] = 0;
            }
        }
    }
}

/// # Safety
/// A vector's elements are readable.
#[inline(always)]
pub unsafe fn load<K: Key, S: Simd>(simd: S, first: *const K) -> Vector<K, S> {
    // SAFETY: passed on from the caller.
    Vector::<K, S>::from_slice(simd, unsafe { std::slice::from_raw_parts(first, Vector::<K, S>::LEN) })
}

/// The starts of vectors that cover `length` elements, of which the last may overlap the one before.
#[inline(always)]
pub fn vector_starts(length: usize, lanes: usize) -> impl Iterator<Item = usize> {
    (0..length.div_ceil(lanes)).map(move |i| (i * lanes).min(length - lanes))
}

/// # Safety
/// An element for each key is readable.
#[inline(always)]
unsafe fn read_keys<K: Key, S: Simd>(
    simd: S,
    order: Order<K>,
    (first, stride): (*const K, i64),
    keys: &mut [K],
) {
    let lanes = Vector::<K, S>::LEN;
    // A macro, since a closure would lose the level's target features.
    macro_rules! for_each_vector {
        ($raw:ident => $keys:expr) => {{
            // Aligned pairs, and vectors that overlap them at the two ends.
            let (last, head) =
                (keys.len() - lanes, keys.as_ptr().align_offset(lanes * size_of::<K>()) % lanes);
            for pair in (0..(keys.len() - head) / (2 * lanes)).map(|i| head + 2 * lanes * i) {
                for x in [pair, pair + lanes] {
                    let $raw = load(simd, first.add(x));
                    $keys.store_slice(keys.get_unchecked_mut(x..x + lanes));
                }
            }
            for x in [0, last.saturating_sub(lanes), last] {
                let $raw = load(simd, first.add(x));
                $keys.store_slice(keys.get_unchecked_mut(x..x + lanes));
            }
        }};
    }
    // SAFETY: passed on from the caller.
    unsafe {
        if stride != 1 || keys.len() < lanes {
            for (x, key) in keys.iter_mut().enumerate() {
                *key = order.key(first.offset(x as isize * stride as isize).read());
            }
        } else if size_of::<K>() > 1 && order.has_nan() {
            // With the order's masks as constants, two of a key's eight steps fall away.
            let order = order.of_floats();
            for_each_vector!(raw => order.keys(simd, raw));
        } else {
            let key_of_zero = order.key(K::wrap(0));
            for_each_vector!(raw => raw ^ key_of_zero);
        }
    }
}

/// [`Order::raw`] of each lane.
#[inline(always)]
pub fn values_of<K: Key, S: Simd>(simd: S, order: Order<K>, keys: Vector<K, S>) -> Vector<K, S> {
    if size_of::<K>() > 1 && order.has_nan() {
        let magnitudes = keys.max(Vector::<K, S>::splat(simd, K::wrap(0)) - keys);
        magnitudes.min(order.raw(K::MAX)) | (keys & K::MIN)
    } else {
        keys ^ order.raw(K::wrap(0))
    }
}

/// Writes the values that keys stand for.
///
/// # Safety
/// An element for each key is writable.
#[inline(always)]
pub unsafe fn write_values<K: Key, S: Simd>(
    simd: S,
    order: Order<K>,
    keys: &[K],
    (first, stride): (*mut K, u64),
) {
    let lanes = Vector::<K, S>::LEN;
    // SAFETY: passed on from the caller.
    unsafe {
        if stride != 1 || keys.len() < lanes {
            for (x, &key) in keys.iter().enumerate() {
                first.add(x * stride as usize).write(order.raw(key));
            }
            return;
        }
        for x in vector_starts(keys.len(), lanes) {
            values_of(simd, order, load(simd, keys.as_ptr().add(x)))
                .store_slice(std::slice::from_raw_parts_mut(first.add(x), lanes));
        }
    }
}
