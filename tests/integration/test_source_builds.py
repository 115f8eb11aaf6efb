"""The ways to install from source, each from a fresh clone into a clean place."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from new_user import ROOT, User, check_example, commands

pytestmark = [
    pytest.mark.slow,
    # The builds share one cargo folder and one kernel folder, so they take turns.
    pytest.mark.xdist_group("source_builds"),
    pytest.mark.skipif(
        not shutil.which("cargo") or not (ROOT / ".git").exists(), reason="needs cargo and git"
    ),
]

LICENCES = {"LICENSE-APACHE", "LICENSE-MIT", "LICENSE-THIRD-PARTY"}

MAIN_JOB = """
import numpy as np, ferrostat, ferrostat.numpy as fs
x = np.random.default_rng(0).normal(size=(300, 40)).astype(np.float32)
assert np.array_equal(fs.topk(x, 3)[0], -np.sort(-x)[:, :3])
assert fs.median(x[:-1, 0]) == np.median(x[:-1, 0])
y = fs.batch_norm(x, None, None, training=True)
assert np.allclose(y, (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5), atol=1e-4)
print(ferrostat.library_path())
"""


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    """Holds `origin`, a repository of the working tree as it is now, and the builds' cargo folder."""
    user = User(tmp_path_factory.mktemp("workshop"))
    user.folder = user.home / "origin"
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in listed.splitlines():
        if (ROOT / name).is_file():
            (user.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, user.folder / name)
    user.run("git init -q . && git add -A && git -c user.name=test -c user.email=test commit -qm snapshot")
    yield user.home
    shutil.rmtree(user.home)


@pytest.fixture
def user(workshop, tmp_path):
    user = User(tmp_path)
    subprocess.run(["git", "clone", "-q", workshop / "origin", user.folder], check=True)
    # It is the packaging that is on trial, so the Rust code is not optimised, and the kernels are those that
    # `make` has compiled.
    user.env |= {"CARGO_TARGET_DIR": str(workshop / "target"), "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0"}
    if "FERROSTAT_KERNEL_DIR" not in user.env:
        user.env["FERROSTAT_CUDA_ARCHS"] = "none"
    # Otherwise cargo would take an sdist's old file times for proof that the last build still holds.
    user.run("cargo clean --quiet --release --package ferrostat")
    return user


def check_pip(user: User, script: str) -> str:
    """Installs into a new environment and uses it. Returns the targets that the library reports."""
    venv = user.home / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    # The build has to fetch its own CMake and nvcc, not find those of the Makefile's environment.
    tools = Path(sys.prefix)
    folders = [folder for folder in user.env["PATH"].split(os.pathsep) if Path(folder) != tools / "bin"]
    user.env["PATH"] = os.pathsep.join([str(venv / "bin"), *folders])
    if Path(user.env.get("CUDACXX", "")).is_relative_to(tools):
        del user.env["CUDACXX"]
    user.env.pop("PYTHONPATH", None)
    user.run(script)

    shutil.rmtree(user.folder)
    user.folder = user.home
    (user.home / "job.py").write_text(MAIN_JOB)
    assert Path(user.run("python job.py").strip()).is_relative_to(venv)
    has_kernels = user.env.get("FERROSTAT_CUDA_ARCHS") != "none"
    (targets,) = re.findall("^targets: (.*)", user.run("python -m ferrostat"), re.MULTILINE)
    assert targets.startswith("none") != has_kernels
    assert any(venv.rglob("ferrostat/kernels/*.fatbin")) == has_kernels
    assert {file.name for file in venv.rglob("ferrostat-*.dist-info/licenses/*")} == LICENCES
    return targets


def test_pip_builds_for_the_machines_cards(user: User) -> None:
    # Only where `make` has compiled them is it quick to ask for an H100's kernels.
    pretends = "90" in user.env.get("FERROSTAT_CUDA_ARCHS", "").split(",")
    if pretends:
        del user.env["FERROSTAT_CUDA_ARCHS"]
        # Two of them, a card that is too old, and one that nvcc does not know.
        (user.home / "nvidia-smi").write_text("#!/bin/sh\nprintf '%s\\n' 9.0 9.0 6.1 99.0\n")
        (user.home / "nvidia-smi").chmod(0o755)
        user.put_first("PATH", user.home)
    targets = check_pip(user, commands("For Python"))
    assert not pretends or targets == "sm_90 compute_90"


def test_pip_builds_the_sdist(user: User) -> None:
    check_pip(user, "pip install build && python -m build --sdist && pip install dist/ferrostat-*.tar.gz")


def test_the_release_command_builds_both_wheels(user: User) -> None:
    """It takes too long to run."""
    build = commands("For many machines").splitlines()[0]
    steps = user.run(f"{build} --dry-run")
    assert re.findall(r"packaging/build-wheel (\w+)", steps) == ["x86_64", "aarch64"]


def test_cmake_install_and_move(user):
    user.run(commands("For C and C++").replace("$HOME/.local", str(user.home / "first")))
    prefix = (user.home / "first").rename(user.home / "moved")
    assert {file.name for file in (prefix / "share/doc/ferrostat").iterdir()} == LICENCES
    shutil.rmtree(user.folder / "build")
    script = commands("find_package").replace("$(python -m ferrostat --cmake-prefix)", str(prefix))
    check_example(user.run(script), "cpu")
    if shutil.which("pkg-config"):
        (file,) = prefix.rglob("ferrostat.pc")
        user.put_first("LD_LIBRARY_PATH", file.parents[1])
        script = commands("pkg-config").replace("$(python -m ferrostat --pkg-config-path)", str(file.parent))
        check_example(user.run(script), "cpu")


def test_fetch_content_with_a_named_target(user):
    # conda-forge's Rust names one, and cargo then writes to another folder.
    user.env["CARGO_BUILD_TARGET"] = user.run("rustc --print host-tuple").strip()
    check_example(user.follow("FetchContent"), "cpu")
