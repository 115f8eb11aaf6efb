//! The operators `ferrostat::*`. They have no derivatives: `ferrostat.torch` adds those.
//!
//! Compiled graphs on disk call them, so a released operator keeps its schema or takes a new name.

use super::aten::HAS_TWINS;
use super::exception::Outcome;
use super::node::{self, Settings};
use super::norm::{MAX_SMS, Norm, Saved};
use super::select::{self, Q, Quantile};
use super::stack::types::*;
use super::stack::{Operator, Results, Type, Values, results};
use super::tensor::{F64, Tensor};
use crate::abi::batchnorm::*;
use std::sync::atomic::Ordering::Relaxed;

macro_rules! ours {
    ($name:literal, $($schema:literal)+, $types:expr, $body:expr) => {
        operator!($name, c_string!($name, $($schema),+), $types, $body)
    };
}

pub fn all(tensors: impl IntoIterator<Item = Tensor>) -> Results {
    results(tensors.into_iter().map(Some))
}

const QUANTILE: &[Type] = &[TENSOR, MAYBE_TENSOR, NUMBER, MAYBE_NUMBER, NUMBER, TEXT, NUMBER];
const NORM: &[Type] = &[
    TENSOR,
    MAYBE_TENSOR,
    MAYBE_TENSOR,
    MAYBE_TENSOR,
    MAYBE_TENSOR,
    MAYBE_TENSOR,
    MAYBE_TENSOR,
    MAYBE_TENSOR,
    MAYBE_TENSOR,
    NUMBER,
    NUMBER,
    NUMBER,
    NUMBER,
];
const NORM_BACKWARD: &[Type] = &[
    TENSOR,
    MAYBE_TENSOR,
    MAYBE_TENSOR,
    MAYBE_TENSOR,
    MAYBE_TENSOR,
    TENSOR,
    TENSOR,
    MAYBE_TENSOR,
    MAYBE_TENSOR,
    NUMBER,
    NUMBER,
    NUMBER,
];

pub const ON_TENSORS: &[Operator] = &[
    ours!(
        "topk",
        "(Tensor input, Tensor? lengths, SymInt k, int dim, int flags) -> (Tensor, Tensor)",
        &[TENSOR, MAYBE_TENSOR, NUMBER, NUMBER, NUMBER],
        |a| select::topk(a.tensor(0)?, a.maybe_tensor(1)?, a.integer(2), a.integer(3), a.integer(4) as u32)
            .map(all)
    ),
    ours!(
        "kthvalue",
        "(Tensor input, SymInt k, int dim, bool keepdim) -> (Tensor, Tensor)",
        &[TENSOR, NUMBER, NUMBER, NUMBER],
        |a| select::kthvalue(a.tensor(0)?, a.integer(1), a.integer(2), a.flag(3)).map(all)
    ),
    ours!(
        "median",
        "(Tensor input, int dim, bool keepdim, bool skip_nan) -> (Tensor, Tensor)",
        &[TENSOR, NUMBER, NUMBER, NUMBER],
        |a| select::median(a.tensor(0)?, a.integer(1), a.flag(2), a.flag(3)).map(all)
    ),
    ours!("median_of_all", "(Tensor input, bool skip_nan) -> Tensor", &[TENSOR, NUMBER], |a| {
        select::median_of_all(a.tensor(0)?, a.flag(1)).map(all)
    }),
    ours!(
        "quantile",
        "(Tensor input, Tensor? q, float scalar, int? dim, bool keepdim, str interpolation, bool skip_nan)"
        " -> Tensor",
        QUANTILE,
        |a| quantile(a, false)
    ),
    ours!(
        "quantile_neighbours",
        "(Tensor input, Tensor? q, float scalar, int? dim, bool keepdim, str interpolation, bool skip_nan)"
        " -> (Tensor, Tensor, Tensor)",
        QUANTILE,
        |a| quantile(a, true)
    ),
    // The same kernel twice: a tracer must know whether it writes the buffers.
    ours!(
        "norm",
        "(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask,"
        " Tensor? running_mean, Tensor? running_var, Tensor? counter, Tensor? records,"
        " int flags, float slope, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
        NORM,
        norm
    ),
    ours!(
        "norm_update",
        "(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask,"
        " Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? counter, Tensor? records,"
        " int flags, float slope, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
        NORM,
        norm
    ),
    ours!("norm_statistics", "(Tensor input, Tensor? mask) -> Tensor", &[TENSOR, MAYBE_TENSOR], |a| {
        let mut norm = Norm::new(a.tensor(0)?, 0, 0.0)?;
        norm.mask(a.maybe_tensor(1)?)?;
        Ok(all([norm.statistics()?]))
    }),
    ours!(
        "norm_backward",
        "(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask,"
        " Tensor grad_output, Tensor saved, Tensor? bits, Tensor? records,"
        " int flags, float slope, int wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        NORM_BACKWARD,
        norm_backward
    ),
];

