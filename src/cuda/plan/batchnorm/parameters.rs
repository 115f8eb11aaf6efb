//! What all of batchnorm's kernels are told about a call.

use crate::cuda::params::batchnorm::*;
use crate::problem::{Activation, BatchNorm, DType, Stage, Tensor};
use bytemuck::Zeroable;

pub fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F32 => "f32",
        _ => "f64",
    }
}

pub fn array_pair(first: u64, second: u64, dtype: DType) -> ArrayPair {
    let real_type = match dtype {
        DType::F16 => REAL_F16,
        DType::BF16 => REAL_BF16,
        DType::F32 => REAL_F32,
        _ => REAL_F64,
    };
    let size = |array| if array == 0 { 0 } else { dtype.size() as u32 };
    ArrayPair { first, second, first_size: size(first), second_size: size(second), real_type, unused: 0 }
}

pub fn is_backward(problem: &BatchNorm) -> bool {
    matches!(problem.stage, Stage::Backward | Stage::BackwardReduce | Stage::BackwardApply)
}

/// Whether the arithmetic on an element involves more than an activation.
pub fn has_extras(problem: &BatchNorm) -> bool {
    problem.residual.is_present() || problem.grad_residual.is_present() || problem.relu_bits != 0
}

pub fn running_buffers(problem: &BatchNorm) -> ArrayPair {
    array_pair(problem.running_mean as u64, problem.running_var as u64, problem.running_dtype)
}

pub fn is_cumulative(problem: &BatchNorm) -> bool {
    problem.training && problem.momentum.is_none() && problem.running_mean != 0
}

/// All dimensions but the channels', fastest first.
pub fn position_dims(problem: &BatchNorm) -> impl Iterator<Item = usize> {
    (0..problem.ndim).rev().filter(|&dim| dim != problem.channel_dim)
}

/// In the order of [`NormParams::tensors`].
fn tensors(problem: &BatchNorm) -> [Tensor; 7] {
    let mut bits = Tensor { address: problem.relu_bits, ..Tensor::default() };
    let mut stride = 1;
    for dim in (0..problem.ndim).rev() {
        bits.strides[dim] = stride;
        stride = stride.wrapping_mul(problem.extents[dim] as i64);
    }
    bits.sample_stride = stride;
    let BatchNorm { input, output, residual, grad_output, grad_input, grad_residual, mask, .. } = *problem;
    if is_backward(problem) {
        [input, grad_output, grad_input, grad_residual, residual, mask, bits]
    } else {
        [input, residual, output, Tensor::default(), Tensor::default(), mask, bits]
    }
}

/// The `given` and the `results` of the launch that has the channels' sums, or of the only one.
fn per_channel(problem: &BatchNorm) -> (ArrayPair, ArrayPair) {
    let saved = problem.saved;
    let saved = array_pair(saved.mean as u64, saved.inverse_deviation as u64, saved.dtype);
    let gradients = array_pair(problem.grad_weight as u64, problem.grad_bias as u64, problem.parameter_dtype);
    match problem.stage {
        // A launch of its own updates instance norm's running buffers.
        Stage::Forward if problem.samples > 1 => (ArrayPair::zeroed(), saved),
        Stage::Forward | Stage::Statistics | Stage::Merge => (running_buffers(problem), saved),
        Stage::Backward if problem.running_mean != 0 => (running_buffers(problem), gradients),
        Stage::Apply | Stage::Backward | Stage::BackwardReduce | Stage::BackwardApply => (saved, gradients),
    }
}

pub fn parameters(problem: &BatchNorm) -> NormParams {
    let reads_records = matches!(problem.stage, Stage::Merge | Stage::BackwardApply);
    let (activation, negative_slope) = match problem.activation {
        Activation::None => (0, 0.0),
        Activation::Relu => (ACTIVATION_RELU, 0.0),
        Activation::Relu6 => (ACTIVATION_RELU6, 0.0),
        Activation::LeakyRelu(slope) => (ACTIVATION_LEAKY_RELU, slope),
        Activation::Silu => (ACTIVATION_SILU, 0.0),
        Activation::Hardswish => (ACTIVATION_HARDSWISH, 0.0),
        Activation::Gelu => (ACTIVATION_GELU, 0.0),
    };
    let tensors = tensors(problem);
    let (given, results) = per_channel(problem);
    let mut p = NormParams {
        tensors: tensors.map(|tensor| tensor.address as u64),
        parameters: array_pair(problem.weight as u64, problem.bias as u64, problem.parameter_dtype),
        given,
        results,
        sample_channels: problem.channels.into(),
        batches_tracked: problem.batches_tracked as u64,
        records_in: if reads_records { problem.records as u64 } else { 0 },
        record_out: if reads_records { 0 } else { problem.records as u64 },
        eps: problem.eps,
        momentum: problem.momentum.unwrap_or(0.0),
        negative_slope,
        narrow_negative_slope: negative_slope as f32,
        activation,
        has_extras: has_extras(problem).into(),
        given_is_running: (problem.running_mean != 0).into(),
        training: problem.training.into(),
        cumulative: is_cumulative(problem).into(),
        advances: (problem.batches_tracked != 0 && !is_cumulative(problem)).into(),
        channels: problem.statistics() as u32,
        ranks: if reads_records { problem.ranks as u32 } else { 0 },
        position_dims: problem.ndim as u32 - 1,
        positions: problem.positions(),
        ..Zeroable::zeroed()
    };
    for (i, dim) in position_dims(problem).enumerate() {
        p.extents[i] = problem.extents[dim].into();
        for (strides, tensor) in p.strides.iter_mut().zip(&tensors) {
            strides.position[i] = tensor.strides[dim];
        }
    }
    for (strides, tensor) in p.strides.iter_mut().zip(&tensors) {
        strides.sample = tensor.sample_stride;
        strides.channel = tensor.strides[problem.channel_dim];
    }
    p
}
