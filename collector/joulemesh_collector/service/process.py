"""Prepares the collector's own process for thousands of streams."""

import gc
import os
import resource
from contextlib import suppress

_MOST_FILES = 1 << 20
_YOUNG_OBJECTS = 50_000


def prepare() -> None:
    # Each agent takes a file handle, and most systems give a process only 1,024 unless it asks.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        most = _MOST_FILES if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    # uvloop aborts at its end if it was given the number of a standard stream that was closed.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    # A waiting stream's objects outlive the default young generation, and so would bring on one
    # full collection after another, each of which holds up every ping.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
