"""The package's ctypes declarations, and the ctypes example's, against what the C compiler makes of the header."""

import ctypes
import re
import runpy
import sys

import ferrostat
import pytest
from abi_facts import INCLUDE, facts, of_kind
from ferrostat import _abi

SCALARS = {"double": ctypes.c_double, "size_t": ctypes.c_size_t} | {
    f"{name}_t": getattr(ctypes, f"c_{name}") for name in ("int32", "uint32", "int64", "uint64")
}


def matches(declared, c_type):
    c_type = of_kind("type").get(c_type, c_type)
    if "*" in c_type:
        return declared in (ctypes.c_void_p, ctypes.c_char_p) or issubclass(
            declared, (ctypes._Pointer, ctypes._CFuncPtr)
        )
    element, _, count = c_type.rstrip("]").partition("[")
    scalar = SCALARS[element.strip()]
    return declared is (scalar * int(count) if count else scalar)


def class_name(struct):
    return struct.removeprefix("ferrostat_").title().replace("_", "")


def check_fields(struct, declared, fields):
    assert ctypes.sizeof(declared) == int(facts()[f"size {struct}"])
    for name, type_ in fields:
        assert getattr(declared, name).offset == int(facts()[f"offset {struct}.{name}"]), name
        assert matches(type_, facts()[f"field {struct}.{name}"]), name


@pytest.mark.parametrize("struct", of_kind("size"))
def test_struct(struct):
    declared = getattr(_abi, class_name(struct))
    names = [f"{struct}.{name}" for name, _ in declared._fields_]
    assert names == [field for field in of_kind("field") if field.startswith(f"{struct}.")]
    check_fields(struct, declared, declared._fields_)


def test_constants():
    expected = {name.removeprefix("FERROSTAT_"): int(value) for name, value in of_kind("constant").items()}
    assert {name: getattr(_abi, name, None) for name in expected} == expected


@pytest.mark.parametrize("name", of_kind("function"))
def test_function(name):
    result, parameters = re.fullmatch(r"(.*) \((.*)\)", of_kind("function")[name]).groups()
    function = getattr(_abi.library, name)
    assert matches(function.restype, result)
    expected = parameters.split(", ") if parameters else []
    for declared, c_type in zip(function.argtypes or (), expected, strict=True):
        assert matches(declared, c_type), c_type


def test_the_example_s_structs(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["raw_pointers.py", ferrostat.library_path()])
    example = runpy.run_path(str(INCLUDE.parent / "examples/ctypes/raw_pointers.py"))
    for struct in ("ferrostat_topk_desc", "ferrostat_median_desc", "ferrostat_batchnorm_desc"):
        declared = example[class_name(struct)]
        fields = [
            field for field in example["Desc"]._fields_ + declared._fields_ if field[0] != "left_at_zero"
        ]
        check_fields(struct, declared, fields)
