//! Windows of a few values, which threads sort from a tile in shared memory.

use super::tile::{self, volume};
use super::{key_bytes, key_width, locate, three_axes, tile_count};
use crate::cuda::kernels;
use crate::cuda::params::filter::*;
use crate::cuda::plan::Launch;
use crate::cuda::plan::strategy::Strategy;
use crate::problem::{Filter, dense_pitches};

/// The networks of small.cu.
const SIZES: [(u64, &str); 4] = [(5, "5_"), (9, "9_"), (16, "16_"), (27, "27_")];
/// Of a window's keys. With more, counting bits is quicker, so there is no kernel.
const MOST_BYTES: u64 = 128;
/// The most bytes of a tile's keys.
const TILE_BYTES: u64 = 12 << 10;

/// The same filter, with the fastest other axes among its first three. So a tile reads interleaved channels together,
/// and is filled by short lines or small images too.
fn with_three_axes(filter: &Filter) -> Filter {
    let mut filter = filter.clone();
    let count = filter.batch.len().min(3 - filter.axes.len());
    filter.axes.extend(filter.batch.drain(..count));
    filter.axes.sort_by_key(|axis| axis.output_stride);
    filter
}

/// A tile starts as a line for a warp, and doubles where the windows' overlap is the largest share.
fn tile_outputs(filter: &Filter, most_outputs: u64) -> Option<[u64; 3]> {
    let axes = three_axes(filter);
    let fits = |outputs| volume(tile::values(filter, outputs)) * key_bytes(filter) <= TILE_BYTES;
    let mut outputs = Some([axes[0].extent.min(32), 1, 1]).filter(|&outputs| fits(outputs))?;
    while volume(outputs) < most_outputs {
        let doubled = |i: usize| [0, 1, 2].map(|k| (outputs[k] << u32::from(k == i)).min(axes[k].extent));
        let open = (0..3).rev().filter(|&i| doubled(i) != outputs && fits(doubled(i)));
        let Some(i) = open.max_by_key(|&i| 1024 * (axes[i].reach.size - 1) / outputs[i]) else { break };
        outputs = doubled(i);
    }
    Some([0, 1, 2].map(|i| axes[i].extent.div_ceil(axes[i].extent.div_ceil(outputs[i]))))
}

pub const SMALL: Strategy<Filter> = Strategy {
    name: "small",
    preferred: |_, _| true,
    plan: |filter, cx, plan| {
        let serves = |size| filter.axes.len() <= 3 && size * key_bytes(filter) <= MOST_BYTES;
        let (_, variant) = SIZES.into_iter().find(|&(size, _)| filter.count <= size && serves(size))?;
        let tiled = with_three_axes(filter);
        // A small input takes small tiles, so that more of the card works on it.
        let share = filter.elements() / u64::from(8 * cx.gpu.sms);
        let outputs = tile_outputs(&tiled, share.max(SMALL_THREADS.into()))?;
        plan.add(|| {
            let values = tile::values(&tiled, outputs);
            let mut p = SmallFilterParams { tile: tile::parameters(&tiled, outputs), taps: [0; 32] };
            p.taps.iter_mut().zip(tiled.taps(&dense_pitches(values))).for_each(|(to, tap)| *to = tap as u32);
            let kernel = kernels::FILTER_SMALL.variant(&[variant, key_width(filter)]);
            let launch = Launch::new(kernel, tile_count(&tiled, outputs), SMALL_THREADS, &p);
            [launch.shared((volume(values) * key_bytes(filter)) as u32)]
        });
        locate(filter, cx, plan);
        Some(())
    },
};
