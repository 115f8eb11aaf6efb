"""The C++ examples for PyTorch, built against a moved copy of the installed wheel."""

import re
import shutil
from importlib.util import find_spec

import pytest
from new_user import DEVICES, check_example, numbers, with_package

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")]


def check_training(output, device):
    check_example(output, device, indices=True)
    first, last = numbers(output, "first and last loss with ferrostat")
    assert last < first / 100
    assert [first, last] == pytest.approx(numbers(output, "first and last loss with PyTorch"), abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_with_cpp_extension(tmp_path, device):
    check_training(with_package(tmp_path, device).follow("With torch.utils.cpp_extension"), device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_wheel_runs_where_nothing_is_at_its_builders_paths(tmp_path, device):
    pytest.importorskip("scikit_build_core")
    builder, user = (with_package(tmp_path / name, device) for name in ("builder", "user"))
    builder.env["SKBUILD_CMAKE_BUILD_TYPE"] = "None"
    builder.follow("With CMake", "As a wheel")
    (wheel,) = builder.folder.glob("dist/my_ops-*-py3-none-*.whl")
    user.run(f"python -m pip install --no-deps --no-index --target ../site '{wheel}'")
    shutil.rmtree(builder.home)
    user.run("mv examples/torch_extension/train.py . && rm -r examples")
    check_training(user.run("python train.py my_ops"), device)
    assert not re.search("RPATH|RUNPATH", user.run("readelf -d ../site/my_ops/libmy_ops.so"))


@pytest.mark.parametrize("device", DEVICES)
def test_a_libtorch_program(tmp_path, device):
    user = with_package(tmp_path, device)
    output = user.follow("With CMake", "A libtorch program")
    check_example(output, device, indices=True)
    assert numbers(output, "fused") == pytest.approx(
        [max(y - 1, 0) for y in numbers(output, "batchnorm")], abs=1e-5
    )
    assert numbers(output, "ferrostat's first three of equal values") == [0, 1, 2]
    assert device == "cuda" or numbers(output, "PyTorch's first three of equal values") != [0, 1, 2]
    assert user.run("build/libtorch/patched 2>&1 >/dev/null") == ""
    assert "python" not in user.run("ldd build/libtorch/patched | cut -d= -f1")


@pytest.mark.parametrize("device", DEVICES)
def test_the_stable_abi(tmp_path, device):
    output = with_package(tmp_path, device).follow("With CMake", "The stable ABI")
    assert f"on {device}" in output.splitlines()
    assert numbers(output, "top-k values") == [9, 5]
    assert numbers(output, "gradient") == [0, 1, 0, 1]
