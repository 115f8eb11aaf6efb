"""Batchnorm and its stages on real tensors, and on fake ones. Both check with the same function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferrostat import _abi
from ferrostat.torch._batchnorm_plan import (
    Call,
    MaybeTensor,
    Planned,
    check,
    check_forward,
    meta_of,
    plan_backward,
    plan_forward,
    plan_stage,
    result_strides,
)
from ferrostat.torch._library import Plan, Shape, same_device

_c = _abi.library


def _dense(*vectors: MaybeTensor) -> list[Any]:
    return [None if vector is None else vector.contiguous() for vector in vectors]


def _copy_back(buffers: Sequence[MaybeTensor], copies: Sequence[Tensor]) -> None:
    for buffer, copy in zip(buffers, copies, strict=True):
        if buffer is not None and buffer is not copy:
            buffer.copy_(copy)


def _descriptor(plan: Plan, weight: MaybeTensor, bias: MaybeTensor, mask: MaybeTensor) -> Any:
    desc = plan.descriptor()
    if weight is not None:
        desc.weight = weight.data_ptr()
    if bias is not None:
        desc.bias = bias.data_ptr()
    if mask is not None:
        desc.mask = mask.data_ptr()
    return desc


def _set_running(
    desc: Any, running_mean: MaybeTensor, running_var: MaybeTensor, counter: MaybeTensor
) -> None:
    if running_mean is not None and running_var is not None:
        desc.running_mean = running_mean.data_ptr()
        desc.running_var = running_var.data_ptr()
    if counter is not None:
        desc.batches_tracked = counter.data_ptr()


def _set_residual(desc: Any, planned: Planned, residual: Tensor, relu: bool) -> MaybeTensor:
    """Returns the ReLU's bits. Without a residual there are none: the backward has the input anyway."""
    desc.residual = residual.data_ptr()
    if not relu:
        return None
    bits = planned.plan.allocator()(*planned.bits)
    desc.relu_bits = bits.data_ptr()
    return bits


