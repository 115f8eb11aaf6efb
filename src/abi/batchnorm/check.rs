//! From a batchnorm descriptor and a stage's arguments to a problem.

use super::*;
use crate::abi::call::{Call, Placement};
use crate::abi::descriptor::{self, Descriptor};
use crate::error::Result;
use crate::problem::{BatchNorm, DType, MAX_DIMS, Problem, Shape, Tensor};

// SAFETY: numbers and raw pointers only.
unsafe impl Descriptor for ferrostat_batchnorm_desc {
    const NAME: &str = "ferrostat_batchnorm_desc";
    const FIRST_SIZE: usize = 200;
    const FLAGS: u32 = FERROSTAT_PORTABLE
        | FERROSTAT_BATCHNORM_EVAL
        | FERROSTAT_BATCHNORM_RELU
        | FERROSTAT_BATCHNORM_CUMULATIVE;
}

/// A problem that gets its buffers one by one. Its descriptor's arrays are readable while it lives.
pub(super) struct Checked {
    pub(super) problem: BatchNorm,
    desc: ferrostat_batchnorm_desc,
    shape: Shape,
    axis: usize,
    placement: Placement,
}

/// Checks everything but the buffers.
pub(super) unsafe fn check_shape(desc: *const ferrostat_batchnorm_desc) -> Result<Checked> {
    // SAFETY: the caller vouches for the descriptor and its arrays.
    let (desc, shape) = unsafe {
        let desc = descriptor::read(desc)?;
        (desc, descriptor::shape(desc.ndim, desc.shape)?)
    };
    let placement = Placement::new(desc.memory, desc.flags, desc.threads)?;
    require!(desc.ndim > 0, "ndim is 0; batchnorm needs an axis of channels");
    let axis = shape.axis(desc.axis)?;
    let dtype = dtype("dtype", desc.dtype)?;
    require!(dtype.is_float(), "dtype is {dtype:?}; batchnorm takes F16, BF16, F32 or F64");
    require!(desc.eps >= 0.0, "eps is {}; it must not be negative", desc.eps);
    require!(desc.momentum.is_finite(), "momentum is {}; it must be finite", desc.momentum);
    require!(desc.max_sms >= 0, "max_sms is {}; give a positive count, or 0 for all", desc.max_sms);
    let channels = shape.extents()[axis];
    if channels > 1 << 30 {
        return Err(error!(Unsupported, "axis {axis} has {channels} channels; the limit is 2^30"));
    }
    let mut extents = [1; MAX_DIMS];
    extents[..shape.extents().len()].copy_from_slice(shape.extents());
    let problem = BatchNorm {
        stage: Stage::Forward,
        dtype,
        parameter_dtype: dtype,
        running_dtype: dtype,
        ndim: shape.extents().len(),
        extents,
        channel_dim: axis,
        channels,
        training: desc.flags & FERROSTAT_BATCHNORM_EVAL == 0,
        relu: desc.flags & FERROSTAT_BATCHNORM_RELU != 0,
        eps: desc.eps,
        momentum: (desc.flags & FERROSTAT_BATCHNORM_CUMULATIVE == 0).then_some(desc.momentum),
        input: Tensor::default(),
        output: Tensor::default(),
        residual: Tensor::default(),
        grad_output: Tensor::default(),
        grad_input: Tensor::default(),
        grad_residual: Tensor::default(),
        mask: Tensor::default(),
        relu_bits: 0,
        weight: 0,
        bias: 0,
        running_mean: 0,
        running_var: 0,
        batches_tracked: 0,
        grad_weight: 0,
        grad_bias: 0,
        saved: 0,
        records: 0,
        ranks: 1,
        max_sms: desc.max_sms as u32,
    };
    Ok(Checked { problem, desc, shape, axis, placement })
}

