//! Kernels for aten's own operators. PyTorch keeps its autograd nodes, so each saves what PyTorch's does: a
//! forward call and its backward may fall on either side of a patch.

use super::exception::{Exception, Outcome};
use super::norm::{Norm, Saved};
use super::operators::all;
use super::select::{self, LONGEST_STOCK_ROW, Q, Quantile};
use super::stack::types::*;
use super::stack::{self, Operator, Results, Type, Values, results};
use super::tensor::{Device, F32, F64, I64, Tensor, U8};
use super::twin;
use crate::abi::batchnorm::FERROSTAT_BATCHNORM_EVAL;
use crate::abi::topk::{FERROSTAT_TOPK_SMALLEST, FERROSTAT_TOPK_UNSORTED};
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Whether `ferrostat.torch` has defined the twins that reach the kernels which ours hide.
pub static HAS_TWINS: AtomicBool = AtomicBool::new(false);

/// Hands a call that ferrostat refuses to PyTorch's kernel, which serves it or raises its own error.
fn or_stock(
    name: &str,
    arguments: Values,
    ours: impl FnOnce(&Values) -> Outcome<Results>,
) -> Outcome<Results> {
    // PyTorch cannot pass a named tensor to Python.
    let is_named = || arguments.tensor(0).is_ok_and(|input| input.has_names());
    match ours(&arguments) {
        Err(Exception { is_refusal: true, .. }) if HAS_TWINS.load(Relaxed) && !is_named() => {
            twin::call(name, arguments)
        }
        outcome => outcome,
    }
}

macro_rules! aten {
    ($name:literal, $types:expr, $body:expr) => {
        operator!($name, c"", $types, |arguments| or_stock($name, arguments, $body))
    };
}

fn topk(a: &Values) -> Outcome<[Tensor; 2]> {
    let unless = |argument: usize, flag: u32| if a.flag(argument) { 0 } else { flag };
    let flags = unless(3, FERROSTAT_TOPK_SMALLEST) | unless(4, FERROSTAT_TOPK_UNSORTED);
    select::topk(a.tensor(0)?, None, a.integer(1), a.integer(2), flags)
}

fn kthvalue(a: &Values) -> Outcome<[Tensor; 2]> {
    with_names(a, 2, select::kthvalue(a.tensor(0)?, a.integer(1), a.integer(2), a.flag(3))?)
}

fn median(a: &Values, skip_nan: bool) -> Outcome<[Tensor; 2]> {
    with_names(a, 1, select::median(a.tensor(0)?, a.integer(1), a.flag(2), skip_nan)?)
}

/// Gives a reduction's results the names of the input's dimensions. Argument `dim` is followed by `keepdim`.
fn with_names(a: &Values, dim: usize, results: [Tensor; 2]) -> Outcome<[Tensor; 2]> {
    if !a.tensor(0)?.has_names() {
        return Ok(results);
    }
    let (input, keepdim, dim) = (a.shared(0)?, a.flag(dim + 1), a.integer(dim) as u64);
    // SAFETY: each schema has a tensor, and then only integers.
    let view = unsafe {
        match keepdim {
            true => stack::call(c"aten::narrow", c"", &[input, dim, 0, 1], &[TENSOR]),
            false => stack::call(c"aten::select", c"int", &[input, dim, 0], &[TENSOR]),
        }
    }?;
    // A copy passes on names, and a later one keeps them.
    let named = |result: &Tensor| {
        let copy = result.empty_like()?;
        copy.copy_from(&view.tensor(0)?)?;
        copy.copy_from(result).map(|()| copy)
    };
    Ok([named(&results[0])?, named(&results[1])?])
}

