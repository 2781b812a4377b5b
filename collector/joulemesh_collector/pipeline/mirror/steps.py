"""The lines of means on a fixed grid: each device's counted power, and each channel's rate.

They are read off the one query's curves. A step that is written again overwrites itself.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from joulemesh_collector.analysis.accounting import counted_power
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.integrate.curve import Curve, Flags
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.membership import Tree
from joulemesh_collector.model.run import Window
from joulemesh_collector.model.system import System
from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_collector.model.windows import merged
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.mirror import reach
from joulemesh_collector.pipeline.mirror.pages import PAGE_NS
from joulemesh_collector.pipeline.mirror.readings import channel_series
from joulemesh_collector.pipeline.query.energy import energy
from joulemesh_collector.remote import line_protocol
from joulemesh_collector.store.interface import Store
from joulemesh_proto.channels import THROTTLE

Roles = Mapping[str, Sequence[tuple[int, str]]]
_DEVICES_AT_ONCE = 16
_FLAG = b"false", b"true"


class Steps:
    def __init__(self, store: Store, system: System, step_s: int, *, means: bool) -> None:
        self._store, self._step_s, self._means = store, step_s, means
        self._tree = Tree(system)

    def roles(self) -> dict[str, str]:
        read = self._store.devices()
        return {name: self._tree.role(name) or role for name, role in read.items()}

    def windows(self, changed: Iterable[tuple[str, Window]]) -> Iterator[tuple[list[str], Window]]:
        """A device goes with all that holds it or lies in it, since only one of them may count."""
        by_root = grouped(changed, lambda each: self._tree.root(each[0]))
        by_window: dict[Window, list[list[str]]] = defaultdict(lambda: [[]])
        step_ns = self._step_s * 10**9
        length_ns = (PAGE_NS // step_ns + 1) * step_ns
        for name, each in sorted(by_root.items()):
            for start, end in merged(span for _, span in each):
                for first in range(start, end, length_ns):
                    groups = by_window[first, min(end, first + length_ns)]
                    if len(groups[-1]) >= _DEVICES_AT_ONCE:
                        groups.append([])
                    groups[-1] += [name, *self._tree.below(name)]
        return ((group, span) for span, groups in sorted(by_window.items()) for group in groups)

    def lines(
        self,
        placer: Placer,
        names: list[str],
        unix_ns: Window,
        roles: Roles,
        reach_s: tuple[int, int] = reach.USUAL_S,
    ) -> Iterator[bytes]:
        """Of those steps, and of the earlier ones that their readings settle.

        `reach_s` is how far before and after them the query looks.
        """
        step_s, step_ns = self._step_s, self._step_s * 10**9
        before, after = (-(-seconds // step_s) for seconds in reach_s)
        edges_ns = np.arange(
            unix_ns[0] - before * step_ns, unix_ns[1] + after * step_ns + 1, step_ns
        )
        edges, last = (edges_ns - edges_ns[0]) / 1e9, len(edges_ns) - 1 - after
        on_line = edges_ns + (placer.wall.to_clock(unix_ns[0]) - unix_ns[0])
        members = self._tree.metered(names)
        further: dict[tuple[int, int], list[str]] = defaultdict(list)
        for family in energy(self._store, placer, members, on_line.tolist()):
            first, needed_s = reach.needed(family, edges, before, last, reach_s)
            if needed_s != reach_s:
                further[needed_s] += (account.device.name for account in family)
                continue
            for account in family:
                name, due = account.device.name, slice(first, last)
                if account.counted and name in roles:
                    yield from _power(account, edges, due, edges_ns[due], roles[name])
                if self._means:
                    yield from _means(account, edges[first : last + 1], edges_ns[due])
        for needed_s, group in further.items():
            yield from self.lines(placer, group, unix_ns, roles, needed_s)


def _measured(curve: Curve | None, edges: Floats) -> Floats:
    """The share of each step that lies between readings with no gap."""
    if curve is None:
        return np.zeros(len(edges) - 1)
    if curve.gapless and not curve.holes(edges[0], edges[-1]):
        return np.ones(len(edges) - 1)
    return reach.shares(curve.knots, curve.dense, edges)


def _power(
    account: Account, edges: Floats, due: slice, at_ns: Stamps, roles: Sequence[tuple[int, str]]
) -> Iterator[bytes]:
    series = counted_power.series_of(account)
    feeds = len(series) + sum(len(meter.silent) for meter in account.counted)
    coverage = np.sum([_measured(each.block.curve, edges) for each in series], 0)[due] / feeds
    known: Flags = np.any([reach.known(each, edges) for each in series], 0)[due]
    watts = counted_power.mean_power_w(account, edges)[due]
    # Whatever a late reading may change is a field: a new tag would make a second point.
    fields = b"power_w=%%.10g,own_w=%%.10g,coverage=%%.4g,whole=%s,simulated=%s" % (
        _FLAG[account.whole],
        _FLAG[any(each.trace.simulated for each in series)],
    )
    role_of = np.searchsorted([since_ns for since_ns, _ in roles[1:]], at_ns, "right")
    for index, (_, role) in enumerate(roles):
        kept = (role_of == index) & known
        start = line_protocol.series(
            "joulemesh_power", {"device": account.device.name, "role": role}
        )
        table = watts * account.counts, watts, coverage, at_ns
        yield line_protocol.points(start, fields, *(column[kept].tolist() for column in table))
        if not account.counts:
            # Another of its meters may have counted in these steps before its rack delivered.
            unread = at_ns[(role_of == index) & ~kept]
            yield line_protocol.points(start, b"power_w=0", unread.tolist())


def _means(account: Account, edges: Floats, at_ns: Stamps) -> Iterator[bytes]:
    # The mean of a set of bits says nothing.
    meant = (each for each in account.device.series if each.channel.quantity != THROTTLE)
    for block, alike in grouped(meant, lambda series: series.block).items():
        if block.curve is None:
            continue
        coverage = _measured(block.curve, edges)
        kept = coverage > 0
        means = np.atleast_2d(np.diff(block.curve.total_at(edges)) / np.diff(edges))
        rows = means[:, kept].tolist()
        # The channels of a block differ only in a line's start and its mean.
        steps = zip(coverage[kept].tolist(), at_ns[kept].tolist(), strict=True)
        ends = [b"", *(b"mean=%%.10g,coverage=%.4g %d\n" % step for step in steps)]
        for series in alike:
            start = channel_series(
                "joulemesh_mean", series.channel, simulated=series.trace.simulated
            )
            yield start.replace(b"%", b"%%").join(ends) % tuple(rows[series.row])
