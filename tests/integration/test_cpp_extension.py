"""examples/torch_extension and ferrostat/pytorch.hpp, built against a moved copy of the installed wheel."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from new_user import DEVICES, check_example, commands, numbers, with_package

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")]
HERE = Path(__file__).parent


def check_training(output, device):
    check_example(output, device, indices=True)
    first, last = numbers(output, "first and last loss with ferrostat")
    assert last < first / 100
    assert [first, last] == pytest.approx(numbers(output, "first and last loss with PyTorch"), abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_with_cpp_extension(tmp_path, device):
    check_training(with_package(tmp_path, device).follow("With torch.utils.cpp_extension"), device)


@pytest.mark.parametrize("device", DEVICES)
def test_with_cmake(tmp_path, device):
    check_training(with_package(tmp_path, device).follow("With CMake"), device)


@pytest.mark.parametrize("device", DEVICES)
def test_layouts_streams_and_errors(tmp_path, device):
    script = commands("With CMake").replace(
        "examples/torch_extension/train.py", f"'{HERE}/drive_extension.py'"
    )
    assert f"passed on {device}" in with_package(tmp_path, device).run(script)


def test_the_header_takes_aten_tensors(tmp_path):
    torch = find_spec("torch").submodule_search_locations[0]
    output = with_package(tmp_path).run(f"""
        library="$(python -m ferrostat --library)"
        c++ -std=c++17 -Wall -Wextra -Werror '{HERE}/aten_caller.cpp' -o caller "$library" -ldl \\
            -I"$(python -m ferrostat --include)" -isystem '{torch}/include' -L'{torch}/lib' -ltorch_cpu -lc10 \\
            -Wl,-rpath,'{torch}/lib':"$(dirname "$library")"
        ./caller
    """)
    assert numbers(output, "second smallest") == [1, 4]
    assert numbers(output, "normalised") == pytest.approx([-2, -2, -2, 2, 2, 2])
