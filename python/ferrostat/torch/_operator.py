"""Registers an operator, and picks the cheapest way to call it that is still right.

Plain tensors in eager mode go straight to the kernel, through an `autograd.Function` if they need
gradients. Whatever traces, transforms or subclasses gets the registered operator `torch.ops.ferrostat.*`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import Function, _SingleLevelFunction
from torch.compiler import is_dynamo_compiling

AnyFunction = Callable[..., Any]

_C: Any = torch._C
_transforms_are_active = _C._are_functorch_transforms_active
_dispatch_modes = _C._len_torch_dispatch_stack
_function_modes = _C._len_torch_function_stack
_jit_is_tracing = _C._is_tracing
_PLAIN = (torch.Tensor, torch.nn.Parameter)

_registry: Any = torch.library.Library("ferrostat", "FRAGMENT")  # type: ignore[no-untyped-call]


class Derivatives(NamedTuple):
    """Only an operator's first output is differentiable."""

    # (ctx, arguments, outputs): returns the tensors that the other two find in `ctx.saved_tensors`. Under
    # activation checkpointing they may read that only once.
    save: AnyFunction
    # (ctx, gradient): returns a tuple with the gradients of the leading arguments.
    backward: AnyFunction
    # (ctx, *tangents of the arguments): returns the output's tangent.
    jvp: AnyFunction
    # How many leading arguments have gradients.
    inputs: int = 1
    # Whether the other outputs only serve the derivatives, so that a caller gets the first alone.
    first_only: bool = False


