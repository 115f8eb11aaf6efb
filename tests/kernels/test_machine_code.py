"""ptxas 13.0 can turn an asynchronous copy with a cache policy into an illegal instruction, which ptx.cuh avoids.

Such an instruction takes the policy, which fills a pair of registers, from an odd one.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NVCC = shutil.which(os.environ.get("CUDACXX", "nvcc"))
BUILT = Path(os.environ.get("FERROSTAT_KERNEL_DIR", ROOT / "build/kernels"))
MASK = " & 0xffffff"
KERNEL = """
extern __shared__ uint4 packets[];
__global__ void copy(u64 from) {
  ptx::copy_async(packets + threadIdx.x, 0, from + 16 * threadIdx.x, ptx::evict_first(), true);
}
"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not NVCC, reason="needs nvcc")]


def descriptors(binary):
    """The number of the first register of each asynchronous copy's policy."""
    tools = Path(NVCC).parent
    listing = subprocess.check_output([tools / "cuobjdump", "-sass", binary], env={"PATH": tools}, text=True)
    return [int(number) for number in re.findall(r"LDGSTS.*desc\[UR(\d+)\]", listing)]


def compiled(folder, header, architecture):
    (folder / "copy.cu").write_text(header.replace("#pragma once", "") + KERNEL)
    subprocess.run([NVCC, "-cubin", f"-arch=sm_{architecture}", "copy.cu"], cwd=folder, check=True)
    return folder / "copy.cubin"


@pytest.mark.parametrize("architecture", [90, 120])
def test_the_mask_prevents_the_fault(tmp_path, architecture):
    header = (ROOT / "kernels/common/ptx.cuh").read_text()
    (masked,) = descriptors(compiled(tmp_path, header, architecture))
    assert masked % 2 == 0
    (bare,) = descriptors(compiled(tmp_path, header.replace(MASK, ""), architecture))
    if bare % 2 == 0:
        pytest.skip("this ptxas does not have the fault")


def test_no_built_kernel_has_the_fault():
    cubins = list(BUILT.glob("images/*/*.cubin"))
    if not cubins:
        pytest.skip(f"{BUILT} has no machine code")
    assert [cubin for cubin in cubins if any(number % 2 for number in descriptors(cubin))] == []
