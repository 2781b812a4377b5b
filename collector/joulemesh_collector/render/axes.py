"""Round places for the marks of a chart's axes."""

import math

_CLOCK_STEPS_S = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY_S, _MOST_TIMES = 86400, 8


def ticks(top: float, most: int = 5) -> list[float]:
    """From 0 to `top` or a little beyond, in at most `most` steps."""
    step = _step((top or 1.0) / most)
    return [number * step for number in range(1 + max(1, math.ceil(top / step - 1e-9)))]


def time_ticks(first_s: float, last_s: float) -> list[tuple[float, str]]:
    """Those between the two, with their labels."""
    least = (last_s - first_s) / _MOST_TIMES
    step = _step(least)
    if least > 10:
        step = next((s for s in _CLOCK_STEPS_S if s >= least), _DAY_S * _step(least / _DAY_S))
    larger = (_DAY_S, "d"), (3600, "h"), (60, "min")
    size, unit = next((each for each in larger if step >= each[0]), (1, "s"))
    numbers = range(math.ceil(first_s / step - 1e-9), math.floor(last_s / step + 1e-9) + 1)
    return [(number * step, f"{number * step / size + 0.0:g} {unit}") for number in numbers]


def elapsed(seconds: float) -> str:
    """A moment on the time axis, as 1h23m30.5s."""
    minutes, rest = divmod(round(seconds, 1), 60)
    parts = zip((*divmod(minutes, 60), rest), "hms", strict=True)
    return "".join(f"{round(n, 1):g}{unit}" for n, unit in parts if n) if minutes else f"{rest:g} s"


def _step(least: float) -> float:
    decade = 10.0 ** math.floor(math.log10(least))
    return next(decade * each for each in (1, 2, 5, 10) if decade * each >= least * (1 - 1e-9))
