"""Arrays on a GPU that is not the current one, with a mock of CuPy that has two and launches nothing."""

import contextlib
import importlib
import sys
import types
from unittest import mock

import ferrostat
import numpy as np
import pytest
from ferrostat import _arrays
from ferrostat._arrays import capture

from .calls import CALLS, OnlyDLPack, matrix

FIRST_ADDRESS_OF_SECOND_GPU = 1 << 40


class Machine:
    """Like CuPy, it allocates on the current device, and copies there what `asarray` finds on another."""

    def __init__(self):
        self.current, self.allocations, self.launches = 0, [], []

    def on(self, device, values):
        array = values.view(DeviceArray)
        array.device_id = device
        return array

    def new(self, values):
        self.allocations.append(self.current)
        return self.on(self.current, np.array(values))

    def asarray(self, value, dtype=None):
        array = getattr(value, "array", value)
        return array if getattr(array, "device_id", None) == self.current else self.new(array)

    @contextlib.contextmanager
    def device(self, number):
        before, self.current = self.current, number
        try:
            yield
        finally:
            self.current = before

    def cupy(self):
        cupy = mock.MagicMock(__name__="cupy", ndarray=DeviceArray)
        cupy.may_share_memory = np.may_share_memory
        cupy.broadcast_to = lambda array, shape: np.broadcast_to(array, shape, subok=True)
        cupy.asarray = cupy.ascontiguousarray = self.asarray
        cupy.empty = lambda shape, dtype: self.new(np.zeros(shape, dtype))
        cupy.empty_like = self.new
        cupy.arange = lambda count, dtype: self.new(np.arange(count, dtype=dtype))
        cupy.searchsorted = lambda keys, values: self.new(np.searchsorted(keys, values))
        cupy.from_dlpack = lambda value: value.array.view()
        cupy.cuda.Device = self.device
        cupy.cuda.alloc = lambda size: self.new(0).data
        cupy.cuda.get_current_stream = lambda: mock.Mock(ptr=100 + self.current, is_capturing=bool)
        cupy.cuda.runtime.pointerGetAttributes = lambda address: mock.Mock(
            device=int(address >= FIRST_ADDRESS_OF_SECOND_GPU)
        )
        return cupy


class DeviceArray(np.ndarray):
    def __array_finalize__(self, source):
        self.device_id = getattr(source, "device_id", None)

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.ctypes.data, device_id=self.device_id)

    def __dlpack_device__(self):
        return 2, self.device_id


class OnlyInterface:
    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = {"data": (FIRST_ADDRESS_OF_SECOND_GPU, False)}


@pytest.fixture
def mocked(monkeypatch):
    machine, names = Machine(), ("ferrostat.cupy", "ferrostat._arrays.borrow", "ferrostat._arrays.plan")
    monkeypatch.setattr(_arrays, "run", lambda *call: machine.launches.append((machine.current, call[-1])))
    monkeypatch.setattr(capture, "relaxed", contextlib.nullcontext)
    with (
        mock.patch.dict(sys.modules, cupy=machine.cupy()),
        mock.patch.dict(vars(ferrostat)),
        mock.patch.dict(vars(_arrays)),
    ):
        for name in names:
            sys.modules.pop(name, None)
            vars(_arrays).pop(name.rpartition(".")[2], None)
        fs = importlib.import_module("ferrostat.cupy")
        monkeypatch.setattr(fs._borrow, "_start_giving_back", lambda: None)
        yield machine, fs


@pytest.mark.parametrize(
    "wrap", [lambda array: array, OnlyDLPack, OnlyInterface], ids=["cupy", "dlpack", "cai"]
)
def test_an_array_is_used_where_it_lies(mocked, wrap):
    machine, fs = mocked
    for name, call in CALLS.items():
        machine.allocations, machine.launches = [], []
        assert call(fs, wrap(machine.on(1, matrix(name)))).device_id == 1, name
        assert set(machine.launches) == {(1, 101)} and set(machine.allocations) == {1}, name
        assert machine.current == 0
