//! Top-k and the median family on tensors.

use super::call::{describe, run};
use super::exception::Outcome;
use super::tensor::{Device, F32, F64, I32, I64, Scalar, Tensor};
use crate::abi::select::*;
use crate::abi::topk::*;
use crate::abi::types::*;
use crate::problem::MAX_DIMS;
use std::ffi::c_void;
use std::ptr::{null, null_mut};

/// Flags of our top-k operator, beside the C ABI's. Such a result is empty.
const WITHOUT_VALUES: u32 = 1 << 30;
const WITHOUT_INDICES: u32 = 1 << 29;
/// Up to this row length PyTorch has a quantile, whose position a float32 input rounds to float32.
pub const LONGEST_STOCK_ROW: i64 = 1 << 24;

/// An input, and the axis along which its rows lie. Without one, all its values are one row.
pub struct Rows {
    input: Tensor,
    axis: Option<usize>,
}

impl Rows {
    pub fn new(name: &str, input: Tensor, dim: Option<i64>) -> Outcome<Self> {
        let ndim = input.ndim().max(1) as i64;
        if let Some(dim) = dim {
            ensure!(
                (-ndim..ndim).contains(&dim),
                Index,
                "Dimension out of range (expected to be in range of [{}, {}], but got {dim})",
                -ndim,
                ndim - 1
            );
        }
        let dtype = input.dtype;
        ensure!(dtype.code != 0, NotImplemented, "{name}() takes real floats and integers, not {dtype}");
        let axis = dim.filter(|_| input.ndim() > 0).map(|dim| dim.rem_euclid(ndim) as usize);
        Ok(Self { input, axis })
    }

    pub fn length(&self) -> i64 {
        self.axis.map_or(self.input.numel(), |axis| self.input.shape()[axis])
    }

    /// The input's shape with this extent in place of the rows', or without their dimensions.
    fn shape_with(&self, extent: Option<i64>) -> Vec<i64> {
        let dims = self.input.shape().iter().enumerate();
        dims.filter_map(
            |(dim, &own)| if self.axis.is_none_or(|axis| axis == dim) { extent } else { Some(own) },
        )
        .collect()
    }

    /// The same rows in no more dimensions than the library takes.
    fn within_limits(self) -> Outcome<Self> {
        if self.input.ndim() <= MAX_DIMS {
            return Ok(self);
        }
        let (shape, dtype) = (self.input.shape(), self.input.dtype);
        let (outer, inner) = match self.axis {
            Some(axis) => (shape[..axis].iter().product(), shape[axis + 1..].iter().product()),
            None => (1, 1),
        };
        let shape = [outer, self.length(), inner];
        Ok(Self { input: self.input.packed("input", dtype)?.reinterpreted(&shape)?, axis: Some(1) })
    }

    fn axes(&self) -> u64 {
        self.axis.map_or(0, |axis| 1 << axis)
    }
}

pub fn topk(input: Tensor, lengths: Option<Tensor>, k: i64, dim: i64, flags: u32) -> Outcome<[Tensor; 2]> {
    let (dtype, device) = (input.dtype, input.device);
    let rows = Rows::new("topk", input, Some(dim))?;
    let n = rows.length();
    ensure!(
        (0..=n).contains(&k),
        Runtime,
        "selected index k out of range: k is {k}, and dimension {dim} has {n}"
    );
    let lengths = lengths.map(|lengths| {
        lengths.check_device("lengths", device)?;
        let (given, shape) = (lengths.dtype, rows.shape_with(None));
        ensure!(
            [I64, I32].contains(&given),
            Runtime,
            "lengths must be torch.int64 or torch.int32, not {given}"
        );
        ensure!(
            lengths.shape() == shape,
            Runtime,
            "lengths must have shape {shape:?}, not {:?}",
            lengths.shape()
        );
        lengths.packed("lengths", given)
    });
    let lengths = lengths.transpose()?;
    let shape = rows.shape_with(Some(k));
    let output =
        |without: u32, dtype| Tensor::empty(if flags & without == 0 { &shape } else { &[0] }, dtype, device);
    let values = output(WITHOUT_VALUES, dtype)?;
    let indices = output(WITHOUT_INDICES, if flags & FERROSTAT_INDICES_I32 == 0 { I64 } else { I32 })?;

    let Rows { input, axis } = rows.within_limits()?;
    let mut desc = describe!(ferrostat_topk_desc, &input);
    // PyTorch returns a scalar itself, even for k = 0.
    desc.k = if input.ndim() == 0 { 1 } else { k };
    desc.axis = axis.unwrap_or(0) as i32;
    desc.flags = flags & !(WITHOUT_VALUES | WITHOUT_INDICES);
    if let Some(lengths) = &lengths {
        desc.lengths = lengths.read("lengths")?;
        desc.flags |= if lengths.dtype == I32 { FERROSTAT_TOPK_LENGTHS_I32 } else { 0 };
    }
    let (from, to_values, to_indices) =
        (input.read("input")?, values.write("values")?, indices.write("indices")?);
    // SAFETY: the tensors have the sizes that the descriptor implies.
    run(c"ferrostat_topk", device, ferrostat_topk_workspace, &desc, |workspace, bytes, stream| unsafe {
        ferrostat_topk(&desc, from, to_values, to_indices, workspace, bytes, stream)
    })?;
    Ok([values, indices])
}

