"""The curves of running totals, which wrap, restart, stand still and move in steps."""

from typing import NamedTuple

import numpy as np

from joulemesh_collector.analysis.integrate import spikes
from joulemesh_collector.analysis.integrate.curve import (
    GAP_FACTOR,
    Curve,
    Flags,
    Indices,
    dense_steps,
    median,
    usual_step_s,
)
from joulemesh_collector.analysis.integrate.stalls import Stall
from joulemesh_collector.model.trace import Floats
from joulemesh_proto.channels import Channel

_STEPS_MISSED = 20
"""A counter that stands while its last rate would have moved it so often has stalled."""
_SURPRISING = 3.0
"""Times the highest rate that a counter has shown. Beside a fall, such a rise is false too."""
_LONGEST_STALE = 3


class Counted(NamedTuple):
    curve: Curve
    stalls: list[Stall]
    leaps: tuple[Floats, Floats]
    """The times and rates of rises that no load could have made."""


class _Moves(NamedTuple):
    """A counter from each of its changes to the next."""

    knots: Floats
    rises: Floats
    totals: Floats
    """What it showed at the end of each."""
    dense: Flags
    stood: Flags
    """It was read in between, and had not moved."""
    known: Flags

    def without(self, false: Flags) -> "_Moves":
        """The rise across those knots stays, as an estimate."""
        kept = np.flatnonzero(~false)
        return _Moves(
            self.knots[kept],
            np.add.reduceat(self.rises, kept[:-1]),
            self.totals[kept[1:] - 1],
            np.logical_and.reduceat(self.dense, kept[:-1]),
            self.stood[kept[:-1]] & (np.diff(kept) == 1),
            np.diff(kept) == 1,
        )


def stated_step_j(channel: Channel) -> float:
    return channel.amount("step_j") or channel.resolution


def step_j(channel: Channel, totals: Floats) -> float:
    """The least by which an energy counter moves: as stated, or as seen if it often stands."""
    stated = stated_step_j(channel)
    rises = np.diff(totals)
    readings_apart = np.diff(np.flatnonzero(rises))
    if len(readings_apart) and (readings_apart > 1).mean() > 0.2 and (rises > 0).any():
        return max(stated, float(rises[rises > 0].min()))
    return stated


def from_rising(at: Floats, totals: Floats) -> Curve:
    """What `from_counter` makes of counters that rose at every reading, with no gap and no leap."""
    seconds = np.diff(at)
    rates, sound = np.diff(totals) / seconds, np.ones(len(seconds), bool)
    first, last = np.flatnonzero(seconds >= median(seconds) / 2)[[0, -1]]
    return Curve(at, rates, rates, sound, sound, rates[..., first], rates[..., last])


def from_counter(at: Floats, totals: Floats, asked_s: float, channel: Channel) -> Counted | None:
    """An even rate between the changes of an energy counter. None if no two readings give one.

    Every plausible rise counts as read. Only what a fall or a leap hides is filled in.
    """
    if len(at) < 2:
        return None
    step = step_j(channel, totals)
    least_s = max(usual_step_s(at, asked_s), channel.amount("refresh_s"))
    moves = _moves(at, totals, dense_steps(at, asked_s), least_s, channel)
    if (moves.rises < 0).any():
        moves = moves.without(_excursions(moves, _paces(moves, least_s), step, channel))
    seconds, leapt = np.diff(moves.knots), _leaps(_paces(moves, least_s), channel)
    sound = (moves.rises >= 0) & ~leapt
    if not sound.any():
        return None
    # Rates are wild between readings that lie close, and 0 after the last move of a slow counter.
    needed_s = median(seconds[sound]) * np.where(moves.rises > 0, 0.5, GAP_FACTOR)
    steady = sound & (seconds >= needed_s)
    steady = steady if steady.any() else sound
    rates, middles = moves.rises / seconds, moves.knots[:-1] + seconds / 2
    before, after = rates[steady][[0, -1]].tolist()
    known = moves.known & sound
    if not (known & moves.dense).all():
        seen = steady & moves.dense if (steady & moves.dense).any() else steady
        around = np.interp(middles, middles[seen], rates[seen])
        rates, known = _filled(moves._replace(known=known), sound, around, rates[seen], channel)
    curve = Curve(moves.knots, rates, rates, moves.dense & known, known, before, after)
    curve, stalls = _with_standstills(curve, moves.stood, step)
    return Counted(curve, stalls, (moves.knots[1:][leapt], (moves.rises / seconds)[leapt]))