pub const SETTINGS: &[Operator] = &[
    ours!("set_max_sms", "(int count) -> ()", &[NUMBER], |a| {
        MAX_SMS.store(a.integer(0) as i32, Relaxed);
        Ok(Vec::new())
    }),
    ours!("node_settings", "(int flags, float slope, float eps) -> int", &[NUMBER; 3], |a| {
        let settings = Settings { flags: a.integer(0) as u32, slope: a.float(1), eps: a.float(2) };
        Ok(vec![node::remember(settings)])
    }),
    ours!(
        "node_buffers",
        "(Tensor? mean, Tensor? variance, Tensor? counter) -> int",
        &[MAYBE_TENSOR; 3],
        |a| {
            node::lend(a);
            Ok(vec![1])
        }
    ),
    ours!("use_twins", "() -> ()", &[], |_| {
        HAS_TWINS.store(true, Relaxed);
        Ok(Vec::new())
    }),
];

fn quantile(a: Values, with_neighbours: bool) -> Outcome<Results> {
    let q = a.maybe_tensor(1)?.map_or(Q::Number(a.float(2)), Q::Tensor);
    let dim = a.maybe_number(3).map(|dim| dim as i64);
    Quantile::new(a.tensor(0)?, q, dim, &a.text(5)?)?.run(a.flag(4), a.flag(6), with_neighbours).map(all)
}

/// What both directions' arguments start and end with.
fn start_norm(a: &Values, eps: f64) -> Outcome<Norm> {
    let mut norm = Norm::fused(a.tensor(0)?, a.integer(9) as u32, a.float(10), eps)?;
    norm.parameters(a.maybe_tensor(1)?, a.maybe_tensor(2)?)?;
    norm.residual(a.maybe_tensor(3)?)?;
    norm.mask(a.maybe_tensor(4)?)?;
    Ok(norm)
}

/// Returns the output, the means and inverse deviations, and the bits of a gate after a residual.
fn norm(a: Values) -> Outcome<Results> {
    let (eps, records) = (a.float(12), a.maybe_tensor(8)?);
    let mut norm = start_norm(&a, eps)?;
    let training = norm.is_training();
    norm.check_as_functional(records.is_some())?;
    norm.desc.momentum = a.float(11);
    norm.running(a.maybe_tensor(5)?, a.maybe_tensor(6)?)?;
    norm.counter(a.maybe_tensor(7)?)?;
    let is_gate =
        (FERROSTAT_ACTIVATION_RELU..=FERROSTAT_ACTIVATION_LEAKY_RELU).contains(&norm.desc.activation);
    let bits = (is_gate && a.handle(3).is_some()).then(|| norm.new_bits()).transpose()?;
    let saved = norm.new_saved()?;
    if !training && norm.running_dtype.is_none() {
        // PyTorch lets an empty input pass without them.
        return Ok(results([Some(norm.input.empty_like()?), Some(saved.zeroed()?), bits]));
    }
    let output = norm.forward(Saved::Together(&saved), records)?;
    Ok(results([Some(output), Some(saved), bits]))
}

/// Returns the gradients of the input, weight, bias and residual, and this rank's record, as `wanted`'s bits say.
fn norm_backward(a: Values) -> Outcome<Results> {
    let mut norm = start_norm(&a, 0.0)?;
    let saved = norm.earlier("saved", a.tensor(6)?, &[2, norm.means()], F64)?;
    norm.bits(a.maybe_tensor(7)?)?;
    let wants = |result: usize| a.integer(11) >> result & 1 != 0;
    let record = wants(4).then(|| norm.new_record()).transpose()?;
    let (saved, wanted) = (Saved::Together(&saved), std::array::from_fn(wants));
    let gradients = norm.backward(a.tensor(5)?, saved, wanted, record.as_ref(), a.maybe_tensor(8)?)?;
    Ok(results(gradients.into_iter().chain([record])))
}
