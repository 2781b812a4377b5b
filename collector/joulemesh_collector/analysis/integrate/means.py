"""Energy from readings that are each the mean of the window before them."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from joulemesh_collector.analysis.integrate.curve import Curve, Flags, from_rates, median
from joulemesh_collector.analysis.integrate.steps import stepped
from joulemesh_collector.model.trace import Floats

_TILES = 3
"""How many whole windows are laid out to each side of a moment."""


def needed(at: Floats, step_s: float, window_s: float) -> Flags:
    """False for an extra reading between two whose windows meet, which would only blur them."""
    spare = np.zeros(len(at), bool)
    if step_s > 0.75 * window_s:
        spare[1:-1] = at[2:] - at[:-2] < 1.1 * min(step_s, window_s)
        spare[1:] &= ~spare[:-1].copy()
    return ~spare


def centred(at: Floats, means: Floats, window_s: float, dense: Flags) -> Curve:
    """Each mean at the middle of its window. The last one vouches for all of its window."""
    rates = np.concatenate([means, means[..., -1:]], axis=-1)
    return from_rates(np.append(at - window_s / 2, at[-1]), rates, np.append(dense, True))


def unblurred(blurred: Curve, window_s: float) -> Curve:
    """The `centred` curve, with the energy that averaging smeared across steps put back."""
    if len(blurred.knots) < 4:
        return blurred
    step_s = median(blurred.seconds)
    if step_s > 1.25 * window_s:
        return blurred
    if overlap(step_s, window_s):
        parts = {field.name: getattr(blurred, field.name) for field in fields(Curve)}
        return _Tiled(**parts, window_s=window_s)
    return stepped(_cells(blurred, step_s))


def overlap(step_s: float, window_s: float) -> bool:
    return step_s <= window_s / 3


def _cells(blurred: Curve, step_s: float) -> Curve:
    """Windows that abut: each mean holds for its own stretch, as a counter's rise does."""
    centres, rates, dense = blurred.knots[:-1], blurred.starts, blurred.dense[:-1]
    apart_s = blurred.seconds[:-1]
    reach = np.where(dense, apart_s / 2, np.minimum(step_s, apart_s / 2) / 2)
    first = centres[0] - (blurred.knots[-1] - centres[-1])
    knots = np.concatenate([[first], centres[1:] - reach, blurred.knots[-1:]])
    measured = np.ones(len(centres), bool)
    if len(gaps := np.flatnonzero(~dense)):
        knots = np.insert(knots, gaps + 1, centres[gaps] + reach[gaps])
        measured = np.insert(measured, gaps + 1, False)
        rates = np.insert(rates, gaps + 1, (rates[..., gaps] + rates[..., gaps + 1]) / 2, axis=-1)
    return Curve(knots, rates, rates, measured, measured, blurred.before, blurred.after)


@dataclass(frozen=True, eq=False)
class _Tiled(Curve):
    """The blurred total is right wherever the load is steady, and a median picks those places."""

    window_s: float

    def total_at(self, at: Floats) -> Floats:
        inside = np.clip(at, self.knots[0], self.knots[-1])
        estimates = carried_totals(self._blurred, self.window_s, inside)
        middle = np.sort(estimates, axis=0)[_TILES]
        total: Floats = self._blurred.total_at(at) + middle - estimates[0]
        return total

    @cached_property
    def _blurred(self) -> Curve:
        return Curve(*(getattr(self, field.name) for field in fields(Curve)))


def carried_totals(blurred: Curve, window_s: float, at: Floats) -> Floats:
    """Seven estimates of the total at those moments from windows that overlap, the plain one first.

    Whole windows laid end to end give exact energies, so the total at a moment can be carried over
    from 1, 2 or 3 windows before or after it.
    """

    def around(of: Callable[[Floats], Floats], windows: Floats) -> Floats:
        values = of((at + window_s * windows[:, None]).ravel())
        return np.moveaxis(values.reshape(*values.shape[:-1], len(windows), len(at)), -2, 0)

    tiles = np.arange(1.0, _TILES + 1)
    totals = around(blurred.total_at, np.concatenate([[0], -tiles, tiles]))
    joules = window_s * around(blurred.rate_at, np.concatenate([0.5 - tiles, tiles - 0.5]))
    totals[1 : 1 + _TILES] += joules[:_TILES].cumsum(axis=0)
    totals[1 + _TILES :] -= joules[_TILES:].cumsum(axis=0)
    return totals
