//! A thread for each output.

use super::{key_width, upload, windows, words_of_bits};
use crate::cuda::kernels;
use crate::cuda::params::filter::*;
use crate::cuda::plan::Launch;
use crate::cuda::plan::strategy::{Plan, Strategy};
use crate::problem::{Filter, dense_pitches};
use bytemuck::Zeroable;

pub const SORT: Strategy<Filter> = Strategy {
    name: "registers",
    preferred: |_, _| true,
    plan: |filter, _, plan| {
        if filter.count > MOST_LISTED_TAPS.into() || filter.min_count.is_some() {
            return None;
        }
        plan.add(|| {
            let mut p = parameters(filter, 0);
            let numbers = dense_pitches(filter.axes.iter().map(|axis| axis.reach.size));
            let strides: Vec<_> = p.windows.axes.iter().map(|axis| axis.stride).collect();
            let befores = p.windows.axes.iter().map(|axis| axis.stride.wrapping_mul(axis.before.into()));
            let own = befores.fold(0, i64::wrapping_add);
            for (i, (number, offset)) in filter.taps(&numbers).zip(filter.taps(&strides)).enumerate() {
                (p.taps[i], p.offsets[i]) = (number as u32, offset.wrapping_sub(own));
            }
            [launch(filter, "sort_", &p)]
        });
        locate(filter, plan);
        Some(())
    },
};

pub const SEARCH: Strategy<Filter> = Strategy {
    name: "search",
    preferred: |_, _| true,
    plan: |filter, _, plan| {
        if filter.min_count.is_some() {
            return None;
        }
        let footprint = upload_footprint(filter, plan);
        plan.add(|| [launch(filter, "search_", &parameters(filter, footprint))]);
        locate_with(filter, footprint, plan);
        Some(())
    },
};

fn parameters(filter: &Filter, footprint: u64) -> DirectFilterParams {
    DirectFilterParams {
        windows: windows(filter),
        footprint,
        indices: filter.indices as u64,
        ..Zeroable::zeroed()
    }
}

fn launch(filter: &Filter, variant: &str, p: &DirectFilterParams) -> Launch {
    let kernel = kernels::FILTER_DIRECT.variant(&[variant, key_width(filter)]);
    Launch::new(kernel, filter.elements().div_ceil(DIRECT_THREADS.into()), DIRECT_THREADS, p)
}

fn upload_footprint(filter: &Filter, plan: &mut Plan) -> u64 {
    let Some(marks) = &filter.footprint else { return 0 };
    let address = plan.arena.take(4 * marks.len().div_ceil(32) as u64);
    let ones = (0..).zip(marks).filter_map(|(bit, &mark)| mark.then_some(bit));
    plan.add(|| upload(address, &words_of_bits(marks.len() as u64, ones)));
    address
}

fn locate_with(filter: &Filter, footprint: u64, plan: &mut Plan) {
    if filter.indices != 0 {
        plan.add(|| [launch(filter, "locate_", &parameters(filter, footprint))]);
    }
}

/// Finds the indices of the results by reading each window again.
pub fn locate(filter: &Filter, plan: &mut Plan) {
    if filter.indices != 0 {
        locate_with(filter, upload_footprint(filter, plan), plan);
    }
}