/// Checks a call. `pointers` are the stage's arguments between the descriptor and the workspace.
pub(in crate::abi) unsafe fn check(
    desc: *const ferrostat_batchnorm_desc,
    stage: Stage,
    pointers: &[*const c_void],
) -> Result<Call> {
    // SAFETY: passed on from the caller.
    let mut call = unsafe { check_shape(desc) }?;
    call.problem.stage = stage;
    let training = call.problem.training;
    require!(
        training || matches!(stage, Stage::Forward | Stage::Apply | Stage::Backward),
        "this stage is for training; clear FERROSTAT_BATCHNORM_EVAL"
    );
    match (stage, pointers) {
        (Stage::Forward, &[input, output, saved]) => {
            require!(
                !training || call.problem.positions() != 1,
                "training needs more than 1 value per channel, but shape {:?} has 1",
                call.shape.extents()
            );
            call.input(input)?;
            call.output(output)?;
            call.running()?;
            call.problem.saved = call.placement.optional("saved", saved, 8)?;
        }
        (Stage::Statistics, &[input, record]) => {
            call.input(input)?;
            call.problem.records = call.placement.required("record", record, 8, call.problem.channels)?;
        }
        (Stage::Merge, &[records, saved]) => {
            call.records(records)?;
            call.saved(saved)?;
            call.running()?;
        }
        (Stage::Apply, &[input, saved, output]) => {
            call.input(input)?;
            call.saved(saved)?;
            call.output(output)?;
        }
        (Stage::Backward, &[input, grad_output, saved, grad_input, grad_weight, grad_bias]) => {
            call.backward_inputs(input, grad_output, saved)?;
            call.tensor_gradients(grad_input)?;
            call.parameter_gradients(grad_weight, grad_bias)?;
        }
        (Stage::BackwardReduce, &[input, grad_output, saved, record, grad_weight, grad_bias]) => {
            call.backward_inputs(input, grad_output, saved)?;
            call.problem.records = call.placement.required("record", record, 8, call.problem.channels)?;
            call.parameter_gradients(grad_weight, grad_bias)?;
        }
        (Stage::BackwardApply, &[input, grad_output, saved, records, grad_input]) => {
            call.backward_inputs(input, grad_output, saved)?;
            call.records(records)?;
            call.tensor_gradients(grad_input)?;
        }
        _ => return Err(error!(Invalid, "{} pointers are not what this stage takes", pointers.len())),
    }
    call.problem.collapse(&call.shape, call.axis);
    Ok(call.into_call())
}

impl Checked {
    pub(super) fn into_call(self) -> Call {
        Call { problem: Problem::BatchNorm(self.problem), placement: self.placement }
    }

