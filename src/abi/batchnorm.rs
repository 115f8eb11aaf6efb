//! Batchnorm's descriptor and entry points.

mod buffers;
mod check;

use super::call;
use super::status::{ferrostat_status, guard};
use super::types::*;
use crate::problem::Stage;
pub(super) use check::check;
use std::ffi::c_void;

/// Batchnorm flag: normalise with the running buffers, and leave them as they are.
pub const FERROSTAT_BATCHNORM_EVAL: u32 = 0x10000;
/// Batchnorm flag: the same as FERROSTAT_ACTIVATION_RELU in `activation`.
pub const FERROSTAT_BATCHNORM_RELU: u32 = 0x20000;
/// Batchnorm flag: the running buffers are a cumulative average, with 1 / `batches_tracked` as the momentum.
pub const FERROSTAT_BATCHNORM_CUMULATIVE: u32 = 0x40000;
/// Batchnorm flag: instance norm. Each of the N indices of axis 0 has statistics of its own, so the saved
/// statistics have N * C entries, at n * C + c. The running buffers move towards the mean over the samples.
/// It is for ferrostat_batchnorm_forward and _backward, and changes nothing with FERROSTAT_BATCHNORM_EVAL.
pub const FERROSTAT_BATCHNORM_INSTANCE: u32 = 0x80000;

/// What batchnorm applies last, after the residual: 0 for nothing, or one of FERROSTAT_ACTIVATION_*. Values
/// and derivatives are those of torch.nn.functional. RELU, RELU6 and LEAKY_RELU are gates: they have two slopes.
pub type ferrostat_activation = i32;
pub const FERROSTAT_ACTIVATION_RELU: ferrostat_activation = 1;
pub const FERROSTAT_ACTIVATION_RELU6: ferrostat_activation = 2;
pub const FERROSTAT_ACTIVATION_LEAKY_RELU: ferrostat_activation = 3;
pub const FERROSTAT_ACTIVATION_SILU: ferrostat_activation = 4;
pub const FERROSTAT_ACTIVATION_HARDSWISH: ferrostat_activation = 5;
/// The form with the error function.
pub const FERROSTAT_ACTIVATION_GELU: ferrostat_activation = 6;

/// output = activation((input - mean) / sqrt(variance + eps) * weight + bias + residual), for each of C channels.
/// One descriptor serves the forward call, the backward call and their stages; each ignores what it does
/// not use. Tensors have the input's shape and type, and their own strides, which if null are
/// row-major whatever the input's are. Results repeat bit for bit on one kind of GPU, for one
/// descriptor and alignment.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ferrostat_batchnorm_desc {
    pub struct_size: u32,
    /// FERROSTAT_BATCHNORM_* and FERROSTAT_PORTABLE.
    pub flags: u32,
    pub memory: ferrostat_memory,
    /// FERROSTAT_F16, FERROSTAT_BF16, FERROSTAT_F32 or FERROSTAT_F64.
    pub dtype: ferrostat_dtype,
    /// The most CPU threads to use on host memory, or 0 for one on each core.
    pub threads: i32,
    pub ndim: i32,
    pub shape: *const i64,
    /// The input's.
    pub strides: *const i64,
    /// The channels' axis. A negative axis counts from the end. There are at most 2^30 channels.
    pub axis: i32,
    /// The most multiprocessors to occupy, or 0 for all that are free. The call needs no cap to run beside
    /// other streams. A cap leaves room for work that they start meanwhile.
    pub max_sms: i32,
    /// The type of the weight, the bias and their gradients, if there are any: `dtype` or FERROSTAT_F32.
    pub parameter_dtype: ferrostat_dtype,
    /// The type of the running buffers, if there are any: `dtype` or FERROSTAT_F32.
    pub running_dtype: ferrostat_dtype,
    pub eps: f64,
    /// running = (1 - momentum) * running + momentum * the batch's mean or unbiased variance.
    pub momentum: f64,
    /// Optional: C dense values, 1 if null.
    pub weight: *const c_void,
    /// Optional: C dense values, 0 if null.
    pub bias: *const c_void,
    /// C dense values. Optional in training, together with `running_var`.
    pub running_mean: *mut c_void,
    pub running_var: *mut c_void,
    /// Optional: one counter, which training advances by 1, also for an empty batch.
    pub batches_tracked: *mut i64,
    pub output_strides: *const i64,
    /// Optional: added before the activation. The backward of SILU, HARDSWISH and GELU reads it again. So with those
    /// it may be the output only if no statistics are saved, or ferrostat_batchnorm_apply has FERROSTAT_BATCHNORM_EVAL.
    pub residual: *const c_void,
    pub residual_strides: *const i64,
    /// Optional: one byte for each position, in the input's shape with 1 as the channels' extent. Where it
    /// is 0, the input stays out of the statistics, and the output and gradients are 0. With no valid
    /// position the running buffers stay as they are, and with one the running variance does.
    pub mask: *const u8,
    pub mask_strides: *const i64,
    /// Optional with a gate as the activation: ferrostat_batchnorm_relu_bits_size bytes that the forward
    /// call writes and the backward call reads, both with the same input strides. The layout is private,
    /// so do not store them. With a `residual` they are required, unless ferrostat_batchnorm_forward saves
    /// no statistics, or ferrostat_batchnorm_apply has FERROSTAT_BATCHNORM_EVAL.
    pub relu_bits: *mut c_void,
    pub grad_output_strides: *const i64,
    pub grad_input_strides: *const i64,
    /// Optional: where the backward call writes the residual's gradient.
    pub grad_residual: *mut c_void,
    pub grad_residual_strides: *const i64,
    /// How many records ferrostat_batchnorm_merge and ferrostat_batchnorm_backward_apply read: 1 to 2^24.
    pub ranks: i64,
    pub activation: ferrostat_activation,
    /// The type of `saved_mean` and `saved_inverse_deviation`: `dtype`, FERROSTAT_F32 or FERROSTAT_F64.
    pub saved_dtype: ferrostat_dtype,
    /// The slope of FERROSTAT_ACTIVATION_LEAKY_RELU below 0: any finite value.
    pub negative_slope: f64,
    /// Optional, together with `saved_inverse_deviation`: the two halves of a function's `saved`, which is then
    /// null, as separate dense arrays.
    pub saved_mean: *mut c_void,
    pub saved_inverse_deviation: *mut c_void,
}

