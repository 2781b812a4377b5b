"""A result held against a benchmark's rules."""

from collections.abc import Iterable
from typing import Final, Literal

import msgspec

Verdict = Literal["pass", "fail", "unknown"]

RULE_SETS: Final = ("mlperf-training", "mlperf-inference", "green500")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Of none at all, nothing is known."""
    return min(verdicts, key=("fail", "unknown", "pass").index, default="unknown")


class RuleCheck(msgspec.Struct, frozen=True):
    rules: str
    id: str
    rule: str
    verdict: Verdict
    evidence: str
