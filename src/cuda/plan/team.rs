//! What the plans share whose blocks answer a roll call and then work together.

use super::Launch;
use crate::cuda::kernels;
use crate::cuda::params::team::*;
use crate::problem::Rows;

/// A poll takes about as long as memory takes for 2 MB. Absent blocks get a quarter of the time that they would save.
const BYTES_PER_POLL: u64 = 8 << 20;

/// So many blocks, or as many as can answer one roll call.
pub fn members(blocks: u64) -> u64 {
    blocks.min(MOST_MEMBERS.into())
}

/// Of a roll call whose blocks then read these rows.
pub fn patience(rows: &Rows) -> u32 {
    let bytes = rows.count() * rows.n() * rows.dtype.size();
    (bytes / (BYTES_PER_POLL / u64::from(PATIENCE_PER_POLL))).min(1 << 31) as u32
}

/// The launch that clears `count` stripes of so many bytes.
pub fn clear(address: u64, pitch: u64, count: u64, bytes: u64) -> Launch {
    let packets = bytes.div_ceil(16);
    let blocks = packets.div_ceil(2 * u64::from(CLEAR_THREADS));
    let p = Stripes { address, pitch, blocks: blocks.into(), packets: packets as u32, unused: 0 };
    Launch::new(kernels::COMMON_CLEAR.variant(&["stripes"]), count * blocks, CLEAR_THREADS, &p)
}
