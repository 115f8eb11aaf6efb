"""Registers an operator, and picks the cheapest way to call it that is still right.

Plain tensors in eager mode go straight to the kernel, through an `autograd.Function` if they need
gradients. Whatever traces, transforms or subclasses gets the registered operator `torch.ops.ferrostat.*`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

AnyFunction = Callable[..., Any]

_C: Any = torch._C
_has_storage = _C._has_storage
_transforms_are_active = _C._are_functorch_transforms_active
_dispatch_modes = _C._len_torch_dispatch_stack
_function_modes = _C._len_torch_function_stack
_jit_is_tracing = _C._is_tracing
_PLAIN = (torch.Tensor, torch.nn.Parameter)

_registry = torch.library.Library("ferrostat", "FRAGMENT")  # type: ignore[no-untyped-call]


class Derivatives(NamedTuple):
    """Only an operator's first output is differentiable."""

    # (ctx, arguments, outputs): returns the tensors that the other two find in `ctx.saved_tensors`.
    save: AnyFunction
    # (ctx, gradient): returns a tuple with the gradients of the leading arguments.
    backward: AnyFunction
    # (ctx, *tangents of the arguments): returns the output's tangent.
    jvp: AnyFunction


def _functions(name: str, op: AnyFunction, schema: Any, derivatives: Derivatives) -> tuple[Any, Any]:
    """Two `apply` functions: one for autograd, whose last argument computes, and one for `torch.func`."""
    save, backward, jvp = derivatives
    auxiliaries = len(schema.returns) - 1
    nones = (None,) * (len(schema.arguments) + 1)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.set_materialize_grads(False)
        saved = save(ctx, inputs, output)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        if auxiliaries:
            ctx.mark_non_differentiable(*[other for other in output[1:] if other is not None])

    def forward(ctx: Any, *arguments: Any) -> Any:
        compute, arguments = arguments[-1], arguments[:-1]
        outputs = compute(*arguments)
        setup_context(ctx, arguments, outputs)
        return outputs

    def gradients(ctx: Any, gradient: torch.Tensor | None, *_: None) -> tuple[torch.Tensor | None, ...]:
        leading = () if gradient is None else backward(ctx, gradient)
        return leading + nones[len(leading) : len(ctx.needs_input_grad)]

    def tangents(ctx: Any, *given: torch.Tensor | None) -> Any:
        tangent = jvp(ctx, *given)
        return (tangent, *nones[:auxiliaries]) if auxiliaries else tangent

    def subclass(attributes: dict[str, Any], **methods: AnyFunction) -> Any:
        methods |= {"backward": gradients, "jvp": tangents}
        attributes |= {key: staticmethod(method) for key, method in methods.items()}
        return type(f"Ferrostat{name.title().replace('_', '')}", (torch.autograd.Function,), attributes)

    plain = subclass({}, forward=forward)
    transformed = subclass(
        {"generate_vmap_rule": True}, forward=lambda *given: op(*given), setup_context=setup_context
    )
    # Function.apply only adds what torch.func needs, and that doubles the cost.
    return super(torch.autograd.Function, plain).apply, transformed.apply  # type: ignore[misc]


def define(
    signature: str,
    kernel: AnyFunction,
    fake: AnyFunction,
    vmap: AnyFunction | None = None,
    derivatives: Derivatives | None = None,
) -> AnyFunction:
    """Registers `ferrostat::<signature>`, whose tensors come first, and returns a function that calls it."""
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    name = _registry.define(signature, tags=tags)  # type: ignore[no-untyped-call]
    op = getattr(torch.ops.ferrostat, name).default
    tensors = sum("Tensor" in str(argument.type) for argument in op._schema.arguments)
    opaque_kernel = torch._disable_dynamo(kernel)
    _registry.impl(name, opaque_kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(op, fake, lib=_registry)
    if vmap is not None:
        torch.library.register_vmap(op, vmap, lib=_registry)
    apply, apply_transformed = _functions(name, op, op._schema, derivatives) if derivatives else (None, op)

    def below_autograd(*arguments: Any) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def with_autograd(*arguments: Any) -> Any:
        tracked = torch.is_grad_enabled() and _C._any_requires_grad(*arguments)
        if not tracked and forward_ad._current_level < 0:
            return below_autograd(*arguments)
        if apply is None:
            raise NotImplementedError(f"ferrostat::{name} has no derivative; call it on detached tensors")
        return apply(*arguments, below_autograd)

    _registry.impl(name, with_autograd, "Autograd")  # type: ignore[no-untyped-call]

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling():
            return op(*arguments)
        if _transforms_are_active():
            return apply_transformed(*arguments)
        if _dispatch_modes() or _function_modes() or _jit_is_tracing():
            return op(*arguments)
        tracked = False
        for tensor in arguments[:tensors]:
            if tensor is not None:
                if type(tensor) not in _PLAIN or not _has_storage(tensor) or tensor.is_neg():
                    return op(*arguments)
                tracked = tracked or tensor.requires_grad
        if arguments[0].is_meta:
            return op(*arguments)
        if (tracked and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
            return op(*arguments) if apply is None else apply(*arguments, kernel)
        return kernel(*arguments)

    return call


def batch_first(tensor: torch.Tensor, dim: int | None, size: int) -> torch.Tensor:
    """A view with vmap's dimension in front."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def one_by_one(op: AnyFunction, size: int, dims: Sequence[int | None], arguments: Sequence[Any]) -> Any:
    """A vmap rule for any operator that returns a tuple."""
    pairs = list(zip(arguments, dims, strict=True))
    results = [op(*(a if dim is None else a.select(dim, i) for a, dim in pairs)) for i in range(size)]
    outputs = tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*results, strict=True))
    return outputs, tuple(None if output is None else 0 for output in outputs)
