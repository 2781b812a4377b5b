"""The audit of a report against a benchmark's rules, as rows."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from joulemesh_collector.model.finding import some
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.report import Report
from joulemesh_collector.model.rules import RuleCheck

WORDS = {"fail": "FAIL", "unknown": "can't tell", "pass": "pass"}
_VARIABLE = re.compile(r"(\S*\d\S*)")
_FIGURE = re.compile(r"(-?[\d,]*\.?\d+(?:e[-+]\d+)?)(%?)")


class Ruling(NamedTuple):
    check: RuleCheck
    """The worst of a rule's checks."""
    evidence: str
    """That of all runs with its verdict."""
    of_runs: list[tuple[str, RuleCheck]]
    """Each with its run's name, the worst first. Empty unless their evidence differs."""


def checklists(report: Report) -> dict[str, list[Ruling]]:
    """By the name of the set of rules."""
    checks = [(run.name, check) for run in report.runs for check in run.rules]
    checks += [("", check) for check in report.rules]
    checks.sort(key=lambda pair: list(WORDS).index(pair[1].verdict))
    by_rule = grouped(checks, lambda pair: (pair[1].rules, pair[1].id))
    return grouped((_ruling(by_rule[key]) for key in sorted(by_rule)), lambda r: r.check.rules)


def _ruling(checks: list[tuple[str, RuleCheck]]) -> Ruling:
    name, worst = checks[0]
    said = [check.evidence for _, check in checks if check.verdict == worst.verdict]
    runs = f"{len(said)} of {len(checks)} runs"
    if len(said) == len(checks):
        runs = f"all {len(said)} runs" + " alike" * (len(set(said)) == 1)
    elif len(said) == 1:
        runs = f"{name}; {runs}"
    differs = any(check.evidence != worst.evidence for _, check in checks)
    return Ruling(worst, _merged(said) + f" ({runs})" * (len(checks) > 1), checks * differs)


def _merged(evidence: Sequence[str]) -> str:
    """Clauses that differ only in figures and names become one, with the figures' range."""
    alike: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for clause in (clause for each in evidence for clause in each.split("; ")):
        pieces = _VARIABLE.split(clause)
        alike[tuple(pieces[::2])].append(pieces)
    return "; ".join(
        "".join(map(_range, zip(*clauses, strict=True)))
        + f" in {len(clauses)} of them" * (len(clauses) < len(evidence))
        for clauses in alike.values()
    )


def _range(words: Sequence[str]) -> str:
    distinct = sorted(set(words))
    if len(distinct) > 1 and all(map(_FIGURE.fullmatch, distinct)):
        distinct.sort(key=lambda word: float(word.rstrip("%").replace(",", "")))
        return f"{distinct[0]}\N{EN DASH}{distinct[-1]}"
    return some(distinct)
