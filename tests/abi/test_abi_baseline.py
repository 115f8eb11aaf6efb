"""The header and the library keep every promise of baseline.txt."""

import os
import re
import subprocess
from pathlib import Path

import ferrostat
import pytest
from abi_facts import CC, INCLUDE, breaks, facts, of_kind

BASELINE = dict(
    line.split(" = ") for line in Path(__file__).with_name("baseline.txt").read_text().splitlines()
)
CXX = os.environ.get("CXX", "c++")


def inspect(*command):
    return subprocess.check_output([*command, ferrostat.library_path()], text=True)


def test_the_abi_has_only_grown():
    assert breaks(BASELINE, facts()) == {}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("constant FERROSTAT_F32", "4"),
        ("function ferrostat_preload", "ferrostat_status (int)"),
        ("function ferrostat_topk", None),
        ("type ferrostat_status", "int64_t"),
        ("field ferrostat_topk_desc.k", "uint64_t"),
        ("offset ferrostat_topk_desc.k", "48"),
        ("size ferrostat_topk_desc", "56"),
    ],
)
def test_a_change_is_noticed(key, value):
    changed = {name: fact for name, fact in (BASELINE | {key: value}).items() if fact is not None}
    assert list(breaks(BASELINE, changed)) == [key]


def test_an_addition_is_allowed():
    added = {"constant FERROSTAT_NEW": "1", "size ferrostat_topk_desc": "4096"}
    assert breaks(BASELINE, BASELINE | added) == {}


def test_the_library_exports_the_header_s_functions_and_nothing_else():
    exported = {line.split()[-1] for line in inspect("nm", "--dynamic", "--defined-only").splitlines()}
    assert exported == set(of_kind("function"))


def test_the_library_has_its_soname_and_links_no_cuda():
    dynamic = inspect("readelf", "--dynamic")
    assert re.findall(r"\(SONAME\).*\[(.*)\]", dynamic) == ["libferrostat.so.1"]
    needed = set(re.findall(r"\(NEEDED\).*\[(?:lib)?([a-z_]+)", dynamic))
    assert "c" in needed
    assert needed <= {"c", "m", "dl", "pthread", "rt", "gcc_s", "ld"}
    assert not re.search(r"\bcu[A-Zd]", inspect("nm", "--dynamic", "--undefined-only"))


# -Wpadded refuses implicit padding, where an old caller's garbage could become a new field.
@pytest.mark.parametrize("standard", ["c99", "c17", "c++11", "c++20"])
def test_the_header_compiles_cleanly_and_has_no_padding(standard):
    compiler = [CXX, "-xc++"] if "++" in standard else [CC, "-xc", "-Wstrict-prototypes"]
    warnings = ["-Wall", "-Wextra", "-pedantic", "-Wpadded", "-Werror"]
    command = [*compiler, f"-std={standard}", *warnings, f"-I{INCLUDE}", "-fsyntax-only", "-"]
    twice = b"#include <ferrostat.h>\n" * 2
    result = subprocess.run(command, input=twice, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()
