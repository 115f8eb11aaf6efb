"""Checks the arrays that batchnorm and instance norm take beside their input."""

import numpy as np

from ferrostat._arrays.library import Array, ArrayLibrary


class NormOperands(ArrayLibrary):
    def _per_channel(self, x: Array, axis: int, written: bool, **pair: Array | None) -> list[Array | None]:
        """Two optional dense vectors of one type: x's or float32."""
        shape, vectors = (x.shape[axis],), {}
        for name, given in pair.items():
            if given is None:
                continue
            vector = self.writable(name, given, shape) if written else self.readable(name, given)
            if vector.shape != shape:
                raise ValueError(f"{name} has shape {vector.shape}, but x has {shape[0]} channels")
            if vector.dtype not in (x.dtype, np.float32):
                raise TypeError(f"{name} has dtype {vector.dtype}; use float32 or x's {x.dtype}")
            if written and not vector.flags.c_contiguous:
                raise ValueError(f"{name} is updated in place, so it must be contiguous")
            vectors[name] = self.xp.ascontiguousarray(vector)
        if len({vector.dtype for vector in vectors.values()}) > 1:
            raise TypeError(f"{' and '.join(pair)} must have the same dtype")
        return [vectors.get(name) for name in pair]

    def _like(self, x: Array, name: str, given: Array) -> Array:
        array = self.readable(name, given)
        if array.shape != x.shape:
            raise ValueError(f"{name} has shape {array.shape}, but x has shape {x.shape}")
        if array.dtype != x.dtype:
            raise TypeError(f"{name} has dtype {array.dtype}, but x has dtype {x.dtype}")
        return array

    def _mask(self, x: Array, axis: int, given: Array, copies: bool) -> Array:
        """The mask in x's shape, with 1 as the channels' extent."""
        mask = self.readable("mask", given)
        if mask.dtype != np.bool_:
            raise TypeError(f"mask has dtype {mask.dtype}; it must be bool")
        mask = self.compact_copy(mask) if copies else mask
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if mask.ndim < x.ndim - 1 and mask.size != 1:
            raise ValueError(
                f"mask of shape {mask.shape} has too few dimensions to be clear for x of shape {x.shape}; give it "
                f"the shape {before + after} or {(*before, 1, *after)}, with 1 along any axis that it repeats over"
            )
        if mask.ndim < x.ndim:
            return self.xp.expand_dims(self.broadcast("mask", mask, before + after), axis)
        return self.broadcast("mask", mask, (*before, 1, *after))

    def _counter(self, given: Array | None) -> Array | None:
        if given is None:
            return None
        counter = self.writable("batches_tracked", given, (1,) * getattr(given, "ndim", 0))
        if counter.dtype != np.int64:
            raise TypeError(f"batches_tracked has dtype {counter.dtype}; it must be int64")
        return counter

    def _check_out(self, out: Array, x: Array, residual: Array | None, kept: list[str]) -> None:
        self._like(x, "out", self.writable("out", out, x.shape))
        if not self.is_addressable(out):
            raise ValueError("out must be aligned, and have the machine's byte order")
        for name, other in [("x", x), ("residual", residual)]:
            if other is None or not self.xp.may_share_memory(out, other):
                continue
            if (self.address(out), out.strides) != (self.address(other), other.strides):
                raise ValueError(f"out overlaps {name}; it must be the same view or other memory")
            if name in kept:
                raise ValueError(
                    f"out is {name}, but the backward pass needs {name}; leave out return_saved or out"
                )
