"""Tells from its rhythm whether a log's rows are one meter's, or several meters' in turn."""

import numpy as np

from joulemesh_collector.formats.power.contents import Contents
from joulemesh_collector.formats.power_file import FileOptions
from joulemesh_collector.model.trace import Floats, Stamps, Trace

_SECOND_NS = 10**9
_BUFFERED_NS = 10**6
_MOST_METERS = 64
_ODDS = 1000


def are_mixed(ns: Stamps, watts: Floats) -> bool:
    """Whether a sensor's readings, in the order of the file, are in truth those of several."""
    read = np.isfinite(watts)
    ns, watts, again = in_order(ns, watts) if read.all() else in_order(ns[read], watts[read])
    ns, watts = ns[:50_000], watts[:50_000]
    # One sensor repeats its value until that is renewed.
    renewed = int(np.count_nonzero(np.diff(watts))) > len(watts) / 2
    return again or (renewed and several(ns, watts) != 1)


def check_one_meter(log: Contents, options: FileOptions, trace: Trace) -> None:
    """Refuses a log of several hosts that does not name them, since they would be averaged."""
    ns, values, channel = trace.stamps_ns, trace.values, trace.channel
    if len(ns) < 2 or options.table.series == "one":
        return
    if _are_of_hosts(ns, values):
        raise log.error(
            f"has {channel.name} of {channel.device} more than once for the same time. If that is of"
            " several hosts, give each as a file, or begin each line with `HOST: `. If it is of one,"
            " give --series one"
        )
    if 4 * np.count_nonzero((ns[1:] == ns[:-1]) & (values[1:] != values[:-1])) >= len(ns):
        message = (
            f"has several readings of {channel.name} with one stamp, which are"
            " averaged. If they are of several hosts, give each host a file of its own."
        )
        log.warn("stamps_repeat", message, channel.device)


def _are_of_hosts(ns: Stamps, values: Floats) -> bool:
    """It takes stamps or values that one meter would not give, whatever its load."""
    steps, turns = np.diff(ns), _taking_turns(values[:10_000])
    together = (steps >= 0) & (steps < _BUFFERED_NS)
    by_second = np.isin(steps, (0, _SECOND_NS)).mean() > 0.9 and steps.min() == 0 < steps.max()
    # One meter's polls share a time too, if that is cut to the second or a pipe held them back.
    if by_second or (together & (steps > 0)).mean() > 0.5:
        return 1 < turns < len(ns) / (len(ns) - int(together.sum())) + 0.5
    # If its logger also stalls now and then, those polls only seem to come in bursts.
    cut = 3 * (steps == _SECOND_NS).sum() > (steps > _SECOND_NS).sum()
    in_bursts = not cut and np.median(burst_sizes(np.sort(ns[:50_000]))) > 1
    return bool(turns > 1 or in_bursts or steps.min() < 0) and are_mixed(ns, values)