def _moves(at: Floats, totals: Floats, dense: Flags, least_s: float, channel: Channel) -> _Moves:
    def between(kept: Indices) -> _Moves:
        rises = _unwrapped(np.diff(totals[kept]), np.diff(at[kept]), channel.wrap)
        read, stood = np.logical_and.reduceat(dense, kept[:-1]), (np.diff(kept) > 1) | (rises == 0)
        return _Moves(at[kept], rises, totals[kept[1:]], read, stood, np.ones(len(rises), bool))

    changes = np.flatnonzero(np.r_[True, np.diff(totals)[:-1] != 0, True])
    moves = between(changes)
    seconds = np.diff(moves.knots)
    # A fall or a leap casts no doubt on the long stand before it.
    after_stand = moves.stood & (seconds > GAP_FACTOR * max(least_s, median(seconds)))
    if after_stand.any():
        after_stand &= (moves.rises < 0) | _leaps(_paces(moves, least_s), channel)
    last_stood = changes[1:][after_stand] - 1
    return between(np.union1d(changes, last_stood)) if len(last_stood) else moves


def _paces(moves: _Moves, least_s: float) -> Floats:
    """Each rise's rate, over no less time than the counter usually takes for a move."""
    seconds = np.diff(moves.knots)
    usual_s = max(least_s, median(seconds))
    paces: Floats = moves.rises.clip(0) / np.maximum(seconds, usual_s)
    return paces


def _leaps(paces: Floats, channel: Channel) -> Flags:
    leapt = np.zeros(len(paces), bool)
    if not spikes.surely_true(channel, paces.min(), paces.max()):
        leapt[paces > 0] = spikes.impossible(paces[paces > 0], channel)
    return leapt


def _excursions(moves: _Moves, paces: Floats, step: float, channel: Channel) -> Flags:
    """The knots at which it left its course, where it soon came back: false or stale readings."""
    rises, seconds = moves.rises, np.diff(moves.knots)
    fell = np.r_[False, rises < 0, False]
    plain = ~(fell[:-2] | fell[1:-1] | fell[2:] | _leaps(paces, channel))
    most_w = _SURPRISING * paces[plain].max(initial=0)
    # A fall and a surprising rise that follow each other and cancel out.
    odd = np.flatnonzero((rises < 0) | (paces > most_w))
    first, last = odd[:-1], odd[1:]
    net = rises[first] + rises[last]
    undone = (rises[first] * rises[last] < 0) & (net >= 0)
    undone &= net <= most_w * (seconds[first] + seconds[last]) + step
    # A fall that is no restart from 0, and is made up within a few readings.
    falls, levels = np.flatnonzero((rises < 0) & (moves.totals > most_w * seconds)), rises.cumsum()
    ahead = np.minimum(falls[:, None] + np.arange(1, _LONGEST_STALE + 1), len(rises) - 1)
    back = levels[ahead] >= (levels - rises)[falls, None]
    stale = back.any(axis=1)
    first = np.r_[first[undone], falls[stale]]
    last = np.r_[last[undone], ahead[stale, back[stale].argmax(axis=1)]]
    depth = np.zeros(len(moves.knots) + 1, int)
    np.add.at(depth, first + 1, 1)
    np.add.at(depth, last + 1, -1)
    false: Flags = depth.cumsum()[:-1] > 0
    return false


