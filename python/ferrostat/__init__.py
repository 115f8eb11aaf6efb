"""Batchnorm, top-k and median at the speed of memory.

The operations are in `ferrostat.torch`, `ferrostat.cupy` and `ferrostat.numpy`. This module only says where
the C library is, and imports none of those frameworks.
"""

import os as _os
from pathlib import Path as _Path

__all__ = ["cmake_prefix_path", "get_include", "library_path"]
__version__ = "0.1.0"

# An editable install spreads the package over two folders, and only one has what was built.
_PREFIX = max((_Path(folder).resolve() for folder in __path__), key=lambda folder: (folder / "lib").is_dir())


def get_include() -> str:
    """The folder that holds ferrostat.h."""
    return str(_PREFIX / "include")


def library_path() -> str:
    """The shared library: the package's own, or the one that FERROSTAT_LIBRARY names."""
    return _os.environ.get("FERROSTAT_LIBRARY") or str(_PREFIX / "lib" / "libferrostat.so.1")


def cmake_prefix_path() -> str:
    """The folder to add to CMAKE_PREFIX_PATH for find_package(ferrostat CONFIG)."""
    return str(_PREFIX)