def _fake_outputs(call: Call, input: Tensor) -> tuple[Tensor, MaybeTensor]:
    output = input.new_empty_strided(input.shape, result_strides(call.input))
    if not call.relu or call.residual is None:
        return output, None
    lanes = 16 // input.itemsize
    return output, input.new_empty((input.numel() + lanes - 1) // lanes, dtype=torch.uint8)


def forward(
    input: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    residual: MaybeTensor,
    mask: MaybeTensor,
    running_mean: MaybeTensor,
    running_var: MaybeTensor,
    counter: MaybeTensor,
    training: bool,
    momentum: float | None,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor, MaybeTensor]:
    """Returns the output, the means and inverse deviations, and the ReLU's bits."""
    planned = plan_forward(
        input, weight, bias, residual, mask, running_mean, running_var, counter, training, momentum, eps, relu
    )
    if planned.strided:
        weight, bias, mean, variance = _dense(weight, bias, running_mean, running_var)
        outputs = forward(
            input, weight, bias, residual, mask, mean, variance, counter, training, momentum, eps, relu
        )
        if training:
            _copy_back((running_mean, running_var), (mean, variance))
        return outputs
    plan = planned.plan
    desc = _descriptor(plan, weight, bias, mask)
    _set_running(desc, running_mean, running_var, counter)
    bits = None if residual is None else _set_residual(desc, planned, residual, relu)
    empty = plan.allocator()
    output, saved = empty(*planned.result), empty(*planned.saved)
    if not training and (running_mean is None or running_var is None):
        # PyTorch lets an empty input pass without them.
        return output, saved.zero_(), bits
    plan.run(_c.ferrostat_batchnorm_forward, desc, input.data_ptr(), output.data_ptr(), saved.data_ptr())
    return output, saved, bits


def checked_forward(input: Tensor, *arguments: Any) -> Call:
    """Checks the arguments of `forward` without a plan, so their extents may be symbolic."""
    weight, bias, residual, mask, mean, variance, counter = map(meta_of, arguments[:7])
    meta: Any = meta_of(input)
    call = Call(meta, weight, bias, mean, variance, counter, residual, mask, None, *arguments[7:])
    check(call)
    check_forward(call, False)
    return call


def fake_forward(input: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, MaybeTensor]:
    output, bits = _fake_outputs(checked_forward(input, *arguments), input)
    return output, input.new_empty((2, input.shape[1]), dtype=torch.float64), bits


def _zero_moments(input: Tensor) -> Tensor:
    """Two running buffers, which a momentum of 1 turns into the batch's means and unbiased variances."""
    return input.new_zeros((2, input.shape[1]), dtype=torch.promote_types(input.dtype, torch.float32))


def forward_with_moments(input: Tensor, *arguments: Any) -> tuple[MaybeTensor, ...]:
    """`forward` in training, which also returns the batch's moments and writes no argument."""
    weight, bias, residual, mask, eps, relu = arguments
    moments = _zero_moments(input)
    mean, variance = moments.unbind()
    return *forward(input, weight, bias, residual, mask, mean, variance, None, True, 1.0, eps, relu), moments


def fake_forward_with_moments(input: Tensor, *arguments: Any) -> tuple[MaybeTensor, ...]:
    outputs = fake_forward(input, *arguments[:4], None, None, None, True, 1.0, *arguments[4:])
    return *outputs, _zero_moments(input)


def _check_internal(name: str, tensor: Tensor, plan: Plan, shape: Shape, dtype: torch.dtype) -> int:
    """The address of a tensor that an earlier stage made. Saved-tensor hooks may have replaced it."""
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_contiguous():
        raise RuntimeError(f"{name} must be a contiguous {dtype} tensor of shape {shape}")
    same_device(name, tensor.device, plan.device)
    return tensor.data_ptr()


def backward(
    input: Tensor,
    grad_output: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    mask: MaybeTensor,
    saved: Tensor,
    bits: MaybeTensor,
    records: MaybeTensor,
    training: bool,
    relu: bool,
    wanted: Sequence[bool],
) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:
    """The gradients of the input, weight, bias and residual, and this rank's record, as `wanted` says.

    Across ranks it runs twice: for the record and the parameters, then with all ranks' `records` for the rest.
    """
    planned = plan_backward(input, grad_output, weight, bias, mask, training, relu)
    if planned.strided:
        weight, bias = _dense(weight, bias)
    plan = planned.plan
    desc = _descriptor(plan, weight, bias, mask)
    saved = saved.contiguous()
    if bits is not None:
        desc.relu_bits = _check_internal("bits", bits, plan, planned.bits[0], torch.uint8)
    saved_pointer = _check_internal("saved", saved, plan, planned.saved[0], torch.float64)
    inputs = (input.data_ptr(), grad_output.data_ptr(), saved_pointer)
    grad_input = grad_weight = grad_bias = grad_residual = record = None
    input_pointer = weight_pointer = bias_pointer = None
    empty = plan.allocator()
    if wanted[0]:
        grad_input = empty(*planned.result)
        input_pointer = grad_input.data_ptr()
    if wanted[1]:
        grad_weight = empty(*planned.vector)
        weight_pointer = grad_weight.data_ptr()
    if wanted[2]:
        grad_bias = empty(*planned.vector)
        bias_pointer = grad_bias.data_ptr()
    if wanted[3]:
        grad_residual = empty(*planned.result)
        desc.grad_residual = grad_residual.data_ptr()
    if wanted[4]:
        record = empty(*planned.record)
        function = _c.ferrostat_batchnorm_backward_reduce
        plan.run(function, desc, *inputs, record.data_ptr(), weight_pointer, bias_pointer)
    elif records is not None:
        pointer = _set_records(desc, planned, records)
        plan.run(_c.ferrostat_batchnorm_backward_apply, desc, *inputs, pointer, input_pointer)
    else:
        plan.run(_c.ferrostat_batchnorm_backward, desc, *inputs, input_pointer, weight_pointer, bias_pointer)
    return grad_input, grad_weight, grad_bias, grad_residual, record


def fake_backward(
    input: Tensor, grad_output: Tensor, weight: MaybeTensor, bias: MaybeTensor, *rest: Any
) -> tuple[MaybeTensor, ...]:
    meta: Any = meta_of(input)
    dtype, _ = check(Call(meta, meta_of(weight), meta_of(bias), grad_output=meta_of(grad_output)))
    wanted = rest[-1]
    results = [input.new_empty_strided(input.shape, result_strides(meta)) for _ in range(2)]
    vectors = [input.new_empty(input.shape[1], dtype=dtype) for _ in range(2)]
    outputs = (results[0], *vectors, results[1], fake_statistics(input, None))
    return tuple(output if want else None for output, want in zip(outputs, wanted, strict=True))


def _set_records(desc: Any, planned: Planned, records: Tensor) -> int:
    desc.ranks = len(records)
    return _check_internal("records", records, planned.plan, (len(records), *planned.record[0]), torch.int64)


def statistics(input: Tensor, mask: MaybeTensor) -> Tensor:
    """This rank's record. It is typed int64, so that no collective or hook rounds it."""
    planned = plan_stage("statistics", meta_of(input), None, None, None, None, None, None, meta_of(mask))
    plan = planned.plan
    record = plan.allocator()(*planned.record)
    desc = _descriptor(plan, None, None, mask)
    plan.run(_c.ferrostat_batchnorm_statistics, desc, input.data_ptr(), record.data_ptr())
    return record


def fake_statistics(input: Tensor, mask: MaybeTensor) -> Tensor:
    return input.new_empty(1 + 2 * input.shape[1], dtype=torch.int64)


def merge(
    input: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    residual: MaybeTensor,
    mask: MaybeTensor,
    records: Tensor,
    running_mean: MaybeTensor,
    running_var: MaybeTensor,
    counter: MaybeTensor,
    momentum: float | None,
    eps: float,
) -> Tensor:
    """Returns the means and inverse deviations over all ranks, and updates the buffers.

    It takes the next stage's operands to check them, so that a refused call leaves the buffers alone.
    """
    planned = plan_stage(
        "merge", meta_of(input), meta_of(weight), meta_of(bias), meta_of(running_mean), meta_of(running_var),
        meta_of(counter), meta_of(residual), meta_of(mask), None, True, momentum, eps,
    )  # fmt: skip
    plan = planned.plan
    desc = plan.descriptor()
    mean, variance = _dense(running_mean, running_var)
    _set_running(desc, mean, variance, counter)
    saved = plan.allocator()(*planned.saved)
    plan.run(_c.ferrostat_batchnorm_merge, desc, _set_records(desc, planned, records), saved.data_ptr())
    _copy_back((running_mean, running_var), (mean, variance))
    return saved


def checked_merge(input: Tensor, *arguments: Any) -> None:
    """Checks the arguments of `merge` without a plan, so their extents may be symbolic."""
    weight, bias, residual, mask, _, mean, variance, counter = map(meta_of, arguments[:8])
    meta: Any = meta_of(input)
    call = Call(meta, weight, bias, mean, variance, counter, residual, mask, None, True, *arguments[8:])
    check(call)
    check_forward(call, True)


def fake_merge(input: Tensor, *_: Any) -> Tensor:
    return input.new_empty((2, input.shape[1]), dtype=torch.float64)


def merge_with_moments(input: Tensor, records: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`merge`, which also returns the moments over all ranks and writes no argument."""
    moments = _zero_moments(input)
    mean, variance = moments.unbind()
    return merge(input, None, None, None, None, records, mean, variance, None, 1.0, eps), moments


def fake_merge_with_moments(input: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return fake_merge(input), _zero_moments(input)


def apply(
    input: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    residual: MaybeTensor,
    mask: MaybeTensor,
    saved: Tensor,
    relu: bool,
) -> tuple[Tensor, MaybeTensor]:
    """Returns the output and the ReLU's bits."""
    weight, bias = _dense(weight, bias)
    planned = plan_stage(
        "apply", meta_of(input), meta_of(weight), meta_of(bias), None, None, None, meta_of(residual),
        meta_of(mask), None, True, 0.0, 0.0, relu,
    )  # fmt: skip
    plan = planned.plan
    desc = _descriptor(plan, weight, bias, mask)
    bits = None if residual is None else _set_residual(desc, planned, residual, relu)
    saved_pointer = _check_internal("saved", saved, plan, planned.saved[0], torch.float64)
    output = plan.allocator()(*planned.result)
    plan.run(_c.ferrostat_batchnorm_apply, desc, input.data_ptr(), saved_pointer, output.data_ptr())
    return output, bits


def fake_apply(
    input: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    residual: MaybeTensor,
    mask: MaybeTensor,
    saved: Tensor,
    relu: bool,
) -> tuple[Tensor, MaybeTensor]:
    meta: Any = meta_of(input)
    call = Call(
        meta, meta_of(weight), meta_of(bias), residual=meta_of(residual), mask=meta_of(mask), relu=relu
    )
    check(call)
    return _fake_outputs(call, input)
