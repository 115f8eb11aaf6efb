use super::common::SmallDivisor;
use bytemuck::{Pod, Zeroable};

pub const CLEAR_THREADS: u32 = 256;

/// Memory that a launch expects to be zero: equal stretches of whole packets.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Stripes {
    pub address: u64,
    /// Bytes from one to the next.
    pub pitch: u64,
    /// Of each.
    pub blocks: SmallDivisor,
    pub packets: u32,
    pub unused: u32,
}

/// The most blocks that answer one roll call.
pub const MOST_MEMBERS: u32 = 511;
/// The patience with which a roll call waits one more poll for as many blocks again as it has.
pub const PATIENCE_PER_POLL: u32 = 256;
