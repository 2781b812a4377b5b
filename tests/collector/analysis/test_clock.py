"""An agent's clock on the collector's line."""

import numpy as np
import pytest

from joulemesh_collector.pipeline.clocks.clock_fit import ClockFit
from joulemesh_collector.store.interface import ClockExchange
from peers.builders.recordings import ns


def stamp(seconds, drift):
    """The agent's clock, which began five hours before the line's second 0."""
    return round((18_000 + seconds * (1 + drift)) * 1e9)


def exchanges(bursts, drift, out_s, back_s, seed=0):
    jitter = np.random.default_rng(seed).exponential
    made = []
    for t in map(float, bursts):
        for _ in range(8):
            received = t + out_s + jitter(out_s)
            returned = received + 2e-5 + back_s + jitter(back_s)
            stamps = {"sent_ns": stamp(t, drift), "returned_ns": stamp(returned, drift)}
            made.append(
                ClockExchange(received_ns=ns(received), answered_ns=ns(received + 2e-5), **stamps)
            )
            t = returned
    return made


def error_s(fit, seconds, drift):
    return abs(int(fit.place(np.array([stamp(seconds, drift)]))[0]) - ns(seconds)) / 1e9


@pytest.mark.parametrize("drift", [0, 200e-6, -450e-6])
@pytest.mark.parametrize(("out_s", "back_s"), [(1e-4, 1e-4), (2e-2, 1e-5), (1e-5, 0.3)])
@pytest.mark.parametrize("bursts", [[0], [0, 600], range(0, 601, 30)])
def test_the_true_offset_is_within_the_bound(drift, out_s, back_s, bursts):
    fit = ClockFit(exchanges(bursts, drift, out_s, back_s))
    for seconds in (-3600, -1, 0, 0.001, 15, 299.5, 600, 601, 86_400):
        assert error_s(fit, seconds, drift) <= fit.bound_s(stamp(seconds, drift)) + 1e-8


@pytest.mark.parametrize("drift", [0, 200e-6])
def test_a_quiet_network_aligns_within_a_millisecond(drift):
    slow_burst = exchanges([315], drift, 0.05, 1e-4)
    fit = ClockFit(exchanges(range(0, 601, 30), drift, 1e-4, 1e-4) + slow_burst)
    assert max(error_s(fit, seconds, drift) for seconds in (-60, 0, 315, 600, 900)) < 1e-3
    assert fit.bound_s(stamp(600, drift)) < 1e-3 < fit.bound_s(stamp(900, drift))


@pytest.mark.parametrize("paused_ns", [0, 10**9])
def test_single_stamps_are_placed_as_arrays_are(paused_ns):
    made = exchanges(range(0, 601, 30), 200e-6, 1e-4, 1e-3)
    made[80:] = [
        e._replace(received_ns=e.received_ns + paused_ns, answered_ns=e.answered_ns + paused_ns)
        for e in made[80:]
    ]
    fit, stamps = ClockFit(made), [stamp(seconds, 200e-6) for seconds in range(-90, 700, 3)]
    assert [fit.to_line(each) for each in stamps] == fit.place(np.array(stamps)).tolist()
    assert [fit.bound_s(each) for each in stamps] == pytest.approx(fit.bounds_s(np.array(stamps)))


def test_clocks_fitted_together_come_out_as_each_does_alone():
    random, given = np.random.default_rng(1), []
    for seed in range(24):
        drift, delays_s = random.uniform(-4e-4, 4e-4), 10 ** random.uniform(-5, -1, 2)
        made = exchanges(random.uniform(0, 600, 1 + seed % 3), drift, *delays_s, seed)
        given.append((made, random.uniform(0, 0.01, len(made) * (seed % 2)).tolist(), drift))
    fits = [ClockFit(made, doubts_s) for made, doubts_s, _ in given]
    ClockFit.together(fits)
    for fit, (made, doubts_s, drift) in zip(fits, given, strict=True):
        alone, moments = ClockFit(made, doubts_s), range(-100, 800, 90)
        stamps = np.array([stamp(seconds, drift) for seconds in moments])
        assert np.abs(fit.place(stamps) - alone.place(stamps)).max() <= 1
        assert fit.bounds_s(stamps) == pytest.approx(alone.bounds_s(stamps))
        assert ([error_s(fit, s, drift) for s in moments] <= fit.bounds_s(stamps) + 1e-8).all()


def test_one_exchange_is_enough():
    fit = ClockFit(exchanges([0], 0, 1e-4, 1e-4)[:1])
    assert error_s(fit, 0, 0) <= fit.bound_s(stamp(0, 0)) < 1e-3
