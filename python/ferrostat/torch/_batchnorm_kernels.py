"""Batchnorm and its stages on real tensors, and on fake ones. Both check with the same function.

Channels are dimension 1. A mask has the input's shape with 1 there.
"""

import functools
import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrostat import _abi
from ferrostat.torch._library import DTYPES, FLOATS, PLANS, Plan, Shape, dense_strides, int64s, same_device
from ferrostat.torch._symbolic import is_known, is_less, require, same_shape

# A tensor's shape, strides, type and device.
Meta = tuple[Shape, Shape, torch.dtype, torch.device]
MaybeTensor = Tensor | None

_c = _abi.library
# What `set_max_sms` set, or 0.
sm_cap = 0


def set_max_sms(count: int | None) -> None:
    """Caps the multiprocessors that batchnorm occupies, so that a collective can run beside it.

    The cap holds for every thread of the process. None lifts it.
    """
    global sm_cap
    if count is not None and (
        isinstance(count, bool) or not isinstance(count, Integral) or not 0 < count < 1 << 31
    ):
        raise ValueError(f"count must be a positive int, or None for all multiprocessors, but got {count!r}")
    sm_cap = int(count or 0)


def get_max_sms() -> int | None:
    """The cap that `set_max_sms` set, or None."""
    return sm_cap or None


def _meta(tensor: MaybeTensor) -> Meta | None:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


class Call(NamedTuple):
    """Everything about a call but its addresses. What a stage does not use is left out."""

    input: Meta
    weight: Meta | None = None
    bias: Meta | None = None
    running_mean: Meta | None = None
    running_var: Meta | None = None
    counter: Meta | None = None
    residual: Meta | None = None
    mask: Meta | None = None
    grad_output: Meta | None = None
    training: bool = True
    momentum: float | None = 0.0
    eps: float = 0.0
    relu: bool = False


def _check_vectors(call: Call, *names: str) -> torch.dtype:
    """Returns the type that the named per-channel tensors share."""
    shape, _, dtype, _ = call.input
    given = {name: meta for name in names if (meta := getattr(call, name)) is not None}
    for name, (found_shape, _, found_dtype, _) in given.items():
        if tuple(found_shape) != (shape[1],):
            found = found_shape[0] if len(found_shape) == 1 else f"shape {tuple(found_shape)}"
            raise RuntimeError(f"{name} should contain {shape[1]} elements not {found}")
        if found_dtype not in (dtype, torch.float32):
            raise RuntimeError(f"{name} must be torch.float32 or the input's {dtype}, but is {found_dtype}")
    dtypes: list[torch.dtype] = [meta[2] for meta in given.values()] or [dtype]
    if dtypes[0] != dtypes[-1]:
        raise RuntimeError(f"{' and '.join(names)} must have one type, but are {dtypes[0]} and {dtypes[-1]}")
    return dtypes[0]


def _check_like(name: str, meta: Meta | None, shape: Sequence[int], dtype: torch.dtype) -> None:
    if meta is not None:
        require(
            meta[2] == dtype and same_shape(meta[0], shape),
            RuntimeError,
            lambda: (
                f"{name} must be {dtype} of shape {tuple(shape)}, but is {meta[2]} of shape {tuple(meta[0])}"
            ),
        )


def _check(call: Call) -> tuple[torch.dtype, torch.dtype]:
    """Returns the types of the parameters and of the running buffers."""
    shape, _, dtype, device = call.input
    if len(shape) < 2:
        raise RuntimeError(f"batch_norm needs an input of shape (N, C, ...), but got {tuple(shape)}")
    if dtype not in FLOATS:
        raise NotImplementedError(f"batch_norm takes float16, bfloat16, float32 and float64, not {dtype}")
    for name, meta in zip(call._fields, call, strict=True):
        if isinstance(meta, tuple):
            same_device(name, meta[3], device)
    _check_like("residual", call.residual, shape, dtype)
    _check_like("grad_output", call.grad_output, shape, dtype)
    _check_like("mask", call.mask, (shape[0], 1, *shape[2:]), torch.bool)
    _check_like("num_batches_tracked", call.counter, (), torch.int64)
    return _check_vectors(call, "weight", "bias"), _check_vectors(call, "running_mean", "running_var")


