"""Series from rollups. The rollups of many nodes of one layout are worked through at once."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from joulemesh_collector.analysis.integrate import counters, curve, spikes, steps
from joulemesh_collector.analysis.integrate.block import Block, Figures, Unseen
from joulemesh_collector.analysis.integrate.curve import Curve, Flags, Indices, Integral, Span
from joulemesh_collector.analysis.integrate.rollup import HEAD, ROW
from joulemesh_collector.analysis.integrate.series import Series, likeness, sensor_of
from joulemesh_collector.model.trace import Floats, Trace
from joulemesh_collector.model.windows import length
from joulemesh_proto.channels import ENERGY, POWER_LIMIT, THROTTLE, UTILIZATION

_MOST_SMEARED = 0.0005
"""Of a channel's total in a phase, what may lie on the wrong side of its edges."""
_LONGEST_WINDOW_S = 1.25
"""A longer mean blurs more than its knots show, and reaches far across the seam between two pieces."""
_AROUND = np.arange(-2, 4)
_APART_S = 1 << 40
"""Nodes are laid on one axis of time, this far apart."""


class Node(NamedTuple):
    """One agent's rollups of one layout."""

    packed: Sequence[bytes]
    """In order."""
    traces: Sequence[Trace]
    """They tell the channels, and need no readings."""
    edges_ns: Sequence[int]
    """Those of all phases' windows, on its clock."""


def series(nodes: Sequence[Node], phases: Sequence[Sequence[Span]]) -> list[list[Series | None]]:
    """For each node and channel; None where its readings are needed. The first phase spans all."""
    stack, numbers = _Stack(nodes, phases), np.arange(len(nodes))
    usable, taken = stack.covers(), 0
    for spans in phases:
        own, taken = stack.edges_s[:, taken : taken + 2 * len(spans)], taken + 2 * len(spans)
        if (key := tuple(spans)) not in stack.known:
            stack.known[key] = sums = stack.over(numbers, own, spans)
            usable &= (sums.smear <= _MOST_SMEARED * sums.amounts) | stack.only_informs
    # Like channels that were read at one pace share their sensor.
    firsts = {likeness(channel): channel for channel in stack.channels}
    likes, sensor = [firsts[likeness(each)] for each in stack.channels], cache(sensor_of)
    meters = [(each.meters_energy, each.quantity == ENERGY) for each in stack.channels]

    def of_node(number: int, *about: list[Any]) -> Iterator[Series | None]:
        block, rows = Rolled(stack, number), zip(nodes[number].traces, meters, *about, strict=True)
        for row, (trace, (meter, counter), sound, count, step_s, low, high) in enumerate(rows):
            channel = trace.channel
            if sound and (not meter or spikes.surely_true(channel, low, high)):
                step_j = counters.stated_step_j(channel) if counter else 0.0
                read_by = sensor(likes[row], step_s)
                yield Series(channel, trace, block, row, read_by, step_s, count, step_j)
            else:
                yield None

    tables = (each.tolist() for each in (numbers, usable, *stack.paces(), *stack.ranges()))
    return [list(of_node(*each)) for each in zip(*tables, strict=True)]


class _Sums(NamedTuple):
    """Over one phase, for each node and channel. All but the first two are as in `Unseen`."""

    amounts: Floats
    readings: Indices
    variance: Floats
    smear: Floats
    gained: Floats
    rates: Floats


