//! The weights of a quantile's input.

use super::call::Call;
use super::descriptor;
use super::select::ferrostat_quantile_desc;
use super::types::dtype;
use crate::error::Result;
use crate::problem::Access::Read;
use crate::problem::{Dim, Interpolation, MAX_DIMS, Problem, Rows, Select, Shape, Target, Weights};
use std::cmp::Reverse;
use std::ffi::c_void;

/// Checks the descriptor's weights, if it has any, and gives them to its call, which has passed the other checks.
/// `input` is `None` for a workspace query.
///
/// # Safety
/// The descriptor's arrays are null, or have a value for each dimension.
pub(super) unsafe fn add(
    desc: &ferrostat_quantile_desc,
    input: Option<*const c_void>,
    call: &mut Call,
) -> Result<()> {
    if desc.reserved != 0 {
        return Err(error!(Unsupported, "reserved is {}; zero it, or upgrade ferrostat", desc.reserved));
    }
    if desc.input_weights.is_null() && desc.input_weight_dtype == 0 {
        return Ok(());
    }
    let input = input.filter(|_| !call.problem.is_empty());
    let Problem::Select(Select { rows, target: Target::Quantiles(quantiles), .. }) = &mut call.problem else {
        unreachable!("a quantile's descriptor gives quantiles");
    };
    let weight_dtype = dtype("input_weight_dtype", desc.input_weight_dtype)?;
    require!(
        quantiles.interpolation == Interpolation::InvertedCdf,
        "interpolation is {}; input_weights need FERROSTAT_INTERPOLATION_INVERTED_CDF",
        desc.interpolation
    );
    require!(quantiles.neighbours.is_none(), "neighbours and input_weights are both given; leave one out");
    // SAFETY: passed on from the caller.
    let (shape, strides, weight_strides) = unsafe {
        let shape = descriptor::shape(desc.ndim, desc.shape)?;
        let strides = descriptor::strides("strides", &shape, desc.strides)?;
        (shape, strides, descriptor::strides("input_weight_strides", &shape, desc.input_weight_strides)?)
    };
    let axes = if desc.axes == 0 { u32::MAX } else { desc.axes as u32 };
    let in_step = |dtype, own| Rows {
        reduced: reduced_dims(&shape, own, &strides, axes).collect(),
        ..Rows::new(dtype, &shape, own, axes)
    };
    let mut weights = in_step(weight_dtype, &weight_strides);
    *rows = in_step(rows.dtype, &strides);
    if let Some(input) = input {
        let (size, view) = (weight_dtype.size(), (&shape, &weight_strides));
        weights.address = call.placement.tensor("input_weights", desc.input_weights, size, view, Read)?;
        rows.address = input.expose_provenance();
    }
    quantiles.weights = Some(Box::new(Weights { rows: weights }));
    Ok(())
}

/// The reduced dimensions of a tensor, in the order in which the input's lie in memory.
fn reduced_dims(
    shape: &Shape,
    strides: &[i64; MAX_DIMS],
    input_strides: &[i64; MAX_DIMS],
    axes: u32,
) -> impl Iterator<Item = Dim> {
    let mut order: Vec<_> = (0..shape.extents().len()).filter(|axis| axes >> axis & 1 == 1).collect();
    order.sort_by_key(|&axis| Reverse(input_strides[axis].unsigned_abs()));
    order.into_iter().map(|axis| Dim { extent: shape.extents()[axis], stride: strides[axis] })
}
