//! What the plans of top-k and the median family share: rows, their order, and groups that hold one on chip.

use super::{Gpu, Launch};
use crate::cuda::kernels::Kernel;
use crate::cuda::params::common::*;
use crate::problem::{DType, Dims, Rows};
use bytemuck::{Pod, Zeroable};

/// The kernels' name for a type's width.
pub fn width(dtype: DType) -> &'static str {
    ["8", "16", "32", "64"][dtype.size().ilog2() as usize]
}

/// Ascending order, of the values or their magnitudes.
pub fn ascending(dtype: DType, by_magnitude: bool) -> Order {
    let bits = 8 * dtype.size();
    let signs = (u64::MAX / (u64::MAX >> (64 - bits))) << (bits - 1);
    let float = |kind| (kind, if by_magnitude { signs } else { !signs }, signs);
    let (kind, if_negative, always) = match dtype {
        DType::F16 => float(KIND_F16),
        DType::BF16 => float(KIND_BF16),
        DType::F32 => float(KIND_F32),
        DType::F64 => float(KIND_F64),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => (KIND_INTEGER, 0, 0),
        _ if by_magnitude => (KIND_ABSOLUTE_INTEGER, 0, 0),
        _ => (KIND_INTEGER, 0, signs),
    };
    Order { if_negative, always, kind, by_magnitude: by_magnitude.into() }
}

fn layout(dims: &Dims, size: u64) -> Layout {
    let mut layout = Layout { dims: dims.len().max(1) as u64, ..Zeroable::zeroed() };
    for (i, dim) in dims.iter().rev().enumerate() {
        layout.extents[i] = dim.extent.into();
        layout.strides[i] = dim.stride * size as i64;
    }
    layout
}

pub fn input(rows: &Rows, order: Order) -> Input {
    Input {
        address: rows.address as u64,
        rows: rows.count(),
        n: rows.n(),
        lengths: 0,
        wide_lengths: 0,
        contiguous: rows.reduced.is_contiguous().into(),
        order,
        kept: layout(&rows.kept, rows.dtype.size()),
        reduced: layout(&rows.reduced, rows.dtype.size()),
    }
}

/// Whether neighbouring rows are closer in memory than a row's neighbouring elements.
pub fn lie_side_by_side(rows: &Rows) -> bool {
    rows.count() > 1
        && rows.reduced.len() == 1
        && rows.kept.innermost().stride.abs() < rows.reduced.innermost().stride.abs()
}

/// Groups that each hold a row's keys in shared memory.
#[derive(Clone, Copy)]
pub struct OnChip {
    pub grouping: Grouping,
    rows_per_block: u32,
}

impl OnChip {
    /// A group needs room for `keys`, at most `per_thread` to a thread, and `extra_bytes`. With `whole_rows`, the keys are the row itself.
    pub fn new(
        rows: &Rows,
        gpu: &Gpu,
        keys: u64,
        per_thread: u64,
        extra_bytes: u64,
        whole_rows: bool,
    ) -> Option<Self> {
        let size = rows.dtype.size();
        let key_bytes = (keys * size).next_multiple_of(16);
        let fit = |threads: u64, rows_per_block: u64, side_by_side: bool| {
            let scratch = u64::from(SCRATCH_HEADER_BYTES)
                + threads / 32 * u64::from(SCRATCH_WARP_BYTES)
                + (8 * threads).min(MOST_BINS.into()) * 4
                + threads * u64::from(LIST_BYTES_PER_THREAD);
            // Whole lines suit asynchronous copies. An odd number of packets puts side-by-side rows in different banks.
            let bytes =
                (key_bytes + scratch + extra_bytes).next_multiple_of(128) + if side_by_side { 16 } else { 0 };
            let fits = bytes * rows_per_block <= gpu.shared_bytes.into() && keys <= threads * per_thread;
            let grouping = Grouping {
                threads: threads as u32,
                bytes: bytes as u32,
                key_bytes: key_bytes as u32,
                side_by_side: side_by_side.into(),
            };
            fits.then_some(Self { grouping, rows_per_block: rows_per_block as u32 })
        };
        if whole_rows && lie_side_by_side(rows) {
            // Enough rows to use whole sectors, if they fit.
            let together = [32, 16, 8, 4].into_iter().filter(|count| count * size <= 32);
            if let Some(found) = together.into_iter().find_map(|count| fit(32, count, true)) {
                return Some(found);
            }
        }
        // Many keys to a thread repay its share of the barriers and scans. With too few rows to fill the GPU,
        // more threads shorten the wait instead.
        let needed = keys.div_ceil(per_thread).next_power_of_two();
        let to_fill = (u64::from(gpu.sms) * 1024 / rows.count()).min(keys / 12).max(1);
        let threads = needed.max(1 << to_fill.ilog2()).clamp(32, 1024);
        let mut fewer =
            std::iter::successors(Some(threads), |threads| (*threads > 32).then_some(threads / 2));
        fewer.find_map(|threads| {
            if threads == 32 { fit(32, 4, false) } else { None }.or_else(|| fit(threads, 1, false))
        })
    }

    /// The rows that a GPU works on at once. The kernels have registers for 1,024 threads on an SM.
    pub fn rows_at_once(&self, gpu: &Gpu) -> u64 {
        u64::from(gpu.sms * (1024 / self.grouping.threads).min(gpu.shared_bytes / self.grouping.bytes))
    }

    pub fn launch(&self, kernel: Kernel, rows: &Rows, parameters: &impl Pod) -> Launch {
        let Self { grouping, rows_per_block } = *self;
        let blocks = rows.count().div_ceil(rows_per_block.into());
        Launch::new(kernel, blocks, grouping.threads * rows_per_block, parameters)
            .shared(grouping.bytes * rows_per_block)
    }
}