class _Stack:
    """A *piece* is one rollup. Its times count from its node's first knot, on that node's clock."""

    def __init__(self, nodes: Sequence[Node], phases: Sequence[Sequence[Span]]) -> None:
        self.channels = channels = [trace.channel for trace in nodes[0].traces]
        self.counts = np.array([each.kind == "counter" for each in channels])
        self.only_informs = np.array(
            [each.quantity in (UTILIZATION, THROTTLE, POWER_LIMIT) for each in channels]
        )
        self._windows_s = np.array([each.window_s * (each.kind == "mean") for each in channels])
        fixed = np.dtype([("head", HEAD), ("rows", ROW, (len(channels),))])
        packed, size = [one for node in nodes for one in node.packed], fixed.itemsize
        pieces = np.frombuffer(b"".join([one[:size] for one in packed]), fixed)
        # A node's readings reach beyond its knots, so it gets one more second at each end.
        beyond = bytes(len(channels))
        levels = (b"".join([beyond, *(one[size:-4] for one in n.packed), beyond]) for n in nodes)
        self._levels = np.frombuffer(b"".join(levels), np.uint8).reshape(-1, len(channels)).T.copy()
        """A row for each channel."""
        self.rows = {name: pieces["rows"][name].astype(float) for name in ROW.names or ()}
        self._low, self._step = self.rows["low"], self.rows["step"]
        self._knots = pieces["head"]["knots"].astype(np.intp)
        held = np.array([len(node.packed) for node in nodes])
        self.lasts = held.cumsum() - 1
        self.firsts = self.lasts + 1 - held
        self._node = np.arange(len(nodes)).repeat(held)
        self._starts = self._knots.cumsum() - self._knots + 2 * self._node + 1
        self._widths = self._knots.copy()
        self._widths[self.firsts] += 1
        self._widths[self.lasts] += 1
        self.bounds: list[int] = [0, *self._widths.cumsum()[self.lasts].tolist()]
        """Where each node's seconds begin and end."""
        self.dense = np.ones(self.bounds[-1], bool)
        first_s = pieces["head"]["first_s"][self.firsts]
        self._begins = pieces["head"]["first_s"] - first_s[self._node]
        self.since = self._begins[:, None] + self.rows["since_s"]
        self.until = self._begins[:, None] + self.rows["until_s"]
        self._join()
        edges_ns = np.array([each.edges_ns for each in nodes])
        self.edges_s = (edges_ns - 10**9 * first_s[:, None]) / 1e9
        run_s, distinct = np.unique(np.concatenate([np.ravel(each) for each in phases]), True)
        self.marks_s = self.edges_s[:, distinct]
        self.shifts_s = run_s - self.marks_s
        """They take the marks to the run's seconds. Between those, a clock is taken to run evenly."""
        self.known: dict[tuple[Span, ...], _Sums] = {}
        self._rates: dict[tuple[int, ...], Floats] = {}

    def _join(self) -> None:
        """Finds the rate from each piece's last knot on, and the total at its first."""
        rows, firsts, lasts, pieces = self.rows, self.firsts, self.lasts, np.arange(len(self._node))
        following = np.minimum(pieces + 1, pieces[-1])
        seam_s = self.since[following] - self.until
        before, after = rows["last"], rows["first"][following]
        seam = np.where(self.counts, after - before, (before + after) / 2 * seam_s)
        self._apart = np.maximum(1, self._begins[following] - self._begins - self._knots + 1)
        self._after = (rows["tail"] + seam + rows["lead"][following]) / self._apart[:, None]
        self._apart[lasts] = 1
        tail_s = rows["until_s"][lasts] - (self._knots[lasts, None] - 1)
        self._after[lasts] = self._beyond(lasts, rows["tail"], tail_s, self._knots[lasts] - 2)
        self._before = self._beyond(firsts, rows["lead"], -rows["since_s"][firsts], 0)
        levels = np.add.reduceat(self._levels, self._starts, axis=1, dtype=np.uint32).T
        inner = self._low * (self._knots[:, None] - 1) + self._step * levels
        whole = inner + self._after * self._apart[:, None]
        # Node by node, or one's false reading would round away the others' true ones.
        places = self._node, pieces - firsts[self._node]
        by_node = np.zeros((len(firsts), places[1].max() + 1, whole.shape[1]))
        by_node[places] = whole
        self._bases = by_node.cumsum(axis=1)[places] - whole
        usual_s = (self.until - self.since) / np.maximum(2, rows["readings"])
        longest_s = np.maximum(curve.GAP_FACTOR * usual_s, curve.LEAST_GAP_S)
        joins = (seam_s > 0) & (seam_s <= longest_s) & (seam >= 0)
        joins[lasts] = True
        self._sound = np.logical_and.reduceat(joins & (rows["readings"] > 0), firsts)

    def _beyond(
        self, pieces: Indices, amounts: Floats, seconds: Floats, near: Indices | int
    ) -> Floats:
        """The rate outside a node's knots: what was read there, or else that of the nearest second."""
        levels = self._levels[:, self._starts[pieces] + near].T
        nearest = self._low[pieces] + self._step[pieces] * levels
        return np.where(seconds > 0.1, amounts[pieces] / np.maximum(seconds, 0.1), nearest)

    def _inner(self, pieces: Indices, seconds: Indices) -> Floats:
        starts = self._starts[pieces]
        # Adding up between the places asked for is many times quicker than a running sum.
        cuts, places = np.unique([starts, starts + seconds], return_inverse=True)
        between = np.add.reduceat(self._levels[:, : cuts[-1] + 1], cuts, axis=1, dtype=np.uint32).T
        before, after = (between.cumsum(axis=0) - between)[places.reshape(2, *starts.shape)]
        levels = after - before
        total: Floats = self._low[pieces] * seconds[..., None] + self._step[pieces] * levels
        return total

    def covers(self) -> Flags:
        """For each node and channel, whether its pieces join without a fault, and span all phases."""
        first, last = self.since[self.firsts], self.until[self.lasts]
        start_s, end_s, half_s = self.edges_s[:, :1], self.edges_s[:, 1:2], self._windows_s / 2
        reach = (first + half_s <= start_s) & (last + half_s >= end_s)
        covered: Flags = self._sound & reach & (self._windows_s <= _LONGEST_WINDOW_S)
        return covered

    def paces(self) -> tuple[Indices, Floats]:
        """For each node and channel, its readings and the time between them."""
        readings = np.add.reduceat(self.rows["readings"], self.firsts)
        seconds = self.until[self.lasts] - self.since[self.firsts]
        return readings.astype(np.intp), seconds / np.maximum(1, readings - 1)

    def ranges(self) -> tuple[Floats, Floats]:
        """For each node and channel, the lowest and the highest mean of a second."""
        low = np.minimum(self._low, self._after)
        high = np.maximum(self._low + 255 * self._step, self._after)
        return np.minimum.reduceat(low, self.firsts), np.maximum.reduceat(high, self.firsts)

    def over(self, nodes: Indices, edges_s: Floats, spans: Sequence[Span]) -> _Sums:
        """Of nodes that follow each other. `edges_s` has a row of the spans' edges for each."""
        floors = np.floor(edges_s)
        seconds, owners = floors.astype(np.intp)[..., None] + _AROUND, nodes[:, None, None]
        laid_s = self._begins + _APART_S * self._node
        pieces = laid_s.searchsorted(seconds + _APART_S * owners, "right")
        pieces = np.maximum(pieces - 1, self.firsts[owners])
        into = seconds - self._begins[pieces]
        inner = into.clip(0, self._knots[pieces] - 1)
        outer = np.where(into[..., None] < 0, self._before[owners], self._after[pieces])
        totals = self._bases[pieces] + self._inner(pieces, inner)
        totals += outer * (into - inner)[..., None]
        rates = np.moveaxis(np.diff(totals, axis=2), 2, 0)
        far_left, left, middle, right, far_right = rates
        share = (edges_s - floors)[..., None]
        at_edges = totals[:, :, 2] + middle * share + steps.gain(rates, share, 1.0)
        # A step between steady levels is placed within its second.
        swing = np.ptp(rates[1:4], axis=0)
        unsteady = np.abs(far_left - left) + np.abs(far_right - right)
        smear = np.minimum(swing, unsteady + swing / 4) / 4
        # Where the readings begin or end, only one side of a step is seen.
        first, last = self.since[self.firsts[nodes], None], self.until[self.lasts[nodes], None]
        blind = (floors[..., None] - 0.5 < first) * (1 - share)
        blind += (floors[..., None] + 1.5 > last) * share
        # A mean has moved a part of each step across the edge.
        smear = np.maximum(smear, swing * blind) + swing * self._windows_s / 8
        # A seam between two pieces may be two seconds long.
        seam_s = np.where(into >= self._knots[pieces] - 1, self._apart[pieces], 1)[..., 2:3]
        smear = np.where(seam_s > 1, seam_s * np.ptp(rates, axis=0), smear).sum(axis=1)
        # A counter's rise is the same on any clock, and power the same for any length of second.
        own_s = (edges_s[:, 1::2] - edges_s[:, ::2]).sum(axis=1, keepdims=True)
        pace = np.where(self.counts, 1, length(spans) / np.maximum(own_s, 1e-9))
        amounts = (at_edges[:, 1::2] - at_edges[:, ::2]).sum(axis=1) * pace
        gained = (middle[:, 1::2] - middle[:, ::2]).sum(axis=1)
        return _Sums(amounts, *self._shared_out(nodes, edges_s), smear, gained, middle.sum(axis=1))

    def _shared_out(self, nodes: Indices, edges_s: Floats) -> tuple[Indices, Floats]:
        """The readings and the variance between the edges, by the pieces' time there."""
        own = slice(self.firsts[nodes[0]], self.lasts[nodes[-1]] + 1)
        since, until, edges = self.since[own], self.until[own], edges_s[self._node[own] - nodes[0]]
        seconds = np.zeros_like(since)
        for start, end in zip(edges.T[::2, :, None], edges.T[1::2, :, None], strict=True):
            seconds += until.clip(start, end) - since.clip(start, end)
        shares, firsts = seconds / np.maximum(until - since, 1e-9), self.firsts[nodes] - own.start
        readings = np.add.reduceat(self.rows["readings"][own] * shares, firsts)
        variance = np.add.reduceat(self.rows["variance"][own] * shares, firsts)
        return readings.round().astype(np.intp), variance

    @cached_property
    def seconds(self) -> Floats:
        """All nodes' knots, between their `bounds`."""
        ahead: Floats = (self._begins - self._starts).repeat(self._widths).astype(float)
        return ahead + np.arange(len(ahead))

    def rates(self, rows: tuple[int, ...]) -> Floats:
        """The sum of those channels from each of `seconds` on, for each of the run's seconds."""
        if rows not in self._rates:
            lasted_s = self.seconds[np.array(self.bounds[1:]) - 1] + 1
            pace = lasted_s / (lasted_s + self.shifts_s[:, -1] - self.shifts_s[:, 0])
            weights = np.where(self.counts.take(rows), pace[:, None], 1)
            low, step, after = (
                each.take(rows, axis=1) * weights[self._node]
                for each in (self._low, self._step, self._after)
            )
            rates = self._rates[rows] = low.sum(axis=1).repeat(self._widths)
            for row, own in zip(rows, step.T, strict=True):
                rates += own.repeat(self._widths) * self._levels[row]
            rates[self.bounds[:-1]] = (self._before.take(rows, axis=1) * weights).sum(axis=1)
            rates[self._starts + self._knots - 1] = after.sum(axis=1)
        return self._rates[rows]


