"""The C callers, ctypes and `python -m ferrostat`, against a moved copy of the installed wheel."""

import re
import shutil
from importlib.metadata import metadata, version
from pathlib import Path

import pytest
from new_user import DEVICES, ROOT, check_example, commands, snippets, with_package

pytestmark = pytest.mark.slow
FATBIN_MAGIC = (0xBA55ED50).to_bytes(4, "little")
PREFIX = '-DCMAKE_PREFIX_PATH="$(python -m ferrostat --cmake-prefix)"'


def test_find_package_needs_no_cuda(tmp_path):
    user = with_package(tmp_path)
    script = commands("find_package").replace(
        "cmake -S", "cmake -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON -S"
    )
    check_example(user.run(script), "cpu")
    assert str(tmp_path / "site/ferrostat/lib") in user.run("ldd build/example/on_cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_find_package(tmp_path, device):
    user = with_package(tmp_path, device)
    output = user.follow("find_package")
    check_example(output if device == "cpu" else user.run("build/example/on_gpu"), device)
    check_example(user.run(f"build/example/cpp_on_{'cpu' if device == 'cpu' else 'gpu'}"), device)


def test_the_version_file(tmp_path):
    user = with_package(tmp_path)
    project = """
        cmake_minimum_required(VERSION 3.22)
        project(caller LANGUAGES NONE)
        find_package(ferrostat ${WANTED} CONFIG REQUIRED)
        get_target_property(kernels ferrostat::ferrostat FERROSTAT_KERNEL_DIR)
        message(STATUS "found ${ferrostat_VERSION} with ${kernels}")
    """
    (user.folder / "CMakeLists.txt").write_text(project)
    output = user.run(f"cmake -B older {PREFIX} -DWANTED=0.0.1")
    assert f"found {version('ferrostat')} with {user.run('python -m ferrostat --kernels')}" in output
    assert '"999"' in user.run(f"cmake -B newer {PREFIX} -DWANTED=999", succeeds=False)


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="pkg-config is not installed")
def test_pkg_config(tmp_path):
    check_example(with_package(tmp_path).follow("pkg-config"), "cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_c_tests(tmp_path, device):
    user = with_package(tmp_path, device)
    name = "cuda_runtime" if device == "cuda" else "host"
    user.run(f"cmake -S c_tests -B build {PREFIX} && cmake --build build --target {name}")
    output = user.run(f"cd build && ctest --output-on-failure --no-tests=error --tests-regex '^{name}$'")
    assert "100% tests passed" in output
    assert "Skipped" not in output


@pytest.mark.parametrize("device", DEVICES)
def test_ctypes(tmp_path, device):
    script = commands("ctypes").strip() + " cuda" * (device == "cuda")
    check_example(with_package(tmp_path, device).run(script), device, indices=True)


@pytest.mark.parametrize("device", DEVICES)
def test_the_report(tmp_path, device):
    output = with_package(tmp_path, device).follow("Check an installation")
    assert output.startswith(f"ferrostat {version('ferrostat')}\n")
    expected = r"GPU 0: .+, sm_\d+, usable" if device == "cuda" else "GPU: none usable: .*CUDA driver.*"
    assert re.search(f"^{expected}$", output, re.MULTILINE), output


def test_the_report_names_each_gpu(tmp_path):
    user = with_package(tmp_path)
    user.run("cc -shared -fPIC c_tests/stand_in/libcuda.c -o libcuda.so.1")
    output = user.run('LD_LIBRARY_PATH="$PWD" python -m ferrostat')
    verdict = "not usable: .*CPU only.*" if "targets: none" in output else "usable"
    gpus = "".join(f"GPU {ordinal}: Stand-in, sm_90, {verdict}\n" for ordinal in (0, 1))
    assert re.search(f"^driver: for CUDA 13.0\n{gpus}", output, re.MULTILINE), output


def test_the_path_flags_and_the_files(tmp_path):
    user = with_package(tmp_path)

    def path(flag):
        return Path(user.run(f"python -m ferrostat {flag}").strip())

    prefix = tmp_path / "site/ferrostat"
    assert path("--cmake-prefix") == prefix
    assert (path("--include") / "ferrostat.h").read_text() == (ROOT / "include/ferrostat.h").read_text()
    assert list(prefix.rglob("*.so*")) == [path("--library")]
    assert (path("--pkg-config-path") / "ferrostat.pc").is_file()
    assert (prefix / "py.typed").is_file()
    modules = {f"{source.parent.name}_{source.stem}.fatbin" for source in ROOT.glob("kernels/*/*.cu")}
    expected = set() if "targets: none" in user.run("python -m ferrostat") else modules
    assert {fatbin.name for fatbin in path("--kernels").glob("*")} == expected
    assert all(fatbin.read_bytes().startswith(FATBIN_MAGIC) for fatbin in path("--kernels").glob("*"))
    assert "unrecognized" in user.run("python -m ferrostat --what", succeeds=False)
    assert "missing.so" in user.run("FERROSTAT_LIBRARY=missing.so python -m ferrostat", succeeds=False)


def test_the_metadata(tmp_path):
    printed = with_package(tmp_path).run("python -m ferrostat --version")
    assert printed == f"ferrostat {version('ferrostat')}\n"
    fields = metadata("ferrostat").json
    assert fields["requires_dist"] == ["numpy>=1.25"]
    assert not re.search(r"\]\((?!https://)", fields["description"])


def test_importing_loads_no_framework_and_no_driver(tmp_path):
    script = "import sys, ferrostat, ferrostat._abi; print(*sys.modules, open('/proc/self/maps').read())"
    loaded = with_package(tmp_path).run(f'python -c "{script}"')
    assert "libferrostat" in loaded
    assert "libcuda" not in loaded
    assert not {"torch", "cupy", "numpy"} & set(loaded.split())


def test_every_snippet_of_the_manual_is_run():
    """Commands are run by their heading. Any other code is quoted from an example, which they run."""
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    sources = [path for path in ROOT.glob("examples/**/*") if path.suffix in (".txt", ".c", ".cpp", ".py")]
    examples = "".join(path.read_text() for path in sources)
    for heading, language, code in snippets():
        assert f'"{heading}"' in tests if language == "sh" else code in examples, heading
