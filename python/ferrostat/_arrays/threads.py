"""Lets OMP_NUM_THREADS and threadpoolctl cap the threads of `ferrostat.numpy`."""

import os
from pathlib import Path

import ferrostat
from ferrostat._arrays.library import ArrayLibrary

MOST_THREADS = 2**31 - 1


def from_environment() -> int:
    """OpenMP's count for the outermost level. Like OpenMP, this ignores anything else, and then gives 0."""
    count = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(count), MOST_THREADS) if count.isdecimal() else 0


def offer_to_threadpoolctl(library: ArrayLibrary) -> None:
    """threadpoolctl knows only what registers with it, so it is imported here if it is installed."""
    try:
        from threadpoolctl import LibController, register
    except ImportError:
        return

    class Controller(LibController):  # type: ignore[misc]
        user_api = internal_api = "ferrostat"
        filename_prefixes = (Path(ferrostat.library_path()).resolve().name.lower(),)

        def get_num_threads(self) -> int:
            return library.threads or len(os.sched_getaffinity(0))

        def set_num_threads(self, count: int) -> None:
            # The end of a limit sets what was read at its start, which must lift the cap again.
            is_all = count <= 0 or count == len(os.sched_getaffinity(0))
            library.threads = 0 if is_all else min(count, MOST_THREADS)

        def get_version(self) -> str:
            return ferrostat.__version__

    register(Controller)
