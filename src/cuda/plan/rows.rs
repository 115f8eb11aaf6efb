//! What the plans of top-k and the median family share: rows and their order.

use crate::cuda::params::common::*;
use crate::problem::{DType, Dims, Rows};
use bytemuck::Zeroable;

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
pub fn are_interleaved(rows: &Rows) -> bool {
    rows.count() > 1
        && rows.reduced.len() == 1
        && rows.kept.innermost().stride.abs() < rows.reduced.innermost().stride.abs()
}