fn run_median(rows: Rows, skip_nan: bool, values: *mut c_void, indices: *mut c_void) -> Outcome<()> {
    let rows = rows.within_limits()?;
    let mut desc = describe!(ferrostat_median_desc, &rows.input);
    desc.axes = rows.axes();
    desc.flags = if skip_nan { FERROSTAT_SKIP_NAN } else { 0 };
    let (from, device) = (rows.input.read("input")?, rows.input.device);
    // SAFETY: the callers' outputs have one element for each row.
    run(c"ferrostat_median", device, ferrostat_median_workspace, &desc, |workspace, bytes, stream| unsafe {
        ferrostat_median(&desc, from, values, indices, workspace, bytes, stream)
    })
}

/// The rows, and room for one value and one index of each.
fn one_of_each_row(name: &str, input: Tensor, dim: i64, keepdim: bool) -> Outcome<(Rows, [Tensor; 2])> {
    let (dtype, device) = (input.dtype, input.device);
    let rows = Rows::new(name, input, Some(dim))?;
    ensure!(rows.length() != 0, Index, "{name}(): Expected reduction dim {dim} to have non-zero size.");
    let shape = rows.shape_with(keepdim.then_some(1));
    Ok((rows, [Tensor::empty(&shape, dtype, device)?, Tensor::empty(&shape, I64, device)?]))
}

pub fn median(input: Tensor, dim: i64, keepdim: bool, skip_nan: bool) -> Outcome<[Tensor; 2]> {
    let (rows, [values, indices]) = one_of_each_row("median", input, dim, keepdim)?;
    run_median(rows, skip_nan, values.write("values")?, indices.write("indices")?)?;
    Ok([values, indices])
}

pub fn median_of_all(input: Tensor, skip_nan: bool) -> Outcome<[Tensor; 1]> {
    let (dtype, device) = (input.dtype, input.device);
    let rows = Rows::new("median", input, None)?;
    if rows.length() == 0 {
        // PyTorch gives the type's minimum, so this is no refusal.
        let no_integer = || failure!(Runtime, "median() of an empty {dtype} tensor is undefined");
        return if dtype.is_float() { Ok([Tensor::nan(dtype, device)?]) } else { Err(no_integer()) };
    }
    let value = Tensor::empty(&[], dtype, device)?;
    run_median(rows, skip_nan, value.write("value")?, null_mut())?;
    Ok([value])
}

pub fn kthvalue(input: Tensor, k: i64, dim: i64, keepdim: bool) -> Outcome<[Tensor; 2]> {
    let (rows, [values, indices]) = one_of_each_row("kthvalue", input, dim, keepdim)?;
    let n = rows.length();
    ensure!(
        (1..=n).contains(&k),
        Runtime,
        "kthvalue(): selected number k out of range for dimension {dim}: k is {k}, and must be from 1 to {n}"
    );
    let rows = rows.within_limits()?;
    let mut desc = describe!(ferrostat_kthvalue_desc, &rows.input);
    (desc.axes, desc.k) = (rows.axes(), k);
    let (from, device) = (rows.input.read("input")?, rows.input.device);
    let (to_values, to_indices) = (values.write("values")?, indices.write("indices")?);
    run(
        c"ferrostat_kthvalue",
        device,
        ferrostat_kthvalue_workspace,
        &desc,
        // SAFETY: the outputs have one element for each row.
        |workspace, bytes, stream| unsafe {
            ferrostat_kthvalue(&desc, from, to_values, to_indices, workspace, bytes, stream)
        },
    )?;
    Ok([values, indices])
}

pub enum Q {
    Number(f64),
    Tensor(Tensor),
}

