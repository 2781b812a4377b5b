"""The audit of a report against a benchmark's rules, as rows."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from joulemesh_collector.model.finding import some
from joulemesh_collector.model.report import Report
from joulemesh_collector.model.rules import RuleCheck

WORDS = {"fail": "FAIL", "unknown": "can't tell", "pass": "pass"}
_VARIABLE = re.compile(r"(\S*\d\S*)")
_FIGURE = re.compile(r"(-?[\d,]*\.?\d+(?:e[-+]\d+)?)(%?)")


def by_rule(report: Report) -> Iterator[list[tuple[str, RuleCheck]]]:
    """For each rule its checks, the worst first, each with its run's name."""
    found: dict[tuple[str, str], list[tuple[str, RuleCheck]]] = defaultdict(list)
    for name, checks in [*((run.name, run.rules) for run in report.runs), ("", report.rules)]:
        for check in checks:
            found[check.rules, check.id].append((name, check))
    for _, checks_of_runs in sorted(found.items()):
        yield sorted(checks_of_runs, key=lambda pair: list(WORDS).index(pair[1].verdict))


def worst_checks(report: Report) -> Iterator[tuple[RuleCheck, str]]:
    """For each rule, its worst verdict over the runs, and the evidence of all runs that have it."""
    for checks in by_rule(report):
        name, worst = checks[0]
        said = [check.evidence for _, check in checks if check.verdict == worst.verdict]
        runs = f"{len(said)} of {len(checks)} runs"
        if len(said) == len(checks):
            runs = f"all {len(said)} runs" + " alike" * (len(set(said)) == 1)
        elif len(said) == 1:
            runs = f"{name}; {runs}"
        yield worst, _merged(said) + f" ({runs})" * (len(checks) > 1)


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
