//! A cluster of blocks for each row.

use crate::cuda::kernels;
use crate::cuda::params::common::{Input, MOST_CLUSTER_BLOCKS, Sharing};
use crate::cuda::params::topk::*;
use crate::cuda::plan::run::Run;
use crate::cuda::plan::{Gpu, Launch, MAX_BLOCKS, Schedule, rows};
use crate::problem::TopK;
use bytemuck::Zeroable;

const MOST_BLOCKS: u64 = MOST_CLUSTER_BLOCKS as u64;

pub struct Cluster {
    blocks: u64,
    threads: u64,
    stretch: u64,
    shared_bytes: u64,
}

impl Cluster {
    pub fn new(problem: &TopK, gpu: &Gpu) -> Option<Self> {
        let (rows, n, run) = (problem.rows.count(), problem.rows.n(), Run::long(problem.rows.dtype));
        if !gpu.clusters || rows > MAX_BLOCKS / MOST_BLOCKS || rows::are_interleaved(&problem.rows) {
            return None;
        }
        // A few rows spread over as many SMs as they can. For more, two blocks to an SM do the most work.
        let least = if rows <= 16 { LEAST_CLUSTER_THREADS.into() } else { 512 };
        let threads = n.div_ceil(MOST_BLOCKS * run.keys).next_power_of_two().max(least);
        let blocks = n.div_ceil(threads * run.keys);
        let stretch = n.div_ceil(blocks).next_multiple_of(128);
        // After the histogram: two rounds' running totals, and the chosen positions, all of 16 bits.
        let bins = threads * run.bins;
        let lists = 2 * (2 * (bins + bins / 32) + problem.k.min(stretch));
        let shared_bytes = threads * run.packets * 16 + run.histogram_bytes(threads) + lists;
        (threads <= 1024 && shared_bytes <= gpu.shared_bytes.into()).then_some(Self {
            blocks,
            threads,
            stretch,
            shared_bytes,
        })
    }

    /// An SM has registers for 1,024 of their threads.
    pub fn all_run_at_once(&self, problem: &TopK, gpu: &Gpu) -> bool {
        problem.rows.count() * self.blocks * self.threads <= 1024 * u64::from(gpu.sms)
    }

    pub fn launch(&self, problem: &TopK, input: Input, results: Results, entries: Entries) -> Launch {
        let sharing =
            Sharing { blocks: self.blocks.into(), stretch: self.stretch as u32, ..Zeroable::zeroed() };
        let p = TogetherParams { input, results, entries, sharing };
        let kernel = kernels::TOPK_CLUSTER.variant(&[rows::width(problem.rows.dtype)]);
        let launch = Launch::new(kernel, input.rows * self.blocks, self.threads as u32, &p)
            .shared(self.shared_bytes as u32);
        Launch { schedule: Schedule::Cluster(self.blocks as u32), ..launch }
    }
}
