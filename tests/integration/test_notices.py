"""LICENSE-THIRD-PARTY against the crates that the library links."""

import re
import shutil
import subprocess

import pytest
from new_user import ROOT


@pytest.mark.skipif(not shutil.which("cargo"), reason="needs cargo")
def test_every_linked_crate_is_listed_with_its_licence() -> None:
    # Cargo.lock alone does not tell linked crates from those for macros, build.rs and tests.
    command = ["cargo", "tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none"]
    tree = subprocess.check_output([*command, "--format={p}|{l}|"], cwd=ROOT, text=True)
    linked = {(line.split()[0], line.split("|")[1]) for line in tree.splitlines()[1:]}
    table = (ROOT / "LICENSE-THIRD-PARTY").read_text().partition("Rust crates\n")[2].split("\n\n")[1]
    assert {tuple(re.split(" {2,}", row)[:2]) for row in table.splitlines()} == linked
