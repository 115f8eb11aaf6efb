//! Pure functions from a problem and a GPU's traits to launches.

use super::kernels::Kernel;
use crate::problem::Problem;

/// What a plan may know of a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    pub sms: u32,
    /// The most shared memory that one block can have.
    pub shared_bytes: u32,
    pub l2_bytes: u64,
    pub cooperative: bool,
    pub early_launch: bool,
}

impl Gpu {
    /// What every GPU can do. The counts are those of a large one: a smaller one runs the blocks in turn.
    pub const PORTABLE: Self =
        Self { sms: 128, shared_bytes: 48 << 10, l2_bytes: 0, cooperative: false, early_launch: false };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    Plain,
    /// All blocks run at once, and so may wait for each other.
    Cooperative,
    /// May start before the previous launch ends. The kernel waits for it before it touches memory.
    Early,
}

pub struct Launch {
    pub kernel: Kernel,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub schedule: Schedule,
    pub parameters: Vec<u8>,
}

pub fn workspace_size(_problem: &Problem) -> u64 {
    0
}

pub fn plan(_problem: &Problem, _gpu: &Gpu, _workspace: usize) -> Vec<Launch> {
    Vec::new()
}
