"""Devices inside devices: a rack or its trays count, never both."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.meters import COVERAGE_SLACK
from joulemesh_collector.analysis.quality.cross_checks import margin_j
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.grouping import added_up, grouped
from joulemesh_collector.model.membership import shared_containers
from joulemesh_collector.model.run import Run
from joulemesh_proto import nodeset
from joulemesh_proto.channels import SUPPLIES

_ONE_METER = 1.1
"""Two reads of one meter give energies within this factor."""


def contents(accounts: Sequence[Account]) -> dict[str | None, list[Account]]:
    """What lies directly in each device; under None, what lies in none."""
    return grouped(accounts, lambda account: account.device.within)


def settled(accounts: Sequence[Account]) -> list[Account]:
    """The accounts, each knowing whether it counts toward the total."""
    inside = contents(accounts)

    def counting(account: Account) -> list[Account]:
        below = [each for inner in inside.get(account.device.name, ()) for each in counting(inner)]
        return [account] if not below or _outdoes(account, below) else below

    chosen = {each.device.name for outer in inside.get(None, ()) for each in counting(outer)}
    return [a if a.device.name in chosen else replace(a, counts=False) for a in accounts]


def _outdoes(outer: Account, below: list[Account]) -> bool:
    """The outer meter counts, unless its contents are all known whole and measured better."""
    if not outer.whole or _falls_short(outer, below):
        return False
    if not all(account.whole for account in below):
        return True
    inner_j = sum(account.energy_j for account in below)
    measured = sum(account.measured_j for account in below) / inner_j if inner_j else 0.0
    return outer.coverage > 0 and outer.coverage >= measured - COVERAGE_SLACK


def _falls_short(outer: Account, below: list[Account]) -> bool:
    """Whether its meter shows clearly less than what lies in it."""

    def margin(account: Account) -> float:
        return sum(margin_j(meter, account.device.spec) for meter in account.counted)

    least_j = sum(each.measured_j - each.device.share * margin(each) for each in below)
    return bool(outer.counted) and outer.energy_j / outer.device.share + margin(outer) < least_j


def of_container(outer: Account, inside: list[Account]) -> Iterator[Finding]:
    if inside and _falls_short(outer, inside):
        name = outer.device.name
        message = (
            f"The meter of {name} shows less than the devices inside it, so they count instead. It may"
            " lack a feed, or `contains` may name too much."
        )
        yield Finding("below_parts", "error", message, name)


def of_run(run: Run) -> list[Finding]:
    return [
        Finding(
            "container_shared",
            "info",
            f"{outer} also holds {nodeset.fold(others)}, which the run does not use, so its own meter"
            " and losses are left out. To count a part of it, give it a `share`.",
            outer,
        )
        for outer, others in shared_containers(run.devices, run.system).items()
    ]


def of_shared_supplies(accounts: Sequence[Account]) -> Iterator[tuple[list[str], Finding]]:
    """Sleds that each pass their enclosure's power off as their own."""
    fed: dict[str, dict[str, Account]] = defaultdict(dict)
    for account in accounts:
        counted = {meter.channel.meter for meter in account.counted if account.counts}
        for channel in account.device.channels:
            if (
                not channel.part
                and channel.meter in counted
                and (supplies := channel.label(SUPPLIES))
            ):
                fed[supplies][account.device.name] = account
    for sleds in fed.values():
        read_j = [each.energy_j / each.device.share for each in sleds.values()]
        times = round(sum(each.device.share for each in sleds.values()), 1)
        if times > 1 and max(read_j) <= _ONE_METER * min(read_j):
            message = (
                f"{nodeset.fold(sleds)} each report all that the same power supplies take in, so their"
                f" enclosure is counted {times:g} times. Read one of their BMCs as a device that"
                " `contains` them. For reports alone, `share`s that add up to 1 will do too."
            )
            yield list(sleds), Finding("meter_shared", "error", message)


def by_role_j(accounts: Sequence[Account]) -> dict[str, float]:
    return added_up((role, sign * each.energy_j) for role, sign, each in role_terms(accounts))


def role_terms(accounts: Sequence[Account]) -> list[tuple[str, int, Account]]:
    """What adds to and takes from each role. A container keeps what its contents leave, if they fit."""
    inside = contents(accounts)

    def split(account: Account) -> list[tuple[str, int, Account]]:
        terms = [term for inner in inside.get(account.device.name, ()) for term in split(inner)]
        if not account.metered:
            return terms
        if account.energy_j < sum(sign * each.energy_j for _, sign, each in terms):
            terms = []
        role = account.device.role
        return [*terms, (role, 1, account), *((role, -sign, each) for _, sign, each in terms)]

    return [term for account in accounts if account.counts for term in split(account)]