def _check_forward(call: Call, across_ranks: bool) -> None:
    shape = call.input[0]
    if call.training and not across_ranks:
        require(
            math.prod((*shape[:1], *shape[2:])) != 1,
            ValueError,
            lambda: f"Expected more than 1 value per channel when training, got input size {shape}",
        )
    if not (call.eps > 0 or (call.eps == 0 and not call.training)):
        raise ValueError(f"batch_norm eps must be positive, but got {call.eps}")
    if not call.training and None in (call.running_mean, call.running_var) and math.prod(shape) != 0:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    if (call.running_mean is None) != (call.running_var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if call.momentum is not None and not math.isfinite(call.momentum):
        raise RuntimeError(f"momentum is {call.momentum}; it must be finite")
    if not call.training or call.running_mean is None or call.running_var is None:
        return
    if call.momentum is None and call.counter is None:
        raise RuntimeError("a cumulative average needs num_batches_tracked")
    for name, meta in (("running_mean", call.running_mean), ("running_var", call.running_var)):
        if meta[1][0] == 0 and shape[1] > 1:
            raise RuntimeError(f"{name} is updated in place, so it must not be an expanded tensor")


def memory_order(strides: Sequence[int]) -> list[int]:
    """The dimensions, slowest first. Written out, because `sorted` cannot take symbolic strides."""
    order: list[int] = []
    for dim, stride in enumerate(strides):
        order.insert(sum(1 for other in order if not is_less(strides[other], stride)), dim)
    return order


def _result_strides(input: Meta) -> Shape:
    """The layout that PyTorch's own kernels give the output: on the CPU, contiguous or channels-last."""
    shape, strides, _, device = input
    dims = range(len(shape))

    def follows(order: Sequence[int]) -> bool:
        spread = [strides[dim] for dim in order if not is_known(shape[dim] == 1)]
        return not any(is_less(slow, fast) or is_known(fast == 0) for slow, fast in pairwise(spread))

    channels_last = [0, *dims[2:], 1]
    if follows(dims):
        # Where extents of 1 make both formats fit, the input's strides tell which was meant.
        meant_last = len(shape) in (4, 5) and all(
            is_known(a == b) for a, b in zip(strides, dense_strides(shape, channels_last), strict=True)
        )
        return dense_strides(shape, channels_last if meant_last else None)
    if len(shape) in (4, 5) and follows(channels_last):
        return dense_strides(shape, channels_last)
    order = memory_order(strides)
    return dense_strides(shape, order if device.type == "cuda" and follows(order) else None)


class Planned(NamedTuple):
    plan: Plan
    # Arguments of `Plan.allocator()`.
    result: tuple[Shape, Shape, torch.dtype]
    vector: tuple[Shape, Shape, torch.dtype]
    saved: tuple[Shape, Shape, torch.dtype]
    record: tuple[Shape, Shape, torch.dtype]
    bits: tuple[Shape, Shape, torch.dtype]
    # Whether a per-channel tensor has gaps, which the library does not take.
    strided: bool


@functools.lru_cache(PLANS)
def _plan(stage: str, max_sms: int, *fields: Any) -> Planned:
    call = Call(*fields)
    parameter_dtype, running_dtype = _check(call)
    if stage in ("forward", "merge"):
        _check_forward(call, stage == "merge")
    shape, _, dtype, _ = call.input
    strides, channels = _result_strides(call.input), shape[1]
    given = {"residual": call.residual, "mask": call.mask, "grad_output": call.grad_output}
    plan = Plan(
        _abi.BatchnormDesc,
        _c.ferrostat_batchnorm_workspace,
        *call.input,
        flags=(0 if call.training else _abi.BATCHNORM_EVAL)
        | (_abi.BATCHNORM_RELU if call.relu else 0)
        | (_abi.BATCHNORM_CUMULATIVE if call.momentum is None else 0),
        axis=1,
        max_sms=max_sms,
        parameter_dtype=DTYPES[parameter_dtype],
        running_dtype=DTYPES[running_dtype],
        eps=call.eps,
        momentum=call.momentum or 0.0,
        **{f"{name}_strides": int64s(meta[1]) for name, meta in given.items() if meta is not None},
        **{f"{name}_strides": int64s(strides) for name in ("output", "grad_input", "grad_residual")},
    )
    vectors = (call.weight, call.bias, call.running_mean, call.running_var)
    return Planned(
        plan,
        result=(tuple(shape), strides, dtype),
        vector=((channels,), (1,), parameter_dtype),
        saved=((2, channels), dense_strides((2, channels)), torch.float64),
        record=((1 + 2 * channels,), (1,), torch.int64),
        bits=((plan.size(_c.ferrostat_batchnorm_relu_bits_size),), (1,), torch.uint8),
        strided=channels > 1 and any(meta is not None and meta[1] != (1,) for meta in vectors),
    )


def plan_forward(
    input: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    residual: MaybeTensor,
    mask: MaybeTensor,
    running_mean: MaybeTensor,
    running_var: MaybeTensor,
    counter: MaybeTensor,
    *options: Any,
) -> Planned:
    return _plan(
        "forward", sm_cap, _meta(input), _meta(weight), _meta(bias), _meta(running_mean), _meta(running_var),
        _meta(counter), _meta(residual), _meta(mask), None, *options,
    )  # fmt: skip


def plan_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    mask: MaybeTensor,
    training: bool,
    relu: bool,
) -> Planned:
    return _plan(
        "backward", sm_cap, _meta(input), _meta(weight), _meta(bias), None, None, None, None, _meta(mask),
        _meta(grad_output), training, 0.0, 0.0, relu,
    )  # fmt: skip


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
    output = input.new_empty_strided(input.shape, _result_strides(call.input))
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
    weight, bias, residual, mask, mean, variance, counter = map(_meta, arguments[:7])
    meta: Any = _meta(input)
    call = Call(meta, weight, bias, mean, variance, counter, residual, mask, None, *arguments[7:])
    _check(call)
    _check_forward(call, False)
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
    meta: Any = _meta(input)
    dtype, _ = _check(Call(meta, _meta(weight), _meta(bias), grad_output=_meta(grad_output)))
    wanted = rest[-1]
    results = [input.new_empty_strided(input.shape, _result_strides(meta)) for _ in range(2)]
    vectors = [input.new_empty(input.shape[1], dtype=dtype) for _ in range(2)]
    outputs = (results[0], *vectors, results[1], fake_statistics(input, None))
    return tuple(output if want else None for output, want in zip(outputs, wanted, strict=True))