/// The `out=` form of a selection, whose values and indices are arguments `first` and the next.
fn write_out(a: &Values, first: usize, select: fn(&Values) -> Outcome<[Tensor; 2]>) -> Outcome<Results> {
    for (position, dtype) in [(first, a.tensor(0)?.dtype), (first + 1, I64)] {
        let out = a.tensor(position)?;
        out.check_device("out", a.tensor(0)?.device)?;
        ensure!(
            out.dtype == dtype,
            Runtime,
            "Expected out tensor to have dtype {dtype}, but got {}",
            out.dtype
        );
        ensure!(
            !out.is_expanded(),
            Runtime,
            "more than one element of out refers to a single memory location"
        );
        out.write("out")?;
    }
    let write = |(result, position): (Tensor, usize)| {
        if a.tensor(position)?.shape() != result.shape() {
            let arguments = [a.shared(position)?, stack::list(result.shape())?, 0];
            // SAFETY: the schema has a tensor, a list of sizes and an optional value.
            unsafe { stack::call(c"aten::resize_", c"", &arguments, &[TENSOR]) }?;
        }
        let out = a.tensor(position)?;
        out.copy_from(&result).map(|()| out.into_value())
    };
    select(a)?.into_iter().zip(first..).map(write).collect()
}

/// Returns the output, the means and the inverse deviations.
fn batch_norm(a: &Values, is_cudnn: bool) -> Outcome<[Tensor; 3]> {
    let training = a.flag(5);
    let mut norm = Norm::new(a.tensor(0)?, if training { 0 } else { FERROSTAT_BATCHNORM_EVAL }, a.float(7))?;
    let (own, device) = (norm.input.dtype, norm.input.device);
    ensure!(norm.input.numel() != 0, Runtime, "input tensor must have at least one element");
    norm.desc.momentum = a.float(6);
    norm.parameters(a.maybe_tensor(1)?, a.maybe_tensor(2)?)?;
    norm.running(a.maybe_tensor(3)?, a.maybe_tensor(4)?)?;
    let dtype = match device {
        Device::Cpu => norm.parameter_dtype.or(norm.running_dtype).filter(|_| own != F64).unwrap_or(own),
        Device::Cuda(_) => own.at_least_single(),
    };
    let vector = || Tensor::empty(&[norm.channels()], dtype, device);
    let (mean, inverse) = (vector()?, vector()?);
    let output = norm.forward(Saved::Apart(&mean, &inverse), None)?;
    if training || (device != Device::Cpu && !is_cudnn) {
        return Ok([output, mean, inverse]);
    }
    // PyTorch returns empty tensors here, and its backward reads the running buffers, which a later training
    // call may have changed. These are empty too, but their storage still holds the statistics.
    Ok([output, mean.reinterpreted(&[0])?, inverse.reinterpreted(&[0])?])
}

/// Arguments 2 to 6 are the weight, the running buffers and the saved statistics.
fn batch_norm_backward(a: &Values, mut norm: Norm, gradient: Tensor, wanted: &[bool]) -> Outcome<Results> {
    norm.parameters(a.maybe_tensor(2)?, None)?;
    let statistic = |position: usize| -> Outcome<Option<Tensor>> {
        let Some(mut given) = a.maybe_tensor(position)? else { return Ok(None) };
        let (shape, dtype) = ([norm.channels()], given.dtype);
        if given.numel() == 0 {
            if given.storage_bytes()? != shape[0] * dtype.bytes {
                return Ok(None);
            }
            given = given.reinterpreted(&shape)?;
        }
        norm.earlier("a saved statistic", given, &shape, dtype).map(Some)
    };
    let statistics = (statistic(5)?, statistic(6)?);
    let saved = match &statistics {
        (Some(mean), Some(inverse)) if mean.dtype == inverse.dtype => Saved::Apart(mean, inverse),
        _ => {
            ensure!(!norm.is_training(), Runtime, "save_mean and save_invstd must be defined in training");
            norm.running(a.maybe_tensor(3)?, a.maybe_tensor(4)?)?;
            Saved::Running
        }
    };
    let wanted = [wanted[0], wanted[1], wanted[2], false];
    Ok(results(norm.backward(gradient, saved, wanted, None, None)?.into_iter().take(3)))
}