def is_intercepted() -> bool:
    """Whether something traces or transforms this thread's operations, and so must see the operator."""
    return bool(
        is_dynamo_compiling()
        or _transforms_are_active()
        or _dispatch_modes()
        or _function_modes()
        or _jit_is_tracing()
        or forward_ad._current_level >= 0
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a kernel may take the tensor by its address."""
    try:
        # Meta tensors and lazy zeros have none.
        return type(tensor) in _PLAIN and tensor.data_ptr() != 0 and not tensor.is_neg()
    except RuntimeError:
        # A wrapper without storage, such as a batch of gradients.
        return False


def autograd_function(name: str, **methods: AnyFunction) -> Any:
    """The `apply` of an autograd function with these methods."""
    # Function adds to its base a key for compiled autograd, and a costly way around the dispatcher.
    methods["_compiled_autograd_key"] = Function._compiled_autograd_key
    attributes = {key: staticmethod(method) for key, method in methods.items()}
    function = cast(Any, type(name, (_SingleLevelFunction,), attributes))
    # The engine calls this. The inherited one chooses between `backward` and `vjp` anew each time.
    function._backward_cls.apply = methods["backward"]
    return function.apply


def _functions(
    op: Any, kernel: AnyFunction, below_autograd: AnyFunction, derivatives: Derivatives
) -> tuple[AnyFunction, AnyFunction]:
    """The `apply` of two autograd functions: one for plain tensors, and one inside the dispatcher."""
    save, backward, jvp, _, first_only = derivatives
    others = len(op._schema.returns) - 1
    nones = (None,) * (len(op._schema.arguments) + others + 1)

    def plain_forward(ctx: Any, *given: Any) -> Any:
        # `given` is the inputs with gradients, then a tuple of all arguments: autograd pays for each one.
        outputs = kernel(*given[-1])
        ctx.save_for_backward(*save(ctx, given[-1], outputs))
        if first_only:
            return outputs[0]
        ctx.set_materialize_grads(False)
        return outputs

    def dispatched_forward(ctx: Any, *given: Any) -> Any:
        # Autograd has switched both its modes off, but transforms further out need them as they were.
        *arguments, (backward_mode, forward_mode) = given
        with torch.set_grad_enabled(backward_mode), forward_ad._set_fwd_grad_enabled(forward_mode):
            outputs = below_autograd(*arguments)
        saved = save(ctx, arguments, outputs)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        if others:
            ctx.mark_non_differentiable(*[other for other in outputs[1:] if other is not None])
        return outputs

    def gradients(ctx: Any, gradient: torch.Tensor | None, *_: None) -> tuple[torch.Tensor | None, ...]:
        leading = () if gradient is None else backward(ctx, gradient)
        return leading + nones[len(leading) : len(ctx.needs_input_grad)]

    def tangents(ctx: Any, *given: torch.Tensor | None) -> Any:
        tangent = jvp(ctx, *given)
        return (tangent, *nones[:others]) if others else tangent

    name = op._schema.name.title().replace("::", "").replace("_", "")
    return (
        autograd_function(name, forward=plain_forward, backward=gradients, jvp=tangents),
        autograd_function(name, forward=dispatched_forward, backward=gradients, jvp=tangents),
    )


def define(
    signature: str,
    kernel: AnyFunction,
    fake: AnyFunction,
    vmap: AnyFunction | None = None,
    derivatives: Derivatives | None = None,
    functional: AnyFunction | None = None,
) -> AnyFunction:
    """Registers `ferrostat::<signature>`, whose tensors come first, and returns a function that calls it.

    `functional` stands in for an operator that writes its arguments, wherever PyTorch removes mutation.
    A released operator keeps its signature, or takes a new name: compiled graphs on disk still call it.
    """
    name = _registry.define(signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    op = getattr(torch.ops.ferrostat, name).default
    tensors = sum("Tensor" in str(argument.type) for argument in op._schema.arguments)

    def below_autograd(*arguments: Any) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def refuse(*_: Any) -> Any:
        raise NotImplementedError(f"ferrostat::{name} has no derivative")

    apply_plain, apply_dispatched = (
        _functions(op, kernel, below_autograd, derivatives) if derivatives else (refuse, refuse)
    )
    inputs, first_only = (derivatives.inputs, derivatives.first_only) if derivatives else (0, False)

    def with_autograd(*arguments: Any) -> Any:
        modes = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()
        # Compiled code starts forward-mode AD without telling `forward_ad`, and to ask a tensor for its
        # tangent would add to the traced graph. An autograd function finds out by itself.
        dual = modes[1] and (derivatives is not None or any(map(has_tangent, arguments[:tensors])))
        if dual or (modes[0] and _C._any_requires_grad(*arguments)):
            # Like a built-in operator's, this runs once for each level of torch.func.
            with enable_single_level_autograd_function():
                return apply_dispatched(*arguments, modes)
        return below_autograd(*arguments)

    _registry.impl(name, _disable_dynamo(with_autograd), "Autograd")
    for backend in ("CPU", "CUDA"):
        _registry.impl(name, _disable_dynamo(kernel), backend)
    if functional is not None:
        _registry.impl(name, _disable_dynamo(functional), "Functionalize")
    torch.library.register_fake(op, fake, lib=_registry)
    if vmap is not None:
        torch.library.register_vmap(op, vmap, lib=_registry)

    def call(*arguments: Any) -> Any:
        if is_intercepted():
            compute = op
        else:
            compute, tracked = kernel, False
            for tensor in arguments[:tensors]:
                if tensor is None:
                    continue
                if not is_plain(tensor):
                    compute = op
                    break
                tracked = tracked or tensor.requires_grad
            if tracked and compute is kernel and torch.is_grad_enabled():
                return apply_plain(*arguments[:inputs], arguments)
        return compute(*arguments)[0] if first_only else compute(*arguments)

    return call


def has_tangent(tensor: torch.Tensor | None) -> bool:
    if tensor is None or forward_ad._current_level < 0:
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def batch_first(tensor: torch.Tensor, dim: int | None, size: int) -> torch.Tensor:
    """A view with vmap's dimension in front."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def one_by_one(op: AnyFunction, size: int, dims: Sequence[int | None], arguments: Sequence[Any]) -> Any:
    """A vmap rule for any operator that returns a tuple."""
    pairs = list(zip(arguments, dims, strict=True))
    results = [
        op(*(a.select(dim, i) if isinstance(dim, int) else a for a, dim in pairs)) for i in range(size)
    ]
    outputs = tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*results, strict=True))
    return outputs, tuple(None if output is None else 0 for output in outputs)
