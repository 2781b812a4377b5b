"""Finds where within a segment the load stepped, which matters where a phase begins or ends."""

import numpy as np

from joulemesh_collector.analysis.integrate.curve import Curve, Indices
from joulemesh_collector.model.trace import Floats

_FLAT = 0.5
"""The rates on both sides must together vary by less than this share of the step."""
_AROUND = np.arange(-2, 3)[:, None]


class Stepped(Curve):
    """Flat segments. One that lies between two steady levels is taken as a step from one to the other.

    The step comes at the moment that keeps the segment's total.
    """

    def rough_totals(self, at: Floats) -> Floats:
        totals: Floats = np.interp(at, self.knots, self._totals)
        inside = self.knots[0] <= at[0] and at[-1] <= self.knots[-1]
        return totals if inside else totals + self._outside(at)

    def _total(self, index: Indices, into: Floats) -> Floats:
        even, last = super()._total(index, into), len(self.dense) - 1
        around = np.minimum(np.maximum(index + _AROUND, 0), last)
        sound = (index >= 2) & (index <= last - 2) & self.dense[around].all(axis=0)
        rates = self.starts.take(around, axis=-1).swapaxes(-2, 0)
        even += gain(rates, into, self.seconds[index]) * sound
        return even


def gain(rates: Floats, into: Floats, seconds: Floats | float) -> Floats:
    """What a step adds to the even total so far into the middle one of five segments."""
    far_left, left, middle, right, far_right = rates
    steady = np.abs(far_left - left) + np.abs(far_right - right) < _FLAT * np.abs(right - left)
    # Both lines are 0 at their own end of the segment, and meet at the step.
    early, late = (left - middle) * into, (middle - right) * (seconds - into)
    between_levels = steady & (early * late > 0)
    gained: Floats = np.where(np.abs(early) < np.abs(late), early, late) * between_levels
    return gained


def stepped(flat: Curve) -> Stepped:
    rates = flat.starts
    return Stepped(flat.knots, rates, rates, flat.dense, flat.exact, flat.before, flat.after)
