"""A chunk's readings as energy over time: what the integrator makes of them at each whole second.

Times are the agent's. Packed, a rollup is `HEAD`, a `ROW` for each channel, a byte for each second
and channel, and the CRC-32 of all that. A byte is the mean rate up to the next second, in `step`s
above `low`. They are rounded as a running sum, so that their errors never add up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from joulemesh_collector.analysis.integrate import counters, curve, sampling_error, series
from joulemesh_collector.analysis.integrate.curve import Indices
from joulemesh_collector.model.trace import Floats, Trace
from joulemesh_proto.channels import THROTTLE, Channel

VERSION = 2
"""Of the method. A rollup of another is made anew from its chunk."""
SLOWEST_S = 0.25
"""The readings of a slower source are hardly more than their rollup would be."""
_LEVELS = 254
_MOST_DWARFED_S = 1e10
"""Beside a running total of so many seconds of its rate, a channel still has its digits."""
_CRC_RESIDUE = 0x2144DF1C
"""The CRC-32 of any bytes that end in their own."""
_TIMES = ("since_s", "until_s")

HEAD = np.dtype([("version", "u1"), ("channels", "<u2"), ("knots", "<u4"), ("first_s", "<i8")])
ROW = np.dtype(
    [
        # The first and the last reading, and the times that they speak of, from the first knot.
        *((name, "<f8") for name in ("first", "last")),
        *((name, "<f4") for name in ("since_s", "until_s")),
        # The totals from the first reading to the first knot, and from the last knot to the last.
        *((name, "<f4") for name in ("lead", "tail")),
        *((name, "<f4") for name in ("low", "step", "variance")),
        # 0 readings: the channel needs repair, and so its chunk.
        ("readings", "<u2"),
        ("longest_s", "<f2"),
    ]
)


class Stretch(NamedTuple):
    """The ticks of one node's table, on its own clock."""

    channels: Sequence[Channel]
    first_ns: int
    last_ns: int

    @property
    def first_s(self) -> int:
        return -(-self.first_ns // 10**9)

    @property
    def knots(self) -> int:
        return self.last_ns // 10**9 + 1 - self.first_s


def starts_s(stretches: Sequence[Stretch]) -> Indices:
    """Where each one's first knot lies when they are laid end to end."""
    return np.cumsum([0, *(each.knots + 2 for each in stretches[:-1])])


def pack(stretches: Sequence[Stretch], traces: Sequence[Trace]) -> list[bytes]:
    """Of like layouts, each with two knots or more. The traces hold them all, from their `starts_s`.

    Gives none if one of several has too few readings of a channel to be taken with the others.
    """
    starts, counts = starts_s(stretches), np.array([each.knots for each in stretches])
    firsts, nodes = counts.cumsum() - counts, np.arange(len(counts)).repeat(counts)
    seconds = np.arange(len(nodes)) - firsts[nodes]
    shape = len(counts), len(traces)
    rows = {name: np.zeros(shape) for name in ROW.names or ()}
    totals = np.zeros((len(nodes), len(traces)))
    for numbers, at, values in series.tables(traces, 0):
        begins = at.searchsorted(starts - 1)
        if np.diff(begins, append=len(at)).min() > 2:
            channels = [[each.channels[number] for number in numbers] for each in stretches]
            knots = starts[nodes] + seconds
            like = traces[numbers[0]]
            totals[:, numbers], told = _integrated(like, channels, at, values, begins, knots, nodes)
            for name, each in told.items():
                rows[name][:, numbers] = each - starts[:, None] if name in _TIMES else each
        elif len(stretches) > 1:
            return []
    levels = _levels(totals, rows, firsts, nodes, seconds)
    table = np.empty(shape, ROW)
    for name, each in rows.items():
        table[name] = each
    packed = []
    for stretch, own, first in zip(stretches, table, firsts.tolist(), strict=True):
        head = np.array((VERSION, len(traces), stretch.knots, stretch.first_s), HEAD)
        body = head.tobytes() + own.tobytes() + levels[first : first + stretch.knots].tobytes()
        packed.append(body + crc32(body).to_bytes(4, "little"))
    return packed


def _integrated(
    like: Trace,
    channels: Sequence[Sequence[Channel]],
    at: Floats,
    values: Floats,
    begins: Indices,
    knots: Floats,
    nodes: Indices,
) -> tuple[Floats, dict[str, Floats]]:
    """The totals from each node's first reading to its knots, and what its rows say of the readings."""
    ends, asked_s = np.append(begins[1:], len(at)) - 1, like.interval_s
    sensor = series.sensor_of(like.channel, asked_s)
    if sensor.counts:
        read = counters.from_tally(at, values, asked_s, like.channel)
        read.starts[:, ends[:-1]] = 0
    else:
        read = curve.from_rates(at - sensor.window_s / 2, values, curve.dense_steps(at, asked_s))
    read.dense[ends[:-1]] = False
    since, until = read.knots[begins], read.knots[ends]
    # Beyond a node's readings its own nearest rate holds, and not the next node's.
    inside = knots.clip(since[nodes], until[nodes])
    totals = read.total_at(np.concatenate([since, until, inside]))
    first, last, totals = np.split(totals, [len(begins), 2 * len(begins)], axis=1)
    held = np.where(knots < inside, read.starts[:, begins[nodes]], read.ends[:, ends[nodes] - 1])
    steps = read.seconds.copy()
    steps[ends[:-1]] = 0
    readings, longest_s = ends + 1 - begins, np.maximum.reduceat(steps, begins)
    sound = series.plain(channels, at, values, asked_s, begins)
    gapless = np.add.reduceat(read.dense, begins) == readings - 1
    sound &= (gapless & (readings < 1 << 16))[:, None]
    # The totals run on from node to node, so one's false reading would round away the next one's.
    sizes = np.maximum.reduceat(np.abs(read.starts), begins, axis=1)
    sound &= ((np.abs(first) <= _MOST_DWARFED_S * sizes) | (sizes == 0)).T
    if like.channel.quantity == THROTTLE:
        # The finding on throttling needs each reading's bits.
        sound &= np.maximum.reduceat(values, begins, axis=1).T == 0
    told = {"first": values[:, begins].T, "last": values[:, ends].T, "tail": (last - first).T}
    told |= {"since_s": since[:, None], "until_s": until[:, None]}
    told |= {"readings": sound * readings[:, None], "longest_s": longest_s[:, None]}
    if like.channel.meters_energy and not sensor.counts:
        added = sampling_error.unseen_variance(read, sensor)
        added[:, ~(read.dense[1:] & read.dense[:-1])] = 0
        told["variance"] = np.add.reduceat(added, begins, axis=1).T.clip(max=1e38)
    return (totals - first[:, nodes] + held * (knots - inside)).T, told


def _levels(
    totals: Floats, rows: dict[str, Floats], firsts: Indices, nodes: Indices, seconds: Indices
) -> NDArray[np.uint8]:
    """The bytes for those totals. It sets the rows' scales, and takes what the bytes hold off `tail`."""
    lasts = np.append(firsts[1:], len(nodes)) - 1
    rates = np.diff(totals, axis=0, append=totals[-1:])
    rates[lasts] = rates[lasts - 1]
    low = rows["low"] = _stored(np.minimum.reduceat(rates, firsts))
    spread = np.maximum.reduceat(rates, firsts) - low
    step = rows["step"] = _stored(np.maximum(spread / _LEVELS, 1e-6 * np.abs(low)))
    lead = rows["lead"] = totals[firsts]
    above = totals - lead[nodes] - seconds[:, None] * low[nodes]
    running = np.rint(above / (step + (step == 0))[nodes])
    levels = np.diff(running, axis=0, append=running[-1:]).clip(0, 255)
    levels[lasts] = 0
    rows["tail"] -= lead + low * seconds[lasts, None] + step * np.add.reduceat(levels, firsts)
    return np.asarray(levels, np.uint8)


def _stored(numbers: Floats) -> Floats:
    return numbers.astype(np.float32).astype(np.float64)


def is_current(packed: bytes) -> bool:
    """Whether it is undamaged, and of this method."""
    return crc32(packed) == _CRC_RESIDUE and len(packed) > HEAD.itemsize and packed[0] == VERSION


def first_second(packed: bytes) -> int:
    return int.from_bytes(packed[7:15], "little", signed=True)