const BATCH_NORM: &[Type] =
    &[TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, NUMBER, NUMBER, NUMBER];

pub const KERNELS: &[Operator] = &[
    aten!("topk", &[TENSOR, NUMBER, NUMBER, NUMBER, NUMBER], |a| topk(a).map(all)),
    aten!("topk.values", &[TENSOR, NUMBER, NUMBER, NUMBER, NUMBER, TENSOR, TENSOR], |a| write_out(
        a, 5, topk
    )),
    aten!("kthvalue.values", &[TENSOR, NUMBER, NUMBER, NUMBER, TENSOR, TENSOR], |a| write_out(
        a, 4, kthvalue
    )),
    aten!("kthvalue", &[TENSOR, NUMBER, NUMBER, NUMBER], |a| kthvalue(a).map(all)),
    aten!("median.dim", &[TENSOR, NUMBER, NUMBER], |a| median(a, false).map(all)),
    aten!("nanmedian.dim", &[TENSOR, NUMBER, NUMBER], |a| median(a, true).map(all)),
    aten!("median", &[TENSOR], |a| select::median_of_all(a.tensor(0)?, false).map(all)),
    aten!("nanmedian", &[TENSOR], |a| select::median_of_all(a.tensor(0)?, true).map(all)),
    aten!("median.dim_values", &[TENSOR, NUMBER, NUMBER, TENSOR, TENSOR], |a| write_out(a, 3, |a| median(
        a, false
    ))),
    aten!("nanmedian.dim_values", &[TENSOR, NUMBER, NUMBER, TENSOR, TENSOR], |a| write_out(
        a,
        3,
        |a| median(a, true)
    )),
    aten!("native_batch_norm", BATCH_NORM, |a| batch_norm(a, false).map(all)),
    aten!(
        "native_batch_norm_backward",
        &[
            TENSOR,
            TENSOR,
            MAYBE_TENSOR,
            MAYBE_TENSOR,
            MAYBE_TENSOR,
            MAYBE_TENSOR,
            MAYBE_TENSOR,
            NUMBER,
            NUMBER,
            NUMBERS
        ],
        |a| {
            let norm =
                Norm::new(a.tensor(1)?, if a.flag(7) { 0 } else { FERROSTAT_BATCHNORM_EVAL }, a.float(8))?;
            batch_norm_backward(a, norm, a.tensor(0)?, &a.flags(9))
        }
    ),
];

pub const CUDNN: &[Operator] = &[
    aten!(
        "cudnn_batch_norm",
        &[TENSOR, TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, NUMBER, NUMBER, NUMBER],
        |a| {
            // cuDNN uses its reserve only for fusions, which PyTorch does not ask for.
            let reserve = Tensor::empty(&[0], U8, a.tensor(0)?.device)?;
            Ok(all(batch_norm(a, true)?.into_iter().chain([reserve])))
        }
    ),
    aten!(
        "cudnn_batch_norm_backward",
        &[TENSOR, TENSOR, TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, NUMBER, TENSOR],
        |a| batch_norm_backward(a, Norm::new(a.tensor(0)?, 0, a.float(7))?, a.tensor(1)?, &[true; 3])
    ),
];

/// Whether autograd follows an argument, in either mode.
fn is_tracked(a: &Values, position: usize) -> Outcome<bool> {
    // SAFETY: the types are those of the two schemas.
    unsafe {
        let dual = stack::call(c"aten::_unpack_dual", c"", &[a.shared(position)?, 0], &[TENSOR, TENSOR])?;
        let is_leaf = stack::call(c"aten::is_leaf", c"", &[dual.shared(0)?], &[NUMBER])?.flag(0);
        Ok(!is_leaf || dual.handle(1).is_some())
    }
}