    fn readable(
        &mut self,
        names: [&'static str; 2],
        data: *const c_void,
        strides: *const i64,
    ) -> Result<Tensor> {
        let address =
            self.placement.required(names[0], data, self.problem.dtype.size(), self.shape.elements())?;
        // SAFETY: `strides` is one of the descriptor's arrays.
        Ok(Tensor { address, strides: unsafe { descriptor::strides(names[1], &self.shape, strides) }? })
    }

    fn writable(
        &mut self,
        names: [&'static str; 2],
        data: *const c_void,
        strides: *const i64,
    ) -> Result<Tensor> {
        let tensor = self.readable(names, data, strides)?;
        require!(
            self.shape.is_injective(&tensor.strides),
            "{} {:?} overlap; each element of an output needs its own memory",
            names[1],
            &tensor.strides[..self.problem.ndim]
        );
        let BatchNorm { input, residual, grad_output, .. } = &self.problem;
        for (name, other) in [("input", input), ("residual", residual), ("grad_output", grad_output)] {
            require!(
                !other.is_present() || other.address != tensor.address || *other == tensor,
                "{} is {name} with other strides; in place, the strides must be the same",
                names[0]
            );
        }
        Ok(tensor)
    }

    fn per_channel(&mut self, name: &'static str, data: *const c_void, running: bool) -> Result<usize> {
        if data.is_null() {
            return Ok(0);
        }
        let (field, code, target) = if running {
            ("running_dtype", self.desc.running_dtype, &mut self.problem.running_dtype)
        } else {
            ("parameter_dtype", self.desc.parameter_dtype, &mut self.problem.parameter_dtype)
        };
        let (given, input) = (dtype(field, code)?, self.problem.dtype);
        require!(
            given == input || given == DType::F32,
            "{field} is {given:?}; use F32 or the input's {input:?}"
        );
        *target = given;
        self.placement.optional(name, data, given.size())
    }

    fn input(&mut self, input: *const c_void) -> Result<()> {
        self.problem.input = self.readable(["input", "strides"], input, self.desc.strides)?;
        if !self.desc.mask.is_null() && self.problem.input.is_present() {
            let mut extents: Vec<i64> = self.shape.extents().iter().map(|&extent| extent as i64).collect();
            extents[self.axis] = 1;
            self.problem.mask = Tensor {
                address: self.placement.optional("mask", self.desc.mask, 1)?,
                // SAFETY: one of the descriptor's arrays.
                strides: unsafe {
                    descriptor::strides("mask_strides", &Shape::new(&extents)?, self.desc.mask_strides)
                }?,
            };
        }
        Ok(())
    }

    /// The weight, the bias and the activation.
    fn transform(&mut self) -> Result<()> {
        self.problem.weight = self.per_channel("weight", self.desc.weight, false)?;
        self.problem.bias = self.per_channel("bias", self.desc.bias, false)?;
        if self.problem.relu && self.problem.input.is_present() {
            self.problem.relu_bits = self.placement.optional("relu_bits", self.desc.relu_bits, 1)?;
        }
        Ok(())
    }

    fn output(&mut self, output: *const c_void) -> Result<()> {
        let desc = self.desc;
        if !desc.residual.is_null() {
            self.problem.residual =
                self.readable(["residual", "residual_strides"], desc.residual, desc.residual_strides)?;
        }
        self.problem.output = self.writable(["output", "output_strides"], output, desc.output_strides)?;
        self.transform()
    }

    fn running(&mut self) -> Result<()> {
        let desc = self.desc;
        let tracks = !desc.running_mean.is_null();
        require!(tracks != desc.running_var.is_null(), "give both running_mean and running_var, or neither");
        self.problem.running_mean = self.per_channel("running_mean", desc.running_mean, true)?;
        self.problem.running_var = self.per_channel("running_var", desc.running_var, true)?;
        if !self.problem.training {
            require!(
                tracks || self.problem.channels == 0,
                "running_mean and running_var are null, but eval needs them"
            );
            return Ok(());
        }
        self.problem.batches_tracked = self.placement.optional("batches_tracked", desc.batches_tracked, 8)?;
        require!(
            !tracks || self.problem.momentum.is_some() || self.problem.batches_tracked != 0,
            "batches_tracked is null, but FERROSTAT_BATCHNORM_CUMULATIVE needs it"
        );
        Ok(())
    }

    fn saved(&mut self, saved: *const c_void) -> Result<()> {
        self.problem.saved = self.placement.required("saved", saved, 8, 2 * self.problem.channels)?;
        Ok(())
    }

    fn records(&mut self, records: *const c_void) -> Result<()> {
        let ranks = self.desc.ranks;
        require!(
            (1..=1 << 24).contains(&ranks),
            "ranks is {ranks}; give the number of records, from 1 to 2^24"
        );
        self.problem.ranks = ranks as u64;
        self.problem.records = self.placement.required("records", records, 8, self.problem.channels)?;
        Ok(())
    }

    fn backward_inputs(
        &mut self,
        input: *const c_void,
        grad_output: *const c_void,
        saved: *const c_void,
    ) -> Result<()> {
        let desc = self.desc;
        self.input(input)?;
        self.problem.grad_output =
            self.readable(["grad_output", "grad_output_strides"], grad_output, desc.grad_output_strides)?;
        self.saved(saved)?;
        self.transform()?;
        let added = !desc.residual.is_null() || !desc.grad_residual.is_null();
        require!(
            !(self.problem.relu && added && self.problem.input.is_present()) || self.problem.relu_bits != 0,
            "relu_bits is null, but the backward of ReLU after a residual needs what the forward wrote there"
        );
        Ok(())
    }

    fn tensor_gradients(&mut self, grad_input: *const c_void) -> Result<()> {
        let desc = self.desc;
        if !grad_input.is_null() {
            self.problem.grad_input =
                self.writable(["grad_input", "grad_input_strides"], grad_input, desc.grad_input_strides)?;
        }
        if !desc.grad_residual.is_null() {
            let names = ["grad_residual", "grad_residual_strides"];
            self.problem.grad_residual =
                self.writable(names, desc.grad_residual, desc.grad_residual_strides)?;
        }
        Ok(())
    }

    fn parameter_gradients(&mut self, grad_weight: *const c_void, grad_bias: *const c_void) -> Result<()> {
        self.problem.grad_weight = self.per_channel("grad_weight", grad_weight, false)?;
        self.problem.grad_bias = self.per_channel("grad_bias", grad_bias, false)?;
        Ok(())
    }
}