/// A quantile's checked arguments.
pub struct Quantile {
    pub rows: Rows,
    q: Q,
    interpolation: ferrostat_interpolation,
    dtype: Scalar,
}

impl Quantile {
    pub fn new(input: Tensor, q: Q, dim: Option<i64>, interpolation: &str) -> Outcome<Self> {
        let dtype = if input.dtype.is_float() { input.dtype } else { F64 };
        match &q {
            Q::Number(q) => {
                ensure!(
                    (0.0..=1.0).contains(q),
                    Runtime,
                    "quantile() q must be in the range [0, 1] but got {q}"
                )
            }
            Q::Tensor(q) => {
                ensure!(
                    q.ndim() <= 1,
                    Runtime,
                    "quantile() q must be a scalar or 1D tensor, not {:?}",
                    q.shape()
                );
                q.check_device("q", input.device)?;
                let (given, is_wide) = (q.dtype, |dtype| [F32, F64].contains(&dtype));
                ensure!(
                    given == dtype || (is_wide(given) && !is_wide(input.dtype)),
                    Runtime,
                    "quantile() q tensor must be same dtype as the input tensor, not {given}; \
                     16-bit floats and integers also take float32 and float64"
                );
            }
        }
        let rows = Rows::new("quantile", input, dim)?;
        let names = ["linear", "lower", "higher", "nearest", "midpoint"];
        let interpolation = names.iter().position(|&name| name == interpolation).ok_or_else(|| {
            refusal!(
                Runtime,
                "quantile() interpolation must be one of {}, but got {interpolation}",
                names.join(", ")
            )
        })? as ferrostat_interpolation;
        ensure!(rows.input.numel() != 0, Runtime, "quantile() input tensor must be non-empty");
        Ok(Self { rows, q, interpolation, dtype })
    }

    /// The values, and if they are wanted, the neighbours' indices and the weights.
    pub fn run(self, keepdim: bool, skip_nan: bool, with_neighbours: bool) -> Outcome<Vec<Tensor>> {
        let (device, mut shape) = (self.rows.input.device, self.rows.shape_with(keepdim.then_some(1)));
        let is_single = self.dtype == F32 && self.rows.length() <= LONGEST_STOCK_ROW;
        let rows = self.rows.within_limits()?;
        let mut desc = describe!(ferrostat_quantile_desc, &rows.input);
        desc.axes = rows.axes();
        desc.flags = if skip_nan { FERROSTAT_SKIP_NAN } else { 0 };
        desc.interpolation = self.interpolation;
        (desc.q_count, desc.q_memory) = (1, FERROSTAT_MEMORY_HOST);
        let (single, double, packed);
        let mut q: *const c_void = null();
        match self.q {
            Q::Number(number) if is_single => {
                single = number as f32;
                (q, desc.q_dtype) = ((&raw const single).cast(), FERROSTAT_F32);
            }
            Q::Number(number) => {
                double = number;
                (q, desc.q_dtype) = ((&raw const double).cast(), FERROSTAT_F64);
            }
            Q::Tensor(given) => {
                let dtype = if given.dtype == F32 { F32 } else { F64 };
                packed = given.packed("q", dtype)?;
                shape.splice(..0, packed.shape().iter().copied());
                // A count that does not fit is past the library's limit.
                (desc.q_count, desc.q_dtype) = (packed.numel().try_into().unwrap_or(i32::MAX), dtype.code);
                if packed.numel() != 0 {
                    q = packed.read("q")?;
                }
                if device != Device::Cpu {
                    desc.q_memory = FERROSTAT_MEMORY_CUDA;
                }
            }
        }
        let mut results = vec![Tensor::empty(&shape, self.dtype, device)?];
        if with_neighbours {
            shape.insert(0, 2);
            let neighbours = Tensor::empty(&shape, I64, device)?;
            let weights = Tensor::empty(&shape, F64, device)?;
            (desc.neighbours, desc.weights) =
                (neighbours.write("neighbours")?.cast(), weights.write("weights")?.cast());
            results.extend([neighbours, weights]);
        }
        let (from, to) = (rows.input.read("input")?, results[0].write("values")?);
        run(
            c"ferrostat_quantile",
            device,
            ferrostat_quantile_workspace,
            &desc,
            // SAFETY: the output has one element for each q and row.
            |workspace, bytes, stream| unsafe {
                ferrostat_quantile(&desc, from, q, to, workspace, bytes, stream)
            },
        )?;
        Ok(results)
    }
}
