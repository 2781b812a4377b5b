"""Audits of a result against a benchmark's rules, a file per set of rules."""

from collections.abc import Callable, Iterable, Sequence

from joulemesh_collector.analysis.rules import green500, inference, training
from joulemesh_collector.analysis.rules.evidence import Evidence, Ruling
from joulemesh_collector.model.report import RunReport
from joulemesh_collector.model.rules import RuleCheck
from joulemesh_collector.model.run import Run

_RULE_SETS: dict[str, Callable[[Evidence], Iterable[Ruling]]] = {
    "mlperf-training": training.audit,
    "mlperf-inference": inference.audit,
    "green500": green500.audit,
}


def chosen(run: Run, asked: Sequence[str]) -> list[str]:
    """Those asked for, or else the run's own suite's."""
    return [name for name in _RULE_SETS if name in (asked or [f"mlperf-{run.facts.suite_name}"])]


def audit_run(evidence: Evidence, rule_sets: Sequence[str]) -> list[RuleCheck]:
    """By those that were `chosen`."""
    checks = []
    for name in rule_sets:
        for number, rule, (verdict, said) in _RULE_SETS[name](evidence):
            if evidence.report.simulated and verdict == "pass":
                verdict, said = "unknown", f"the readings are simulated; {said}"
            checks.append(RuleCheck(name, number, rule, verdict, said))
    return checks


def audit_set(
    runs: Sequence[Run], reports: Sequence[RunReport], asked: Sequence[str]
) -> list[RuleCheck]:
    """The rules that are about the runs together."""
    if not any("mlperf-training" in chosen(run, asked) for run in runs):
        return []
    rulings = training.audit_set(runs, reports)
    return [RuleCheck("mlperf-training", number, rule, *found) for number, rule, found in rulings]
