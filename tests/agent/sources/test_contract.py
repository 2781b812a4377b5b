"""What every source must do, each on its rig from peers.rigs."""

import contextlib
import math
import re
import time

import pytest

from joulemesh_agent import sources
from joulemesh_agent.sampler import Sampler
from joulemesh_agent.sources.base import AbsentError, SourceError
from joulemesh_proto.channels import BOUNDARIES, UTILIZATION
from joulemesh_proto.clock import Clock
from joulemesh_proto.layouts import check_layout, make_layout
from peers.privileges import unprivileged
from peers.rigs import rig_class

KINDS = [kind for kind in sources.SOURCES if kind != "simulated"]
PATIENCE_S = 20
LONGEST_BACK_OFF_S = 4000


def garbage_cases():
    for kind in KINDS:
        # A type with no rig fails the other tests, and must not keep the rest from running.
        with contextlib.suppress(ImportError):
            yield from ((kind, number) for number in range(rig_class(kind).kinds_of_garbage))


every_source = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def rig(kind, tmp_path, monkeypatch):
    (tmp_path / "rig").mkdir()
    with contextlib.ExitStack() as stack:
        rig = rig_class(kind)(tmp_path / "rig", stack, monkeypatch)
        rig.start()
        yield rig


@pytest.fixture
def source(rig):
    source = build(rig, timeout_s=5)
    yield source
    source.close()
    source.close()


@pytest.fixture
def skip_back_off(monkeypatch):
    real, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(skipped))
    return lambda: skipped.append(LONGEST_BACK_OFF_S)


def build(rig, **more):
    return sources.build({"interval_s": 0.02, **more} | rig.table(), "n1")


def tries(now_and_then=lambda: None):
    """Paces a loop that waits for something, and fails the test if that never comes."""
    deadline = time.perf_counter() + PATIENCE_S
    while time.perf_counter() < deadline:
        now_and_then()
        for _ in range(40):
            yield
            time.sleep(0.01)
    pytest.fail(f"still waiting after {PATIENCE_S} s")


def attempt(source):
    """The numbers by channel name, and the complaint. Any other exception fails the test."""
    try:
        sample = source.read(edge=True)
    except SourceError as error:
        return {}, str(error)
    # Utilization is only context, and a GPU may give it while its meter fails.
    metered = {c.name: value for c, value in sample.items() if c.quantity != UTILIZATION}
    return {name: value for name, value in metered.items() if value is not None}, source.problem


def await_health(rig, source, now_and_then=lambda: None):
    expected = rig.expected()
    assert expected
    for _ in tries(now_and_then):
        numbers, problem = attempt(source)
        if numbers.keys() >= expected.keys() and not problem:
            assert {name: numbers[name] for name in expected} == expected
            return


def await_complaint(source, pattern="."):
    """No read gives a number, and one soon says why."""
    for _ in tries():
        numbers, problem = attempt(source)
        assert not numbers
        if re.search(pattern, problem):
            assert "\n" not in problem
            return


@every_source
def test_a_healthy_read_gives_the_known_values_in_valid_channels(rig, source):
    await_health(rig, source)
    sample = source.read(edge=True)
    check_layout(make_layout(0, source.identity, source.devices, sample))
    assert len({(channel.device, channel.name) for channel in sample}) == len(sample)
    assert list(source.read(edge=False)) == list(sample)
    assert set(source.promised) <= set(sample)
    for channel, value in sample.items():
        assert value is None or 0 <= value < math.inf
        assert channel.boundary in BOUNDARIES or not channel.meters_energy


@every_source
def test_absent_hardware_is_told_apart_and_found_when_it_comes(rig, source, skip_back_off):
    rig.remove()
    if not rig.absent_is_fault:
        with pytest.raises(AbsentError, match=r"\w"):
            source.read(edge=True)
    await_complaint(source)
    rig.mend()
    await_health(rig, source, skip_back_off)


@every_source
def test_a_denied_read_names_the_fix_and_works_once_allowed(rig, source, skip_back_off):
    def read():
        with pytest.raises(SourceError) as raised:
            [source.read(edge=True) for _ in tries()]
        # An optional source that is absent says nothing, and the user would never learn the fix.
        assert not isinstance(raised.value, AbsentError)
        await_complaint(source, rig.fix)
        rig.mend()
        await_health(rig, source, skip_back_off)

    rig.deny()
    unprivileged(read)


@pytest.mark.parametrize(("kind", "garbage"), list(garbage_cases()))
def test_garbage_is_never_a_number_and_does_no_lasting_harm(rig, source, garbage, skip_back_off):
    rig.garble(garbage)
    await_complaint(source)
    rig.mend()
    await_health(rig, source, skip_back_off)

    rig.garble(garbage)
    for _ in tries(skip_back_off):
        numbers, problem = attempt(source)
        # What was on its way before the fault may still arrive.
        assert all(numbers[name] == v for name, v in rig.expected().items() if name in numbers)
        if problem and not numbers:
            break
    rig.mend()
    await_health(rig, source, skip_back_off)


@pytest.fixture
def sample(rig):
    """Starts a sampler on a source."""
    samplers = []

    def sample(source):
        samplers.append(Sampler(source, Clock(), optional=False, on_edge=lambda: None))
        samplers[-1].start()
        return samplers[-1]

    yield sample
    for sampler in samplers:
        sampler.stop()
    rig.mend()
    for sampler in samplers:
        sampler.join(PATIENCE_S)


def await_hang(sampler):
    for _ in tries():
        harvest = sampler.take()
        if harvest.problem:
            return


@every_source
def test_a_hang_is_reported_and_holds_up_neither_others_nor_shutdown(rig, sample):
    source = build(rig, timeout_s=0.1)
    rig.hang()
    hung = sample(source)
    await_hang(hung)
    other, ticks = sample(sources.build({"type": "simulated", "interval_s": 0.01}, "n2")), 0
    for _ in tries():
        if (ticks := ticks + sum(map(len, other.take().ticks))) >= 3:
            break
    assert hung.take().problem
    began = time.perf_counter()
    hung.stop()
    hung.join(2 * PATIENCE_S)
    assert time.perf_counter() - began < PATIENCE_S


@every_source
def test_readings_resume_after_a_hang(rig, sample, skip_back_off):
    source = build(rig, timeout_s=0.25)
    rig.hang()
    sampler = sample(source)
    await_hang(sampler)
    rig.mend()
    for _ in tries(skip_back_off):
        sampler.read_edge()
        harvest = sampler.take()
        if len(harvest.ticks[-1]) and not harvest.problem:
            break
    assert {channel.name for channel in harvest.ticks[-1].channels} >= rig.expected().keys()


def test_the_unprivileged_are_really_denied(tmp_path):
    secret = tmp_path / "secret"
    secret.touch(mode=0)
    with pytest.raises(PermissionError):
        unprivileged(secret.read_text)
