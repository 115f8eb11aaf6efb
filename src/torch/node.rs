//! A compiled autograd node for a norm and its activation, with no patch in force.
//!
//! A node in Python costs as much again as the rest of the call, and the stable interface cannot define one.
//! aten has a batchnorm with a node of its own that only ROCm builds implement, so these kernels fill its place.
//! That node keeps the input, the weight, two more results, and one number: the argument `epsilon`.

use super::exception::Outcome;
use super::norm::{Norm, Saved};
use super::shim::shim;
use super::stack::types::*;
use super::stack::{self, Operator, Results, Values, results};
use super::twin;
use std::cell::RefCell;
use std::sync::{PoisonError, RwLock};

#[derive(Clone, Copy)]
pub struct Settings {
    /// As our operators take them, with the activation in the low byte.
    pub flags: u32,
    pub slope: f64,
    pub eps: f64,
}

/// The node's number is a place in this list.
static SETTINGS: RwLock<Vec<Settings>> = RwLock::new(Vec::new());

/// Returns the place, counted from 1.
pub fn remember(settings: Settings) -> u64 {
    let mut known = SETTINGS.write().unwrap_or_else(PoisonError::into_inner);
    known.push(settings);
    known.len() as u64
}

/// Places are passed negated, so that no real epsilon is taken for one.
fn settings(a: &Values) -> Outcome<Settings> {
    let known = SETTINGS.read().unwrap_or_else(PoisonError::into_inner);
    let found = known.get((-a.float(7) as usize).wrapping_sub(1)).copied();
    found.ok_or_else(|| failure!(Runtime, "miopen_batch_norm: ATen not compiled with MIOpen support"))
}

thread_local! {
    /// The running mean, the running variance and the counter of this thread's next forward call. The borrowed
    /// schema has no place for the counter, and its node would refuse buffers that a later call has changed.
    static BUFFERS: RefCell<Option<Values>> = const { RefCell::new(None) };
}

pub fn lend(buffers: Values) {
    BUFFERS.set(Some(buffers));
}

/// Returns the output, the means and inverse deviations, and the bias if the backward call needs it.
fn forward(a: Values) -> Outcome<Results> {
    let buffers = BUFFERS.take();
    let Settings { flags, slope, eps } = settings(&a)?;
    let buffers =
        buffers.ok_or_else(|| failure!(Runtime, "ferrostat's node was called without its buffers"))?;
    let mut norm = Norm::fused(a.tensor(0)?, flags, slope, eps)?;
    norm.check_as_functional(false)?;
    norm.desc.momentum = a.float(6);
    norm.parameters(a.maybe_tensor(1)?, a.maybe_tensor(2)?)?;
    norm.running(buffers.maybe_tensor(0)?, buffers.maybe_tensor(1)?)?;
    norm.counter(buffers.maybe_tensor(2)?)?;
    let (saved, bias) =
        (norm.new_saved()?, if norm.desc.activation == 0 { None } else { a.maybe_tensor(2)? });
    Ok(results([Some(norm.forward(Saved::Together(&saved), None)?), Some(saved), bias]))
}

/// It stands in for autograd's kernel, whose derivatives take the statistics for constants. Its tensors may be
/// fake, so it only passes them on.
fn backward(a: Values) -> Outcome<Results> {
    let Settings { flags, slope, .. } = settings(&a)?;
    // SAFETY: the values are those of each schema.
    unsafe {
        let unpacked = || stack::call(c"aten::_unpack_dual", c"", &[a.shared(1)?, 0], &[TENSOR; 2]);
        if (shim().aoti_torch_grad_mode_is_enabled)() || unpacked()?.handle(1).is_some() {
            return twin::call("miopen_batch_norm_backward", a);
        }
        let optional = |i: usize| a.handle(i).map(|_| a.shared(i)).transpose().map(stack::optional);
        let (input, weight, bias, gradient, saved) =
            (a.shared(0)?, optional(2)?, optional(6)?, a.shared(1)?, a.shared(5)?);
        let arguments =
            [input, weight, bias, 0, 0, gradient, saved, 0, 0, flags.into(), slope.to_bits(), 0b111];
        let gradients = stack::call(c"ferrostat::norm_backward", c"", &arguments, &[TENSOR; 5])?;
        (0..3).map(|i| gradients.shared(i)).collect()
    }
}

pub const FORWARD: &[Operator] = &[operator!(
    "miopen_batch_norm",
    c"",
    &[TENSOR, TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, NUMBER, NUMBER, NUMBER],
    forward
)];

pub const BACKWARD: &[Operator] = &[operator!(
    "miopen_batch_norm_backward",
    c"",
    &[TENSOR, TENSOR, TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, MAYBE_TENSOR, NUMBER],
    backward
)];
