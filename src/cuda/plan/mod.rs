//! Pure functions from a problem and a GPU's traits to launches.

mod batchnorm;
mod bracket;
mod digits;
mod filter;
mod merge;
mod onchip;
mod radix;
mod ranks;
mod rows;
mod run;
mod segment;
mod select;
mod sort;
mod spread;
mod strategy;
mod team;
mod topk;
mod tuning;
mod weighted;

use super::kernels::Kernel;
use crate::error::Result;
use crate::problem::Problem;
use bytemuck::Pod;
pub use radix::{LONGEST_ROW_WITH_NEIGHBOURS, MOST_VALUES_WITH_NEIGHBOURS};
pub use strategy::Workspace;
use strategy::{Context, Plan, Strategy};

/// A kernel loops over its work, so a grid need be no larger. The few that do not are planned only within it.
const MAX_BLOCKS: u64 = 1 << 30;
/// A cache line.
const ALIGNMENT: u64 = 128;

/// What a plan may know of a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    pub sms: u32,
    /// The most shared memory that one block can have.
    pub shared_bytes: u32,
    pub l2_bytes: u64,
    /// Whether `sms` is the card's own count, so that a plan can rely on holding data in all of them.
    pub knows_sms: bool,
    pub early_launch: bool,
    pub clusters: bool,
    /// Float64 runs at half the rate of float32, not a small fraction of it.
    pub fast_doubles: bool,
}

impl Gpu {
    /// What every GPU can do. The counts are those of a large one: a smaller one runs the blocks in turn.
    pub const PORTABLE: Self = Self {
        sms: 128,
        shared_bytes: 48 << 10,
        l2_bytes: 0,
        knows_sms: false,
        early_launch: false,
        clusters: false,
        fast_doubles: false,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    Plain,
    /// May start before the previous launch ends. The kernel waits for it before it writes, or reads its results.
    Early,
    /// So many neighbouring blocks run at once, and may read each other's shared memory.
    Cluster(u32),
}

pub struct Launch {
    pub kernel: Kernel,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub schedule: Schedule,
    pub parameters: Vec<u8>,
}

impl Launch {
    fn new(kernel: Kernel, blocks: u64, threads: u32, parameters: &impl Pod) -> Self {
        Self {
            kernel,
            blocks: blocks.clamp(1, MAX_BLOCKS) as u32,
            threads,
            shared_bytes: 0,
            schedule: Schedule::Plain,
            parameters: bytemuck::bytes_of(parameters).to_vec(),
        }
    }

    fn shared(self, bytes: u32) -> Self {
        Self { shared_bytes: bytes, ..self }
    }
}

/// Hands out aligned pieces of the workspace.
struct Arena {
    start: u64,
    next: u64,
}

impl Arena {
    fn at(address: u64) -> Self {
        let start = address.next_multiple_of(ALIGNMENT);
        Self { start, next: start }
    }

    fn take(&mut self, bytes: u64) -> u64 {
        let start = self.next.next_multiple_of(ALIGNMENT);
        self.next = start + bytes;
        start
    }

    /// The size of a workspace, at any alignment, that holds the pieces so far.
    fn bytes(&self) -> u64 {
        if self.next == self.start { 0 } else { self.next - self.start + ALIGNMENT - 1 }
    }

    fn measure<T>(layout: impl FnOnce(&mut Self) -> T) -> u64 {
        let mut arena = Self::at(0);
        layout(&mut arena);
        arena.bytes()
    }
}

/// Enough for a plan on any GPU. With `forced`, only the strategy of that name is planned.
pub fn workspace_size(problem: &Problem, forced: Option<&str>) -> u64 {
    match problem {
        Problem::BatchNorm(problem) => batchnorm::workspace_size(problem, forced),
        Problem::Filter(problem) => filter::workspace_size(problem, forced),
        Problem::Segments(problem) => segment::workspace_size(problem, forced),
        Problem::Select(problem) => select::workspace_size(problem, forced),
        Problem::TopK(problem) => topk::workspace_size(problem, forced),
    }
}

#[cfg(test)]
pub fn strategy_names(problem: &Problem) -> Vec<&'static str> {
    fn names<P>(table: &[Strategy<P>]) -> Vec<&'static str> {
        table.iter().map(|strategy| strategy.name).collect()
    }
    match problem {
        Problem::BatchNorm(_) => names(batchnorm::STRATEGIES),
        Problem::Filter(_) => names(filter::STRATEGIES),
        Problem::Segments(_) => names(segment::STRATEGIES),
        Problem::Select(problem) => names(select::strategies(problem)),
        Problem::TopK(_) => names(topk::STRATEGIES),
    }
}

pub fn plan(problem: &Problem, gpu: &Gpu, forced: Option<&str>, workspace: Workspace) -> Result<Vec<Launch>> {
    let mut launches = match problem {
        Problem::BatchNorm(problem) => {
            strategy::launches(batchnorm::STRATEGIES, problem, gpu, forced, workspace)
        }
        Problem::Filter(problem) => strategy::launches(filter::STRATEGIES, problem, gpu, forced, workspace),
        Problem::Segments(problem) => {
            strategy::launches(segment::STRATEGIES, problem, gpu, forced, workspace)
        }
        Problem::Select(problem) => {
            strategy::launches(select::strategies(problem), problem, gpu, forced, workspace)
        }
        Problem::TopK(problem) => strategy::launches(topk::STRATEGIES, problem, gpu, forced, workspace),
    }?;
    for launch in launches.iter_mut().skip(1).filter(|launch| launch.schedule == Schedule::Plain) {
        launch.schedule = if gpu.early_launch { Schedule::Early } else { Schedule::Plain };
    }
    Ok(launches)
}