def _taking_turns(values: Floats) -> int:
    """How many meters the values alone show, each with its own place in every poll."""
    if (count := _cycle(values, closer=2)) == 1:
        return 1
    # A few values come back by chance, above all in whole watts. Each one makes that less likely.
    move, repeats = _change(values, 1), len(values) - count
    if repeats * np.log(move / (_change(values, count) + 2 / repeats)) < np.log(_ODDS):
        return 1
    # A periodic load drifts against its logger, so its values come back in other places too.
    others = (lag for lag in range(1, min(64 * count, len(values) // 3 + 1)) if lag % count)
    return 1 if any(_change(values, lag) < 0.4 * move for lag in others) else count


def in_order(ns: Stamps, values: Floats) -> tuple[Stamps, Floats, bool]:
    """In the order of time and without copies; and whether they covered some time twice."""
    again = _starts_over(ns)
    if (ns[1:] < ns[:-1]).any():
        order = np.argsort(ns, kind="stable")
        ns, values = ns[order], values[order]
    repeats = ns[1:] == ns[:-1]
    copies = repeats & (values[1:] == values[:-1])
    # Many rows alike are no copies, but steady readings whose times were cut.
    if 2 * copies.sum() <= len(ns) and repeats.sum() < 1.1 * copies.sum():
        return ns[np.r_[True, ~copies]], values[np.r_[True, ~copies]], False
    return ns, values, again


def burst_sizes(stamps_ns: Stamps) -> Stamps:
    """How many rows each poll has, of rows in the order of time. A poll's rows come close together."""
    steps = np.diff(stamps_ns)
    # Most of the time passes between polls, however many rows each has.
    ordered = np.sort(steps) if len(steps) else np.zeros(1)
    usual = ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() / 2)]
    pause = min(usual, np.quantile(ordered, 0.985, method="higher")) / 4
    return np.diff(np.flatnonzero(np.r_[True, steps >= max(pause, 1), True]))


def several(stamps_ns: Stamps, values: Floats) -> int:
    """How many meters rows in the order of time may be of. 0 is several, but not how many."""
    if len(values) < 2:
        return 1
    steps, moves = np.diff(stamps_ns), np.abs(np.diff(values))
    # Cut to the second, several polls may share a stamp.
    whole = not (stamps_ns % _SECOND_NS).any()
    sizes = np.unique(stamps_ns, return_counts=True)[1] if whole else burst_sizes(stamps_ns)
    ends, sizes = np.cumsum(sizes)[:-1] - 1, sizes[1:-1] if len(sizes) > 4 else sizes
    count = _rows_per_poll(sizes, whole) if len(sizes) > 2 or not steps.all() else 1
    if count > 1 and not is_one_curve(values, count, ends):
        return count
    if (lag := _cycle(values)) > 1:
        uneven = np.mean(np.abs(steps - np.median(steps)) >= 0.2 * np.median(steps)) > 0.3
        drift, move = np.median(np.abs(values[lag:] - values[:-lag])), np.median(moves)
        # No real load jumps about, or swings far, at every row and in step with its logger.
        jumps = _change(values, 2) < 1.4 * moves.mean() and drift < move / 3
        swings = jumps or (move > values.mean() / 4 and drift < move / 10)
        if (steps == 0).mean() > 0.2 or _cycle(steps / 1) == lag or (uneven and drift < move / 10):
            return lag
        if swings and drift > 0 and len(values) > 10 * lag:
            return lag
    # Polls that often lack a row.
    usual = round(np.median(sizes))
    if 1 < usual <= _MOST_METERS and len(ends) >= 10 and not is_one_curve(values, usual, ends):
        in_lockstep = np.sort(moves[ends])[:-2].mean() > 2 * np.delete(moves, ends).mean()
        if not whole or in_lockstep or moves.mean() > 1.2 * _change(values, usual):
            return 0
    by_second = whole and steps.any() and np.median(steps[steps > 0]) <= _SECOND_NS
    return 0 if (steps == 0).mean() >= 0.24 and not by_second else 1


def _rows_per_poll(sizes: Stamps, whole: bool) -> int:
    counts = range(2, min(int(sizes.max()), _MOST_METERS) + 1)
    if not whole:
        return max((n for n in counts if (sizes == n).mean() >= 0.6), default=1)
    count = max((n for n in counts if (sizes % n == 0).mean() >= 0.9), default=1)
    # A logger that is a little slow has a row less at even intervals. Lost rows come at random.
    apart = np.diff(np.flatnonzero(sizes != count))
    slow = len(apart) > 1 and 3 < apart.max() < 2 * apart.min() and np.ptp(sizes) == 1
    return 1 if slow else count


def _cycle(values: Floats, closer: int = 3) -> int:
    """After how many rows the values come back, if they are then that many times `closer`."""
    changes = [_change(values, lag) for lag in range(1, min(16, len(values) // closer) + 1)]
    return next((lag for lag, each in enumerate(changes, 1) if each < changes[0] / closer), 1)


def _starts_over(stamps_ns: Stamps) -> bool:
    """Whether rows that are otherwise in order cover some time twice, as two joined logs do."""
    falls = stamps_ns[1:] < stamps_ns[:-1]
    if 2 * np.count_nonzero(falls) > len(falls):
        stamps_ns, falls = stamps_ns[::-1], (stamps_ns[1:] > stamps_ns[:-1])[::-1]
    back = np.flatnonzero(falls) + 1
    if not 0 < len(back) <= len(stamps_ns) / 5:
        return False
    # A clock that is set back repeats a moment, not a good part of the log.
    covered = np.maximum.reduceat(stamps_ns, np.r_[0, back]) - stamps_ns[np.r_[0, back]]
    return float(covered.sum(dtype=float)) > 1.05 * float(np.ptp(stamps_ns))


def is_one_curve(values: Floats, count: int, ends: Stamps) -> bool:
    """One meter's next row is closer than its next poll, also from the `ends` of polls."""
    moves = np.abs(np.diff(values))
    if len(ends) < 10:
        return False
    return bool(_change(values, count) > 1.4 * max(moves.mean(), moves[ends].mean()))


def _change(values: Floats, lag: int) -> float:
    return float(np.abs(values[lag:] - values[:-lag]).mean()) if lag < len(values) else 0.0
