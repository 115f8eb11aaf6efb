//! Rows that a block sorts in shared memory, for top-k and for quantiles.

use super::{Gpu, Launch};
use crate::cuda::kernels::Kernel;
use crate::cuda::params::sort::SORT_DIGITS;
use bytemuck::Pod;

/// A block takes short rows until it has so many keys. More would leave an SM too few blocks.
const BLOCK_KEYS: u64 = 4096;
/// Up to so many keys for each thread repay a warp's counters.
const KEYS_PER_THREAD: u64 = 16;
/// The kernels' static shared memory, rounded up.
const STATIC_BYTES: u64 = 1024;

/// The shared memory of a pass's counters.
pub fn counter_bytes(threads: u64) -> u64 {
    threads / 32 * u64::from(SORT_DIGITS) * 4
}

#[derive(Clone, Copy)]
pub struct BlockSort {
    /// The places for each row, and a block's rows.
    pub pitch: u64,
    pub block_rows: u64,
    rows: u64,
    threads: u64,
    shared_bytes: u64,
}

impl BlockSort {
    /// For rows of `n` keys of `size` bytes, unless one does not fit.
    pub fn new(rows: u64, n: u64, size: u64, interleaved: bool, gpu: &Gpu) -> Option<Self> {
        // Positions have 16 bits.
        if n >= 1 << 16 {
            return None;
        }
        let sms = u64::from(gpu.sms);
        let block_keys = BLOCK_KEYS * if interleaved { 2 } else { 1 };
        let block_keys = block_keys.min(u64::from(gpu.shared_bytes) / 2 / (size + 4));
        // The last pass sorts by row, so a row's number is one digit.
        let block_rows = (block_keys / (n | 1)).min(rows.div_ceil(sms)).clamp(1, SORT_DIGITS.into());
        // An odd pitch puts the rows in different banks.
        let pitch = if block_rows > 1 { n | 1 } else { n };
        let keys = block_rows * pitch;
        // With too few rows to fill the GPU, more threads shorten the wait.
        let each = if rows.div_ceil(block_rows) <= sms { 4 } else { KEYS_PER_THREAD };
        let wanted = keys.div_ceil(each).next_power_of_two().max(SORT_DIGITS.into());
        [1024, 512, 256].into_iter().filter(|&threads| threads <= wanted).find_map(|threads| {
            let shared_bytes = counter_bytes(threads) + keys.next_multiple_of(2) * (size + 4);
            let fits = shared_bytes + STATIC_BYTES <= gpu.shared_bytes.into();
            fits.then_some(Self { pitch, block_rows, rows, threads, shared_bytes })
        })
    }

    pub fn launch(&self, kernel: Kernel, parameters: &impl Pod) -> Launch {
        Launch::new(kernel, self.rows.div_ceil(self.block_rows), self.threads as u32, parameters)
            .shared(self.shared_bytes as u32)
    }
}
