//! Ranks in rows that fit in shared memory.

use super::{Gpu, Launch, Schedule, rows};
use crate::cuda::kernels;
use crate::cuda::params::common::*;
use crate::cuda::params::select::{SelectParams, Targets};
use crate::problem::Rows;

/// More would leave an SM too few warps, and fewer would not repay a warp's share of the scans.
const KEYS_PER_THREAD: u64 = 64;

/// Groups that each hold a row's keys in shared memory.
#[derive(Clone, Copy)]
pub struct OnChip {
    grouping: Grouping,
    rows_per_block: u32,
}

impl OnChip {
    pub fn new(rows: &Rows, gpu: &Gpu) -> Option<Self> {
        let (keys, size) = (rows.n(), rows.dtype.size());
        let key_bytes = (keys * size).next_multiple_of(16);
        if key_bytes > gpu.shared_bytes.into() {
            return None;
        }
        let fit = |threads: u64, rows_per_block: u64, interleaved: bool| {
            let scratch = u64::from(SCRATCH_HEADER_BYTES)
                + threads / 32 * u64::from(SCRATCH_WARP_BYTES)
                + (8 * threads).min(MOST_BINS.into()) * 4
                + threads * u64::from(LIST_BYTES_PER_THREAD);
            // Whole lines suit asynchronous copies. An odd number of packets puts interleaved rows in different banks.
            let bytes = (key_bytes + scratch).next_multiple_of(128) + if interleaved { 16 } else { 0 };
            let fits = bytes * rows_per_block <= gpu.shared_bytes.into() && keys <= threads * KEYS_PER_THREAD;
            let grouping = Grouping {
                threads: threads as u32,
                bytes: bytes as u32,
                key_bytes: key_bytes as u32,
                interleaved: if interleaved { LOADED_BY_BLOCK } else { 0 },
            };
            fits.then_some(Self { grouping, rows_per_block: rows_per_block as u32 })
        };
        let are_interleaved = rows::are_interleaved(rows);
        // A warp for each row is faster, as long as it can hold one.
        let by_cluster = are_interleaved && gpu.clusters && keys > 32 * KEYS_PER_THREAD;
        if are_interleaved && !by_cluster {
            // Enough rows to use whole sectors, if they fit.
            let together = [32, 16, 8, 4].into_iter().filter(|count| count * size <= 32);
            if let Some(found) = together.into_iter().find_map(|count| fit(32, count, true)) {
                return Some(found);
            }
        }
        // Many keys to a thread repay its share of the barriers and scans. With too few rows to fill the GPU,
        // more threads shorten the wait instead.
        let needed = keys.div_ceil(KEYS_PER_THREAD).next_power_of_two();
        let to_fill = (u64::from(gpu.sms) * 1024 / rows.count()).min(keys / 12).max(1);
        let threads = needed.max(1 << to_fill.ilog2()).clamp(32, 1024);
        let mut fewer =
            std::iter::successors(Some(threads), |threads| (*threads > 32).then_some(threads / 2));
        let mut chip = fewer.find_map(|threads| {
            if threads == 32 && !by_cluster { fit(32, 4, false) } else { None }
                .or_else(|| fit(threads, 1, false))
        })?;
        if by_cluster {
            chip.grouping.interleaved = LOADED_BY_CLUSTER;
        }
        Some(chip)
    }

    pub fn launch(&self, rows: &Rows, gpu: &Gpu, input: Input, targets: Targets) -> Launch {
        let Self { grouping, rows_per_block } = *self;
        let (together, schedule) = match grouping.interleaved {
            LOADED_BY_CLUSTER => (MOST_CLUSTER_BLOCKS, Schedule::Cluster(MOST_CLUSTER_BLOCKS)),
            _ => (1, Schedule::Plain),
        };
        let blocks = rows.count().div_ceil(rows_per_block.into()).next_multiple_of(together.into());
        // SMs that would be idle take some of the targets.
        let copies =
            if together > 1 { 1 } else { (u64::from(gpu.sms) / blocks).clamp(1, targets.count.into()) };
        let p = SelectParams { input, targets, grouping, copies: copies.into() };
        let variant = if targets.count > 1 { "several_" } else { "one_" };
        let kernel = kernels::SELECT_HISTOGRAM.variant(&[variant, rows::width(rows.dtype)]);
        let launch = Launch::new(kernel, blocks * copies, grouping.threads * rows_per_block, &p);
        Launch { schedule, ..launch.shared(grouping.bytes * rows_per_block) }
    }
}
