"""Waits for what gives no notice: another process's files and locks, or a blocked signal."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(look: Callable[[], T], limit_s: float = math.inf, every_s: float = 0.02) -> T:
    """Its first true answer, or its last."""
    deadline = time.monotonic() + limit_s
    while not (answer := look()) and (left_s := deadline - time.monotonic()) > 0:
        time.sleep(min(every_s, left_s))
    return answer
