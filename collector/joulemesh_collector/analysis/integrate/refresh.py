"""How often a sensor really has a new value, which may be far less often than it is asked."""

import numpy as np

from joulemesh_collector.analysis.integrate.curve import Indices, median
from joulemesh_collector.model.trace import Floats

LIVELY = 0.8
"""A sensor that changes at more than this share of its readings keeps up with them."""
_CHANGES_NEEDED = 4
_REGULAR_SHARE = 0.8
_SLOWEST_S = 60.0
"""No meter is taken to be slower than this unless its changes show the period."""
_COARSEST_STEP = 0.02
_JUMP = 0.1


def _changes(values: Floats) -> Indices:
    return np.flatnonzero(values[1:] != values[:-1]) + 1


def is_staircase(at: Floats, values: Floats, from_file: bool) -> bool:
    """Whether the flat levels are the load's own, rather than a slow or coarse sensor's.

    A slow sensor shows small changes too, and a coarse one flickers between neighbouring steps.
    So the levels must be round and far apart, or, in a file, change by jumps: all of them,
    or half if each level outlasts the slowest meter's refresh.
    """
    changes = _changes(values)
    if len(changes) < 2 or 3 * (len(changes) + 1) > len(values):
        return False
    levels = np.r_[values[:1], values[changes]]
    if np.abs(levels).max() > 1e12:
        return False
    step = float(np.gcd.reduce(np.rint(levels * 1000).astype(np.int64))) / 1000
    moves = np.abs(np.diff(levels))
    if np.mean((levels[2:] == levels[:-2]) & (moves[1:] < 1.5 * step)) > 0.5:
        return False
    jumps = moves > _JUMP * np.maximum(levels[1:], levels[:-1])
    held = np.diff(at[changes]).min() > 1.2 * _SLOWEST_S
    by_jumps = bool(jumps.all() or (held and jumps.mean() >= 0.5))
    return step > _COARSEST_STEP * float(levels.max()) or (from_file and by_jumps)


def refresh_s(at: Floats, values: Floats) -> float | None:
    """The period of a sensor that repeats itself between refreshes; None if it shows none.

    Its changes are whole periods apart. Those of a coarse sensor on a steady load come at any time,
    and a clean on-off load changes regularly too, but between only two levels.
    """
    changes = _changes(values)
    if len(changes) < _CHANGES_NEEDED or len(changes) > LIVELY * len(at):
        return None
    if len(np.unique(values[changes])) < min(8, 0.7 * len(changes)):
        return None
    poll_s, apart = float(np.median(np.diff(at))), np.diff(at[changes])
    shortest = float(np.percentile(apart, 20))
    period = float(apart[apart <= shortest + max(1.2 * poll_s, 0.3 * shortest)].mean())
    periods = np.maximum(1, np.rint(apart / period))
    regular = np.abs(apart - periods * period) <= max(1.1 * poll_s, 0.2 * period)
    single = periods == 1
    if period < 1.2 * poll_s or regular.mean() < _REGULAR_SHARE or single.mean() < 0.6:
        return None
    return float(apart[regular].sum() / periods[regular].sum())


def slowest_s(at: Floats, values: Floats) -> float | None:
    """The longest period that a sensor with no clear one may have: that of its quickest change.

    None if it is seen to keep up with the polls, or only switches between two levels.
    """
    changes = _changes(values)
    if len(changes) < 2 or not ((values > values.min()) & (values < values.max())).any():
        return None
    quickest_s = min(float(np.diff(at[changes]).min()), _SLOWEST_S)
    steps = np.diff(at)
    # If most steps are longer than this, so is their median.
    if 2 * np.count_nonzero(1.5 * steps >= quickest_s) > len(steps):
        return None
    return quickest_s if quickest_s > 1.5 * median(steps) else None


def refreshes(at: Floats, values: Floats, period_s: float) -> tuple[Floats, Floats]:
    """One reading for each refresh, stamped when it appeared rather than when it was repeated."""
    changed = np.r_[True, np.diff(values) != 0]
    since = np.maximum.accumulate(np.where(changed, at, at[0]))
    # A value that stays for several periods was measured again in each.
    period = np.floor((at - since) / period_s - 0.25).clip(0)
    kept = changed | np.r_[False, np.diff(period) > 0]
    earlier = np.minimum(np.diff(at, prepend=at[0]), period_s) / 2
    stamps = np.where(changed, at - earlier, since + period * period_s)[kept]
    in_order = np.r_[True, np.diff(np.maximum.accumulate(stamps)) > 0]
    return stamps[in_order], values[kept][in_order]
