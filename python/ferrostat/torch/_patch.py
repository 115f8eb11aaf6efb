"""Puts ferrostat's functions in the place of PyTorch's, and takes them out again."""

import functools
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from typing_extensions import Self

from ferrostat.torch import _select
from ferrostat.torch._batchnorm import batch_norm
from ferrostat.torch._library import DEVICE_TYPES, DTYPES, MAX_DIMS

AnyFunction = Callable[..., Any]

_SELECTIONS = ("topk", "median", "nanmedian", "kthvalue", "quantile", "nanquantile")
# Other subclasses, such as DTensor, know PyTorch's operators and not ours.
_ORDINARY = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_INHERITED = object()
# PyTorch's argument parser takes these, though its signatures do not show them.
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}

_lock = threading.Lock()
_holders: set[object] = set()
_replaced: list[tuple[object, str, object]] = []


def _is_supported(arguments: tuple[Any, ...]) -> bool:
    for argument in arguments:
        if isinstance(argument, Tensor) and (
            type(argument) not in _ORDINARY
            or argument.dtype not in DTYPES
            or argument.layout != torch.strided
            or argument.is_nested
            or argument.ndim > MAX_DIMS
            or argument.device.type not in DEVICE_TYPES
        ):
            return False
    return isinstance(arguments[0], Tensor)


def _replacement(stock: AnyFunction, ours: AnyFunction) -> AnyFunction:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        first = args[:1] if args else (kwargs.get("input"),)
        # A named dimension is the only string that a function takes, but for the interpolation.
        named = isinstance(kwargs.get("dim"), str) or any(isinstance(value, str) for value in args)
        if named or not _is_supported((*first, *args[1:], *kwargs.values())):
            return stock(*args, **kwargs)
        return ours(*args, **{_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()})

    functools.update_wrapper(replacement, stock, updated=())
    return replacement


@functools.cache
def _replacements() -> list[tuple[object, str, AnyFunction]]:
    """Made once, so that compiled code stays valid from one patch to the next."""
    from torch._dynamo import trace_rules, variables

    # PyTorch fills these tables on first use, by name. They must hold its own functions.
    trace_rules.get_torch_obj_rule_map()
    trace_rules.get_tensor_method()
    variables.torch.get_overridable_functions()
    jit: Any = torch.jit
    builtins = jit._builtins._get_builtin_table() if hasattr(jit, "script") else {}
    found: list[tuple[object, str, AnyFunction]] = []
    for name in _SELECTIONS:
        for owner in (torch, Tensor):
            function = _replacement(getattr(owner, name), getattr(_select, name))
            # Where pickle finds it.
            function.__module__, function.__qualname__ = "torch", name if owner is torch else f"Tensor.{name}"
            found.append((owner, name, function))
            # TorchScript cannot run Python, so it keeps PyTorch's.
            builtins[id(function)] = f"aten::{name}"
    stock = torch.nn.functional.batch_norm
    replacement: Any = _replacement(stock, batch_norm)
    replacement.__prepare_scriptable__ = lambda: stock
    return [*found, (torch.nn.functional, "batch_norm", replacement)]


@functools.cache
def _cache_tag() -> str:
    """Compiled code is cached on disk by its graph, where `x.median()` looks the same whatever it runs."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"+ferrostat{zlib.crc32(sources):08x}"


def _install() -> None:
    config: Any = torch.compiler.config
    # Assigning to the setting itself would reach only this thread.
    tag = (config._config["cache_key_tag"], "env_value_force", config.cache_key_tag + _cache_tag())
    for owner, name, value in (*_replacements(), tag):
        inherited = owner is Tensor and name not in vars(Tensor)
        _replaced.append((owner, name, _INHERITED if inherited else getattr(owner, name)))
        setattr(owner, name, value)


def _restore() -> None:
    while _replaced:
        owner, name, value = _replaced.pop()
        if value is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


class Patch:
    """What `patch` returns."""

    def undo(self) -> None:
        """Ends this patch. PyTorch's functions are back once every patch has ended."""
        with _lock:
            _holders.discard(self)
            if not _holders:
                _restore()

    def __enter__(self) -> Self:
        with _lock:
            if not _holders:
                _install()
            _holders.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch() -> Patch:
    """Makes unchanged code use ferrostat, in every thread, until `undo()` or the end of a `with` block.

    It replaces `topk`, `median`, `nanmedian`, `kthvalue`, `quantile` and `nanquantile` in `torch` and on
    tensors, and `torch.nn.functional.batch_norm`, which PyTorch's batchnorm modules call. Tensors that
    ferrostat does not take still go to PyTorch.
    """
    return Patch().__enter__()