def _set_records(desc: Any, planned: Planned, records: Tensor) -> int:
    desc.ranks = len(records)
    return _check_internal("records", records, planned.plan, (len(records), *planned.record[0]), torch.int64)


def statistics(input: Tensor, mask: MaybeTensor) -> Tensor:
    """This rank's record. It is typed int64, so that no collective or hook rounds it."""
    planned = _plan("statistics", sm_cap, _meta(input), None, None, None, None, None, None, _meta(mask))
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
    planned = _plan(
        "merge", sm_cap, _meta(input), _meta(weight), _meta(bias), _meta(running_mean), _meta(running_var),
        _meta(counter), _meta(residual), _meta(mask), None, True, momentum, eps,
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
    weight, bias, residual, mask, _, mean, variance, counter = map(_meta, arguments[:8])
    meta: Any = _meta(input)
    call = Call(meta, weight, bias, mean, variance, counter, residual, mask, None, True, *arguments[8:])
    _check(call)
    _check_forward(call, True)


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
    planned = _plan(
        "apply", sm_cap, _meta(input), _meta(weight), _meta(bias), None, None, None, _meta(residual),
        _meta(mask), None, True, 0.0, 0.0, relu,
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
    meta: Any = _meta(input)
    call = Call(meta, _meta(weight), _meta(bias), residual=_meta(residual), mask=_meta(mask), relu=relu)
    _check(call)
    return _fake_outputs(call, input)