class Rolled(Block):
    """One node's share of a stack. It has no values, and makes a curve only when asked for one."""

    def __init__(self, stack: _Stack, node: int) -> None:
        self._stack, self._node = stack, node
        self._own = slice(stack.firsts.item(node), stack.lasts.item(node) + 1)
        self._figures, self.values = {}, np.empty((len(stack.counts), 0))
        self._first, self._end = stack.bounds[node : node + 2]
        self._unseen: dict[tuple[Span, ...], Unseen] = {}

    @cached_property
    def at(self) -> Floats:  # type: ignore[override]
        marks_s, shifts_s = self._stack.marks_s[self._node], self._stack.shifts_s[self._node]
        seconds = self._stack.seconds[self._first : self._end]
        at: Floats = seconds + np.interp(seconds, marks_s, shifts_s)
        return at

    @cached_property
    def read(self) -> Curve:  # type: ignore[override]
        return self._curve(np.array([self._rates([row]) for row in range(self.rows)]))

    @cached_property
    def shape(self) -> Curve:  # type: ignore[override]
        return self.read

    @cached_property
    def curve(self) -> Curve:  # type: ignore[override]
        return steps.stepped(self.read)

    def summed(self, rows: Sequence[int]) -> Block:
        read = self._curve(self._rates(rows))
        return Block(self.at, self.values[0], steps.stepped(read), read, read)

    def _rates(self, rows: Sequence[int]) -> Floats:
        return self._stack.rates(tuple(rows))[self._first : self._end - 1]

    def _curve(self, rates: Floats) -> Curve:
        dense = self._stack.dense[: rates.shape[-1]]
        return Curve(self.at, rates, rates, dense, dense, rates[..., 0], rates[..., -1])

    def _sums(self, spans: tuple[Span, ...]) -> tuple[_Sums, int]:
        if (sums := self._stack.known.get(spans)) is not None:
            return sums, self._node
        edges_s = np.interp(np.ravel(spans), self.at, self._stack.seconds[self._first : self._end])
        return self._stack.over(np.array([self._node]), edges_s[None], spans), 0

    def _work_out(self, spans: tuple[Span, ...]) -> Figures:
        (sums, row), seconds = self._sums(spans), length(spans)
        integrals = [Integral(amount, amount, seconds) for amount in sums.amounts[row].tolist()]
        return Figures(False, integrals, sums.readings[row].tolist())

    def unseen(self, spans: tuple[Span, ...]) -> Unseen:
        if spans not in self._unseen:
            sums, row = self._sums(spans)
            self._unseen[spans] = Unseen(*(each[row].tolist() for each in sums[2:]))
        return self._unseen[spans]

    def longest_step_s(self, row: int, start: float, end: float) -> float:
        return float(self._stack.rows["longest_s"][self._own, row].max())

    def first_in_run_s(self, row: int) -> float:
        since_s: float = self._stack.since.item(min(self._own.start + 1, self._own.stop - 1), row)
        return since_s + float(self._stack.shifts_s.item(self._node, 0))