/// aten's quantile is made of other operators, and has no derivative of its own. So this stands above
/// autograd, and leaves a call that needs one to the `out=` form, which no patch touches.
fn quantile(a: &Values, name: &CStr, has_tensor_q: bool, skip_nan: bool) -> Outcome<Results> {
    let (input, dim, interpolation) = (a.tensor(0)?, a.maybe_number(2), a.text(4)?);
    let (dtype, device) = (input.dtype, input.device);
    let is_named = input.has_names() || (has_tensor_q && a.tensor(1)?.has_names());
    ensure!(!is_named, Runtime, "quantile() takes no named tensors");
    let q = if has_tensor_q { Q::Tensor(a.tensor(1)?) } else { Q::Number(a.float(1)) };
    let length = Quantile::new(input, q, dim.map(|dim| dim as i64), &interpolation)?.rows.length();
    let tracked = is_tracked(a, 0)? || (has_tensor_q && is_tracked(a, 1)?);
    let stock_can = [F32, F64].contains(&dtype) && length <= LONGEST_STOCK_ROW;
    ensure!(
        !tracked || stock_can,
        NotImplemented,
        "PyTorch's quantile has no gradient for this type or size"
    );
    let (input, dim, keepdim, text) =
        (a.shared(0)?, stack::optional(dim), a.flag(3).into(), stack::text(&interpolation)?);
    let q = if has_tensor_q { a.shared(1)? } else { a.float(1).to_bits() };
    // SAFETY: the values are those of each schema.
    let result = unsafe {
        if tracked {
            let (out, overload) =
                (Tensor::empty(&[0], dtype, device)?, if has_tensor_q { c"out" } else { c"scalar_out" });
            stack::call(name, overload, &[input, q, dim, keepdim, text, out.into_value()], &[TENSOR])
        } else {
            let (q, scalar) = if has_tensor_q { (stack::optional(Some(q)), 0) } else { (0, q) };
            stack::call(
                c"ferrostat::quantile",
                c"",
                &[input, q, scalar, dim, keepdim, text, skip_nan.into()],
                &[TENSOR],
            )
        }
    };
    // PyTorch's own error was lost on the way here, and its kernel can raise it again.
    let result = result.map_err(|error| Exception { is_refusal: tracked || error.is_refusal, ..error })?;
    Ok(vec![result.shared(0)?])
}

const BY_TENSOR: &[Type] = &[TENSOR, TENSOR, MAYBE_NUMBER, NUMBER, TEXT];
const BY_NUMBER: &[Type] = &[TENSOR, NUMBER, MAYBE_NUMBER, NUMBER, TEXT];

pub const COMPOSITES: &[Operator] = &[
    aten!("quantile", BY_TENSOR, |a| quantile(a, c"aten::quantile", true, false)),
    aten!("quantile.scalar", BY_NUMBER, |a| quantile(a, c"aten::quantile", false, false)),
    aten!("nanquantile", BY_TENSOR, |a| quantile(a, c"aten::nanquantile", true, true)),
    aten!("nanquantile.scalar", BY_NUMBER, |a| quantile(a, c"aten::nanquantile", false, true)),
];

/// The same below autograd, where inference mode and inference tensors start.
pub const UNTRACKED_COMPOSITES: &[Operator] = &[
    aten!("quantile", BY_TENSOR, |a| untracked_quantile(a, Q::Tensor(a.tensor(1)?), false)),
    aten!("quantile.scalar", BY_NUMBER, |a| untracked_quantile(a, Q::Number(a.float(1)), false)),
    aten!("nanquantile", BY_TENSOR, |a| untracked_quantile(a, Q::Tensor(a.tensor(1)?), true)),
    aten!("nanquantile.scalar", BY_NUMBER, |a| untracked_quantile(a, Q::Number(a.float(1)), true)),
];

fn untracked_quantile(a: &Values, q: Q, skip_nan: bool) -> Outcome<Results> {
    let dim = a.maybe_number(2).map(|dim| dim as i64);
    Quantile::new(a.tensor(0)?, q, dim, &a.text(4)?)?.run(a.flag(3), skip_nan, false).map(all)
}
