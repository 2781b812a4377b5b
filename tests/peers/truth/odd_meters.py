"""Honest meters that look faulty, and faulty ones that look honest, on loads of known energy."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from msgspec.structs import replace as changed

from joulemesh_collector.analysis.report.build import report_run
from joulemesh_collector.model.trace import DeviceClock
from peers.builders.recordings import counter, gpu, power, recording, system, trace
from peers.truth import simulator
from peers.truth.simulator import Load, Sensor

_HOUR_S = 3600.0
_KWH_J = 3.6e6


def levels(edges, watts, ramp_s=0.001):
    """A load that holds each level from one edge to the next."""
    times = np.column_stack([edges[:-1], edges[1:] - ramp_s]).ravel()
    return Load(times, np.repeat(watts, 2).astype(float))


def shifts(rng, hours):
    """Jobs of an hour or more, between which a machine idles or is switched off."""
    edges = np.r_[-_HOUR_S, np.cumsum(rng.uniform(1, 6, hours + 1))] * _HOUR_S
    busy_w = rng.uniform(1000, 10_000)
    resting_w = busy_w * rng.choice([0, 0.02, 0.2])
    working = np.arange(len(edges) - 1) % 2 == 0
    return levels(edges, np.where(working, busy_w * rng.uniform(0.8, 1, len(working)), resting_w))


def _between(load, start, end):
    return float(np.diff(load.energy(np.array([start, end], float)))[0])


def _standby_feed(rng):
    seconds = rng.uniform(60, 600)
    job, at = simulator.training(rng, seconds), np.arange(-10, seconds + 10)
    sensor, standby_w = Sensor("instant", 0.1, noise=0.002), float(rng.integers(5, 30))
    active = simulator.observe(rng, sensor, job, seconds)
    traces = (
        changed(active, channel=changed(active.channel, meter="psu", feed="a")),
        trace(power("b", meter="psu", feed="b"), standby_w, at),
        trace(gpu(0), job.scaled(0.6).power, at),
    )
    return traces, (0, seconds), _between(job, 0, seconds) + standby_w * seconds


def _kwh_counter(rng):
    hours = int(rng.integers(6, 48))
    load, poll_s = shifts(rng, hours), rng.choice([10, 60, 300, 900])
    at, step_j = np.arange(0, hours * _HOUR_S + 1, poll_s), _KWH_J * rng.choice([0.001, 0.01, 0.1])
    joules = (load.energy(at) + rng.uniform(1e9, 1e10)) // step_j * step_j
    return load, at, joules


def _logged(load, at, joules):
    return (trace(counter(), joules, at, interval_s=0),), at[[0, -1]], _between(load, 0, at[-1])


def _resting_counter(rng):
    return _logged(*_kwh_counter(rng))


def _resetting_counter(rng):
    load, at, _ = _kwh_counter(rng)
    midnight = (at + (first_s := rng.uniform(0, 86_400))) // 86_400 * 86_400 - first_s
    today = load.energy(at) - load.energy(np.maximum(midnight, -_HOUR_S))
    return _logged(load, at, today.round(-3))


def _leaping_counter(rng):
    load, at, joules = _kwh_counter(rng)
    joules[rng.integers(1, len(at)) :] += _KWH_J * 10 ** rng.uniform(3, 6)
    return _logged(load, at, joules)


def _staircase(rng):
    hold_s, count = rng.uniform(2, 20), int(rng.integers(6, 30))
    load = levels(np.arange(count + 1) * hold_s, rng.integers(200, 1500, count))
    window = (rng.integers(1, count - 1) + np.array([0.1, 0.9])) * hold_s
    at = np.arange(0, count * hold_s - 0.01, 0.1)
    return (trace(power(), load.power, at, interval_s=0.1),), window, _between(load, *window)


def _slow_log(rng):
    hours = int(rng.integers(6, 48))
    load, at = shifts(rng, hours), np.arange(0, hours * _HOUR_S + 1, rng.choice([600, 900]))
    watts = load.power(at) * rng.normal(1, 0.01, len(at))
    return (trace(power(), watts, at, interval_s=0),), at[[0, -1]], _between(load, 0, at[-1])


def _sampled_job(rng, seconds):
    job = simulator.training(rng, seconds)
    return job, simulator.observe(rng, Sensor("instant", 0.1, noise=0.005), job, seconds)


def _false_readings(rng):
    job, seen = _sampled_job(rng, seconds := rng.uniform(60, 1200))
    wrong = rng.choice(len(seen.values), rng.integers(1, 4), replace=False)
    seen.values[wrong] = rng.choice([65_535, 4_294_967.295, 2.5e12, -1, 1e6])
    return (seen,), (0, seconds), _between(job, 0, seconds)


def _frozen_meter(rng):
    job, seen = _sampled_job(rng, seconds := rng.uniform(600, 3600))
    first = int(len(seen.values) * rng.uniform(0.15, 0.8))
    seen.values[first:] = seen.values[first]
    return (seen,), (0, seconds), _between(job, 0, seconds)


MAKERS = {
    "standby feed": _standby_feed,
    "resting counter": _resting_counter,
    "resetting counter": _resetting_counter,
    "leaping counter": _leaping_counter,
    "staircase": _staircase,
    "slow log": _slow_log,
    "false readings": _false_readings,
    "frozen meter": _frozen_meter,
}
MOST_ERROR = dict.fromkeys(MAKERS, 0.02) | {"staircase": 1e-6, "slow log": 0.05, "frozen meter": 1}
"""The most that the 95th percentile of the error may be."""


@dataclass(frozen=True)
class Score:
    coverage: float
    worst_error: float
    half_width: float
    findings: Counter


def score(seed, name, scenarios):
    """The meters' gains are true, and are stated to be."""
    rows, findings = [], Counter()
    for number in range(scenarios):
        rng = np.random.default_rng([seed, list(MAKERS).index(name), number])
        traces, window, true_j = MAKERS[name](rng)
        made = recording(*traces, window=window, system=system({"name": "n1", "accuracy": 1e-7}))
        run = report_run(replace(made, clocks={"n1": DeviceClock(0.0, 0.0)}))
        rows.append(np.array([run.energy.low_j, run.energy.total_j, run.energy.high_j]) / true_j)
        findings.update({each.code for each in run.findings})
    low, total, high = np.transpose(rows)
    return Score(
        float(np.mean((low <= 1) & (high >= 1))),
        float(np.percentile(np.abs(total - 1), 95)),
        float(np.median(high - low)) / 2,
        findings,
    )
