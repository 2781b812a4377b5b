"""Places a run whose log has its duration but no exact time, by its start or its end."""

import msgspec

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import PERFORMANCE, Phase, Run

# Times that people take from `date` are whole seconds.
_SLACK_NS = 10**9


def anchored(run: Run, start_ns: int | None, end_ns: int | None) -> Run | None:
    """None if the log has its own times, or if the user's window cannot hold all of its work."""
    benchmark = run.facts.benchmark
    if benchmark is None or benchmark.anchored:
        return None
    length = run.span[1] - run.span[0]
    if start_ns is None:
        if end_ns is None:
            return None
        start_ns = end_ns - length
    end_ns = start_ns + length if end_ns is None else end_ns
    spare = end_ns - start_ns - length
    if spare < -min(_SLACK_NS, length // 10):
        return None
    message = f"The log's work and its {length / 1e9:,.2f} s are placed by --start or --end."
    finding = Finding("log_window", "info", message)
    if spare > _SLACK_NS:
        message = (
            f"The window is {spare / 1e9:,.1f} s longer than the {length / 1e9:,.1f} s in which the"
            " benchmark did its work, and that time's energy counts too. Give only --start or --end"
            " for a window of the benchmark's own length."
        )
        finding = Finding("log_window", "warning", message)
    others = (each for each in run.facts.findings if each.code != finding.code)
    benchmark = msgspec.structs.replace(benchmark, anchored=True, zoneless=False)
    run = run.with_facts(benchmark=benchmark, findings=(*others, finding))
    phase = Phase(PERFORMANCE, ((start_ns, end_ns),), run.performance.work)
    return msgspec.structs.replace(run, phases=(phase,))
