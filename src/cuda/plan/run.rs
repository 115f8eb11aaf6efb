//! The keys that a thread holds in its registers.

use crate::cuda::params::common::*;
use crate::problem::DType;

#[derive(Clone, Copy)]
pub struct Run {
    pub name: &'static str,
    pub packets: u64,
    pub keys: u64,
    pub bins: u64,
}

impl Run {
    fn new(name: &'static str, dtype: DType, packets: u64, bins: u32) -> Self {
        Self { name, packets, keys: packets * 16 / dtype.size(), bins: bins.into() }
    }

    pub fn long(dtype: DType) -> Self {
        Self::new("long_", dtype, (2 * dtype.size()).min(8), LONG_RUN_BINS)
    }

    pub fn short(dtype: DType) -> Self {
        Self::new("short_", dtype, if dtype.size() < 4 { 1 } else { 2 }, SHORT_RUN_BINS)
    }

    pub fn threads(&self, keys: u64) -> u64 {
        keys.div_ceil(self.keys).next_power_of_two().max(32)
    }

    pub fn histogram_bytes(&self, threads: u64) -> u64 {
        threads * self.bins * 4
            + u64::from(SCRATCH_HEADER_BYTES)
            + threads / 32 * u64::from(SCRATCH_WARP_BYTES)
    }
}
