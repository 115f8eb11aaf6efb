//! Tiles that are sorted once, and whose windows are then counted as bits.

use super::{direct, key_bytes, key_width, three_axes, tile_count, tile_grid, upload_bits, windows};
use crate::cuda::kernels;
use crate::cuda::params::filter::*;
use crate::cuda::plan::Launch;
use crate::cuda::plan::strategy::{Context, Strategy};
use crate::problem::{Filter, MAX_WINDOW, dense_pitches};

/// More than the kernel declares.
const STATIC_BYTES: u64 = 256;
/// Each output along a side of a box's tile has a set in shared memory.
const MOST_SETS_ALONG_AN_AXIS: u64 = 64;

#[derive(Clone, Copy)]
struct Tile {
    threads: u32,
    /// Whether the block takes the values in batches, and not all at once.
    gathers: bool,
    outputs: [u64; 3],
    values: [u64; 3],
}

fn volume(extents: [u64; 3]) -> u64 {
    extents.iter().product()
}

impl Tile {
    /// The largest tile that fits, among those whose outputs are in proportion to the windows' overlap.
    fn largest(filter: &Filter, threads: u32, gathers: bool, fits: impl Fn(&Self) -> bool) -> Option<Self> {
        let axes = three_axes(filter);
        let overlaps = axes.map(|axis| axis.reach.size - 1);
        let widest = overlaps.into_iter().fold(1, u64::max);
        let mut most = [if filter.footprint.is_some() { MAX_WINDOW } else { MOST_SETS_ALONG_AN_AXIS }; 3];
        if filter.axes.len() == 2 && filter.footprint.is_none() && !gathers {
            // A warp then takes one row of outputs, and makes their sets in one step.
            most[0] = 32;
        }
        let with = |outputs: [u64; 3]| Self {
            threads,
            gathers,
            outputs,
            values: [0, 1, 2].map(|i| outputs[i] + overlaps[i]),
        };
        let scaled = |scale: u64| {
            with([0, 1, 2].map(|i| (scale * overlaps[i] / widest).clamp(1, axes[i].extent.min(most[i]))))
        };
        let scale = (0..13)
            .rev()
            .fold(0, |scale, bit| if fits(&scaled(scale | 1 << bit)) { scale | 1 << bit } else { scale });
        let outputs = scaled(scale).outputs;
        let evened = with([0, 1, 2].map(|i| axes[i].extent.div_ceil(axes[i].extent.div_ceil(outputs[i]))));
        fits(&evened).then_some(evened)
    }

    fn capacity(&self) -> u64 {
        (self.threads * SORTED_PER_THREAD).into()
    }

    /// The sets of one quad: one for each output along each axis.
    fn set_pitch(&self) -> u64 {
        self.outputs.iter().sum()
    }

    /// The keys, their order and their places, each output's remainder, and the sort's counts or the sets.
    fn shared_bytes(&self, filter: &Filter) -> u64 {
        let sets = if filter.footprint.is_some() { 0 } else { self.set_pitch() };
        self.capacity() * (key_bytes(filter) + if self.gathers { 8 } else { 4 })
            + 16 * volume(self.outputs).div_ceil(4)
            + 16 * (sets * u64::from(SET_QUADS)).max(self.threads.into())
    }

    /// In proportion to the call's time.
    fn cost(&self, filter: &Filter, cx: &Context) -> f64 {
        let costs = &cx.tuning.filter.count;
        let (values, capacity, bytes) =
            (volume(self.values) as f64, self.capacity() as f64, filter.dtype.size() as f64);
        // The answers usually lie in the first half and a little more.
        let batches = if self.gathers { 0.5 + 0.6 * values / capacity } else { 1.0 };
        let reads = if self.gathers && values > capacity { bytes + 1.0 } else { 1.0 };
        let ordering =
            batches * (reads * values * costs.read + capacity * (bytes * costs.sort_byte + costs.sets));
        let [x, y, z] = self.outputs;
        let counting = match filter.footprint {
            Some(_) => (x.next_multiple_of(32) * y * z) as f64 * values * costs.footprint_bit,
            None => (x * y * z) as f64 * (costs.answer + values * costs.box_bit),
        };
        let fills_the_card = u64::from(cx.gpu.sms * 1024 / self.threads);
        (ordering + counting) * tile_count(filter, self.outputs).max(fills_the_card) as f64
    }

    fn best(filter: &Filter, cx: &Context) -> Option<Self> {
        let fits = |tile: &Self| {
            let values = tile.values.iter().fold(1, |product: u64, &extent| product.saturating_mul(extent));
            let most_values = if tile.gathers { MAX_WINDOW / 2 } else { tile.capacity() };
            values <= most_values && tile.shared_bytes(filter) + STATIC_BYTES <= cx.gpu.shared_bytes.into()
        };
        let whole = [128, 256, 384, MOST_COUNT_THREADS].into_iter().filter(|_| !filter.skips_nan);
        let whole = whole.filter_map(|threads| Self::largest(filter, threads, false, fits));
        let batched = [256, MOST_COUNT_THREADS].into_iter().flat_map(|threads| {
            // Either one batch, or so many outputs.
            [None, Some(1024), Some(4096)].into_iter().filter_map(move |most_outputs| {
                let is_small = |tile: &Self| match most_outputs {
                    Some(most) => volume(tile.outputs) <= most,
                    None => volume(tile.values) <= tile.capacity(),
                };
                Self::largest(filter, threads, true, |tile| fits(tile) && is_small(tile))
            })
        });
        whole
            .chain(batched)
            .map(|tile| (tile.cost(filter, cx), tile))
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, tile)| tile)
    }
}

pub const COUNT: Strategy<Filter> = Strategy {
    name: "count",
    preferred: |_, _| true,
    plan: |filter, cx, plan| {
        if filter.axes.len() > 3 || filter.min_count.is_some() {
            return None;
        }
        let tile = Tile::best(filter, cx)?;
        let pitches = dense_pitches(tile.values);
        let last_tap: u64 =
            filter.axes.iter().zip(&pitches).map(|(axis, &pitch)| (axis.reach.size - 1) * pitch as u64).sum();
        let last_bit = last_tap + 32;
        let bits = || filter.taps(&pitches).map(|tap| last_bit - tap as u64);
        let footprint = if filter.footprint.is_some() { upload_bits(plan, last_bit + 65, bits) } else { 0 };
        plan.add(|| {
            let p = CountFilterParams {
                windows: windows(filter),
                grid: tile_grid(filter, tile.outputs),
                outputs: tile.outputs.map(Into::into),
                values: tile.values.map(Into::into),
                footprint,
                last_bit: last_bit as u32,
                set_pitch: tile.set_pitch() as u32,
            };
            let kernel = kernels::FILTER_COUNT
                .variant(&[if tile.gathers { "batches_" } else { "whole_" }, key_width(filter)]);
            [Launch::new(kernel, p.grid.count, tile.threads, &p).shared(tile.shared_bytes(filter) as u32)]
        });
        direct::locate(filter, plan);
        Some(())
    },
};