/// The bytes of workspace that any batchnorm function needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_batchnorm_workspace(
    desc: *const ferrostat_batchnorm_desc,
    bytes: *mut usize,
) -> ferrostat_status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::query(bytes, || check::check_shape(desc).map(check::Checked::into_call)) }
}

/// The bytes that `relu_bits` needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_batchnorm_relu_bits_size(
    desc: *const ferrostat_batchnorm_desc,
    bytes: *mut usize,
) -> ferrostat_status {
    // SAFETY: the caller vouches for its pointers.
    guard(|| unsafe {
        call::answer("bytes", bytes, check::check_shape(desc)?.problem.relu_bits_size() as usize)
    })
}

/// Normalises the input, and in training updates the running buffers. Training needs more than one value
/// in each channel, or none. `saved` may be null, or gets what the backward call needs: the C means used,
/// then the C values of 1 / sqrt(variance + eps), which are 0 where that sum is 0. `output` may be `input`
/// or `residual` if it has the same strides.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_batchnorm_forward(
    desc: *const ferrostat_batchnorm_desc,
    input: *const c_void,
    output: *mut c_void,
    saved: *mut f64,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers: &[*const c_void] = &[input, output, saved.cast()];
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check(desc, Stage::Forward, pointers)) }
}

/// Writes the gradients of a forward call, given its descriptor and `saved`. In eval the running buffers can
/// stand in for `saved`. `grad_input`, `grad_weight` and `grad_bias` may each be null. `grad_input` or
/// `grad_residual` may be `grad_output` or `input`, and `grad_residual` may be `residual`, with the same strides.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_batchnorm_backward(
    desc: *const ferrostat_batchnorm_desc,
    input: *const c_void,
    grad_output: *const c_void,
    saved: *const f64,
    grad_input: *mut c_void,
    grad_weight: *mut c_void,
    grad_bias: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers: &[*const c_void] = &[input, grad_output, saved.cast(), grad_input, grad_weight, grad_bias];
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check(desc, Stage::Backward, pointers)) }
}

/// Forward across ranks, step 1. Writes this rank's record of 1 + 2 * C words of 8 bytes: an int64_t count
/// of positions, C float64 means, and C float64 sums of squared deviations. An empty rank writes zeros.
/// Where such a sum is beyond float64's range, its word has a private form.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_batchnorm_statistics(
    desc: *const ferrostat_batchnorm_desc,
    input: *const c_void,
    record: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers: &[*const c_void] = &[input, record];
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check(desc, Stage::Statistics, pointers)) }
}

/// Forward across ranks, step 2, after an all-gather. Merges `ranks` consecutive records into `saved`, and
/// updates the running buffers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_batchnorm_merge(
    desc: *const ferrostat_batchnorm_desc,
    records: *const c_void,
    saved: *mut f64,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers: &[*const c_void] = &[records, saved.cast()];
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check(desc, Stage::Merge, pointers)) }
}

/// Forward across ranks, step 3. Normalises the input with `saved`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_batchnorm_apply(
    desc: *const ferrostat_batchnorm_desc,
    input: *const c_void,
    saved: *const f64,
    output: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers: &[*const c_void] = &[input, saved.cast(), output];
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check(desc, Stage::Apply, pointers)) }
}

/// Backward across ranks, step 1. Writes this rank's record: an int64_t count of positions, C float64 sums
/// of the gradient, and C float64 sums of gradient * (input - mean). `grad_weight` and `grad_bias` may be
/// null, or get this rank's share.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_batchnorm_backward_reduce(
    desc: *const ferrostat_batchnorm_desc,
    input: *const c_void,
    grad_output: *const c_void,
    saved: *const f64,
    record: *mut c_void,
    grad_weight: *mut c_void,
    grad_bias: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers: &[*const c_void] = &[input, grad_output, saved.cast(), record, grad_weight, grad_bias];
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check(desc, Stage::BackwardReduce, pointers)) }
}

/// Backward across ranks, step 2, after an all-gather. Adds up `ranks` consecutive records, and writes
/// `grad_input` and `grad_residual`, where they are not null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_batchnorm_backward_apply(
    desc: *const ferrostat_batchnorm_desc,
    input: *const c_void,
    grad_output: *const c_void,
    saved: *const f64,
    records: *const c_void,
    grad_input: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers: &[*const c_void] = &[input, grad_output, saved.cast(), records, grad_input];
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check(desc, Stage::BackwardApply, pointers)) }
}
