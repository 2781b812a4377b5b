"""What the sets of rules are judged on, and the tests that several of them share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.counted_power import series_of
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.uncertainty.accuracy import accuracy_of
from joulemesh_collector.model.report import RunReport
from joulemesh_collector.model.rules import Verdict
from joulemesh_collector.model.run import Run
from joulemesh_proto import nodeset
from joulemesh_proto.channels import Channel

Found = tuple[Verdict, str]
"""A verdict and its evidence."""
Ruling = tuple[str, str, Found]
"""A rule's id, the rule in a line, and what was found."""

NO_READINGS: Found = "fail", "no node's power was read in the run"
_SLOWEST_S = 1.05
"""The rules give no tolerance for jitter. This one, and the next, are joulemesh's own."""
_LONGEST_GAP_S = 2.5


def verdict(passed: bool) -> Verdict:
    return "pass" if passed else "fail"


def worst(*found: Found) -> Found:
    """The worst verdict, with the evidence of all that have it."""
    lowest = min((each for each, _ in found), key=("fail", "unknown", "pass").index)
    return lowest, "; ".join(dict.fromkeys(said for each, said in found if each == lowest))


def names(accounts: Sequence[Account]) -> str:
    return nodeset.fold(account.device.name for account in accounts)


class Pace(NamedTuple):
    """How a series that counts was read over the performance phase."""

    channel: Channel
    from_file: bool
    refresh_s: float
    first_s: float
    last_s: float
    readings: int
    gap_s: float


def paces(account: Account) -> list[Pace]:
    return [
        Pace(
            series.channel,
            series.from_file,
            series.refresh_s,
            float(series.at[0]),
            float(series.at[-1]),
            series.readings(account.spans),
            max(series.block.longest_step_s(series.row, *span) for span in account.spans),
        )
        for series in series_of(account)
    ]


@dataclass(frozen=True)
class Evidence:
    run: Run
    report: RunReport
    accounts: Sequence[Account]
    spans: Sequence[Span]
    paces: Mapping[str, list[Pace]]

    def role(self, role: str) -> list[Account]:
        return [account for account in self.accounts if account.device.role == role]

    def measured_whole(self, account: Account) -> bool:
        """By its own meter, or by that of the rack which counts in its place."""
        if not account.counts and account.device.within:
            outer = next(a for a in self.accounts if a.device.name == account.device.within)
            return self.measured_whole(outer)
        return account.whole and account.coverage > 0

    @property
    def metered(self) -> list[Account]:
        """The devices whose meters stand for the nodes."""
        return [
            account
            for account in self.accounts
            if account.counts and account.counted and account.device.role in ("node", "rack")
        ]

    @property
    def series(self) -> list[Pace]:
        return [pace for account in self.metered for pace in self.paces[account.device.name]]

    def all_nodes_whole(self) -> Found:
        nodes, stated = self.role("node"), self.run.facts.hosts or 0
        if lacking := [node for node in nodes if not self.measured_whole(node)]:
            vague = all(node.boundary == "unstated" for node in lacking)
            how = "nothing says what is metered of" if vague else "not measured whole:"
            return "unknown" if vague else "fail", f"{how} {names(lacking)}"
        if stated > len(nodes):
            return "fail", f"{len(nodes)} measured of the {stated} nodes that the log states"
        return ("pass", f"measured whole: {names(nodes)}") if nodes else NO_READINGS

    def interconnect(self) -> Found:
        switches = self.role("switch")
        if unknown := [s for s in switches if not (s.declared_j or self.measured_whole(s))]:
            return "fail", f"neither measured in the run nor declared: {names(unknown)}"
        if switches:
            declared = [switch for switch in switches if switch.declared_j]
            measured = [switch for switch in switches if not switch.declared_j]
            kinds = {"measured": measured, "declared": declared}
            return "pass", "; ".join(f"{how}: {names(them)}" for how, them in kinds.items() if them)
        if max(len(self.role("node")), self.run.facts.hosts or 0) <= 1:
            return "pass", "one node needs none"
        if any(account.counts and account.whole for account in self.role("rack")):
            return "unknown", "no switch is named, though the rack's meter may enclose them"
        return "fail", "no switch is measured or declared"

    def once_a_second(self, least: int = 0) -> Found:
        if not (used := self.series):
            return NO_READINGS
        slowest = max(used, key=lambda series: series.refresh_s)
        gappiest = max(used, key=lambda series: series.gap_s)
        fewest = min(series.readings for series in used)
        return worst(
            (
                verdict(0 < slowest.refresh_s <= _SLOWEST_S),
                f"a new reading every {slowest.refresh_s:.3g} s on {slowest.channel.device}",
            ),
            (
                verdict(gappiest.gap_s <= _LONGEST_GAP_S),
                f"up to {gappiest.gap_s:.3g} s without one on {gappiest.channel.device}",
            ),
            (verdict(fewest >= least), f"{fewest:,} readings at the fewest"),
        )

    def meter_within(self, limit: float) -> Found:
        known = [accuracy_of(m, a.device.spec) for a in self.metered for m in a.counted]
        if not known:
            return NO_READINGS
        if any(basis == "assumed" for _, basis in known):
            return "unknown", "no `accuracy` or `calibration` is given in the system description"
        accuracy, basis = max(known)
        return verdict(accuracy <= limit), f"{basis} to be within {accuracy:.1%}"
