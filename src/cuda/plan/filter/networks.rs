//! Medians of small boxes, by the networks that src/network/sources.rs lists.

use super::{locate, three_axes, tile_count, tiles_along, windows};
use crate::cuda::kernels;
use crate::cuda::params::filter::*;
use crate::cuda::plan::strategy::Strategy;
use crate::cuda::plan::{Launch, MAX_BLOCKS, rows};
use crate::problem::Filter;

/// A network gives one fixed rank of a whole box.
fn is_plain_box(filter: &Filter) -> bool {
    filter.footprint.is_none() && !filter.skips_nan && filter.min_count.is_none()
}

fn quad_alignment(filter: &Filter) -> u64 {
    (4 * filter.dtype.size()).min(16)
}

/// Whether every line of the output starts an aligned piece of four elements.
fn stores_quads(filter: &Filter) -> bool {
    let (axis, alignment) = (filter.axes[0], quad_alignment(filter));
    let lines_align =
        axis.extent == filter.elements() || (axis.extent * filter.dtype.size()).is_multiple_of(alignment);
    axis.output_stride == 1 && lines_align && (filter.output as u64).is_multiple_of(alignment)
}

/// The same of the input, where a tile starts.
fn loads_quads(filter: &Filter) -> bool {
    let (axis, alignment) = (filter.axes[0], quad_alignment(filter));
    let mut others = filter.axes[1..].iter().chain(&filter.batch);
    axis.stride == 1
        && axis.reach.before == axis.reach.size / 2
        && (filter.input as u64).is_multiple_of(alignment)
        && others.all(|other| (other.stride.unsigned_abs() * filter.dtype.size()).is_multiple_of(alignment))
}

/// A kernel of network.cu.
struct Tiled {
    variant: [&'static str; 2],
    /// In a block's tile.
    outputs: [u64; 3],
}

impl Tiled {
    fn new(filter: &Filter) -> Option<Self> {
        if !is_plain_box(filter) || filter.axes.len() > 3 || filter.rank != filter.count / 2 {
            return None;
        }
        let size = filter.dtype.size();
        let (window, mut outputs) = match three_axes(filter).map(|axis| axis.reach.size) {
            [3, 3, 1] => ("3_", [128, if size <= 4 { 32 } else { 16 }, 1]),
            [5, 5, 1] => ("5_", [128, if size <= 4 { 32 } else { 16 }, 1]),
            [7, 7, 1] if size <= 4 => ("7_", [128, 16, 1]),
            [9, 9, 1] if size <= 4 => ("9_", [128, 16, 1]),
            [11, 11, 1] if size == 4 => ("11_", [128, 16, 1]),
            [3, 3, 3] if size <= 4 => ("cube_", [128, 8, 4]),
            _ => return None,
        };
        let width = if size <= 2 { "pairs" } else { rows::width(filter.dtype) };
        outputs[1] *= if size <= 2 { 2 } else { 1 };
        (tile_count(filter, outputs) <= MAX_BLOCKS).then_some(Self { variant: [window, width], outputs })
    }
}

pub const NETWORK: Strategy<Filter> = Strategy {
    name: "network",
    preferred: |filter, cx| {
        let room = |tiled: Tiled| tile_count(filter, tiled.outputs) * tiled.outputs.iter().product::<u64>();
        Tiled::new(filter)
            .is_some_and(|tiled| room(tiled) <= cx.tuning.filter.network_max_spread * filter.elements())
    },
    plan: |filter, cx, plan| {
        let Tiled { variant, outputs } = Tiled::new(filter)?;
        plan.add(|| {
            let p = NetworkFilterParams {
                windows: windows(filter),
                tiles: tiles_along(filter, outputs).map(Into::into),
                loads_quads: loads_quads(filter).into(),
                stores_quads: stores_quads(filter).into(),
            };
            [Launch::new(
                kernels::FILTER_NETWORK.variant(&variant),
                tile_count(filter, outputs),
                NETWORK_FILTER_THREADS,
                &p,
            )]
        });
        locate(filter, cx, plan);
        Some(())
    },
};

/// The networks of lines.cu.
const LINE_SIZES: [(u64, &str); 5] = [(3, "3_"), (5, "5_"), (7, "7_"), (15, "15_"), (31, "31_")];

pub const LINES: Strategy<Filter> = Strategy {
    name: "lines",
    preferred: |_, _| true,
    plan: |filter, cx, plan| {
        let [axis] = filter.axes[..] else { return None };
        // A filled-up window must have the rank in its middle.
        let farther_side = filter.rank.max(filter.count - 1 - filter.rank);
        let can_be_filled = filter.count >= LINE_GROUP.into();
        let serves = |size: u64| farther_side <= size / 2 && (size == filter.count || can_be_filled);
        let (_, variant) = LINE_SIZES.into_iter().find(|&(size, _)| serves(size))?;
        let line_groups = axis.extent.div_ceil(LINE_GROUP.into());
        let groups = line_groups * filter.images();
        let blocks = groups.div_ceil(LINE_THREADS.into());
        let stride_fits = i32::try_from(axis.stride * filter.dtype.size() as i64).is_ok();
        if !is_plain_box(filter) || !stride_fits || blocks > MAX_BLOCKS {
            return None;
        }
        plan.add(|| {
            let p = LineFilterParams {
                windows: windows(filter),
                line_groups: line_groups.into(),
                groups,
                loads_quads: loads_quads(filter).into(),
                stores_quads: stores_quads(filter).into(),
            };
            [Launch::new(
                kernels::FILTER_LINES.variant(&[variant, rows::width(filter.dtype)]),
                blocks,
                LINE_THREADS,
                &p,
            )]
        });
        locate(filter, cx, plan);
        Some(())
    },
};