def _filled(
    moves: _Moves, sound: Flags, around: Floats, shown: Floats, channel: Channel
) -> tuple[Floats, Flags]:
    """The rates with what falls, leaps and gaps may hide, and which of them are still certain."""
    seconds, rises, known = np.diff(moves.knots), moves.rises, moves.known
    due = around * seconds
    if wrap := channel.wrap:
        unsure = ~moves.dense & sound & (due >= wrap / 2)
        rises = rises + unsure * wrap * np.rint(np.maximum(0, due - rises) / wrap)
        known = known & ~unsure
    # A counter that restarted from 0 has counted what it shows, and in a gap may have passed its
    # old value.
    from_zero = moves.totals <= np.where(sound, 1, spikes.FAR_ABOVE) * shown.max() * seconds
    known = known & ~(~moves.dense & from_zero & (rises < 0.9 * due))
    guessed = np.maximum(due, moves.totals * (from_zero & (rises < 0)))
    return np.where(sound, rises, guessed) / seconds, known


def _with_standstills(curve: Curve, stood: Flags, step: float) -> tuple[Curve, list[Stall]]:
    """A long stand between quick moves is a load that was off, or a counter that froze.

    It reads as no power until it moves again, unless it then catches up.
    """
    seconds, rates = np.diff(curve.knots), curve.starts
    if len(seconds) < 3 or not stood.any():
        return curve, []
    # The first and the last move are cut short by the readings' ends, and so show no pace.
    beside_s, beside_w = (_higher_neighbour(each) for each in (seconds, rates * curve.dense))
    long = stood & curve.dense & (beside_s > 0) & (seconds > GAP_FACTOR * beside_s)
    long &= beside_w * seconds > _STEPS_MISSED * step
    stalls = [
        Stall(curve.knots[at], curve.knots[at + 1], 0.0, beside_w[at] - rates[at])
        for at in np.flatnonzero(long & (rates < 0.9 * beside_w))
    ]
    at_once = rates * seconds / np.where(long, beside_s, seconds)
    caught_up = long & (at_once > _SURPRISING * rates[1:-1][~long[1:-1]].max(initial=0))
    cut = np.flatnonzero(long & ~caught_up & (rates > 0))
    rates = np.insert(np.where(long & ~caught_up, at_once, rates), cut, 0.0)
    knots = np.insert(curve.knots, cut + 1, curve.knots[cut + 1] - beside_s[cut])
    dense, exact = (np.insert(each, cut, True) for each in (curve.dense & ~caught_up, curve.exact))
    return Curve(knots, rates, rates, dense, exact, curve.before, curve.after), stalls


def _higher_neighbour(values: Floats) -> Floats:
    inner = np.r_[0, 0, values[1:-1], 0, 0]
    higher: Floats = np.maximum(inner[:-2], inner[2:])
    return higher


def _unwrapped(rises: Floats, steps: Floats, wrap: float) -> Floats:
    """A fall is a wrap if the rate that this implies is near one that the counter has shown."""
    if not wrap:
        return rises
    rose = rises > 0
    # Not the very highest, which may be a false reading.
    highest = np.percentile(rises[rose] / steps[rose], 99, method="lower") if rose.any() else np.inf
    wrapped: Flags = (rises < 0) & (rises + wrap >= 0) & (rises + wrap <= 3 * highest * steps)
    return np.where(wrapped, rises + wrap, rises)


def from_tally(at: Floats, totals: Floats, asked_s: float, channel: Channel) -> Curve:
    """The same for bytes or work, of which none is made up: a fall restarts the count from 0."""
    rises, wrap = np.diff(totals), channel.wrap
    if rises.min() < 0:
        wrapped = (rises < 0) & (totals[..., :-1] > wrap / 2) & (wrap > 0)
        rises = np.where(wrapped, rises + wrap, np.where(rises < 0, totals[..., 1:], rises))
    rates, none = rises / np.diff(at), np.zeros(totals.shape[:-1])
    return Curve(at, rates, rates, dense_steps(at, asked_s), np.ones(len(at) - 1, bool), none, none)
