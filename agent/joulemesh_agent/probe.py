"""Reads each source briefly, to show what can be read here."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from joulemesh_agent.sampler import explain
from joulemesh_agent.sources.base import Sample, Source
from joulemesh_proto.channels import ENERGY, POWER

_RATE_SPAN_S = 0.5


@dataclass
class Probe:
    source: Source[Any]
    samples: list[tuple[float, Sample]] = field(default_factory=list)
    """Monotonic seconds and what was read. Two, where power must come from energy counters."""
    problem: str = ""


def probe(sources: Sequence[Source[Any]]) -> list[Probe]:
    """All at once, so that sources that hang cost one time limit together."""
    probes = [Probe(s, problem=f"no answer within {s.config.timeout_s:g} s") for s in sources]
    threads = [threading.Thread(target=_read, args=[each], daemon=True) for each in probes]
    began = time.monotonic()
    for thread in threads:
        thread.start()
    for thread, each in zip(threads, probes, strict=True):
        # A first read may have to log in and search, which takes several requests.
        limit_s = 2 * each.source.config.timeout_s + _RATE_SPAN_S
        thread.join(max(0.0, began + limit_s - time.monotonic()))
    return probes


def _read(result: Probe) -> None:
    source = result.source
    try:
        sample = dict(source.read(edge=True))
        result.samples.append((time.monotonic(), sample))
        result.problem = source.problem
        feeds = defaultdict(set)
        for c in sample:
            feeds[c.quantity].add((c.device, c.part, c.meter, c.feed))
        if feeds[ENERGY] - feeds[POWER]:
            time.sleep(_RATE_SPAN_S)
            sample = dict(source.read(edge=True))
            result.samples.append((time.monotonic(), sample))
    except Exception as error:
        result.problem = explain(source, error)
    finally:
        source.close()
