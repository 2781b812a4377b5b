"""The NVML source, through the real nvidia-ml-py on a stand-in library."""

import ctypes.util
import shutil
import time

import pytest

from joulemesh_agent.sources.base import AbsentError, SourceError, UnreadableError
from peers.hardware import nvml
from peers.hardware.nvml import GPU_IS_LOST, NO_PERMISSION, NOT_SUPPORTED, UNKNOWN, Gpu
from peers.hardware.nvml_reader import Reader

NO_FIELDS = {"instant_error": NOT_SUPPORTED, "average_error": NOT_SUPPORTED}
GB200 = {"model": "NVIDIA GB200", "architecture": 10, "capability": 100, "module_extra_w": 150}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def start(library, tmp_path):
    readers = []

    def start(*gpus, library=library, **settings):
        node = nvml.Nvml(library, tmp_path / "gpus", gpus)
        readers.append(Reader(node.env(), **{"hang_s": 5.0, "sys_root": str(tmp_path)} | settings))
        return node, readers[-1]

    yield start
    assert all(reader.close() == 0 for reader in readers)


def until(reader, condition):
    deadline = time.monotonic() + 20
    while not condition(reading := reader.read()):
        assert time.monotonic() < deadline, reading
        time.sleep(0.01)
    return reading


def counted(reader, name="gpu0"):
    """A reading with the counters, which not every tick has."""
    return until(reader, lambda reading: reading.values.get(name) is not None)


def assert_rise(first, last, name, joules):
    rise = last.values[name] - first.values[name]
    assert joules(first.after, last.before) - 0.01 <= rise
    assert rise <= joules(first.before, last.after) + 0.01


def test_each_gpu_has_energy_power_and_utilization_under_its_uuid(start):
    node, reader = start(Gpu(watts=250.5, utilization=37), Gpu(watts=70))
    reading = counted(reader)
    ends = ("", ".power", ".utilization", ".throttle", ".power_limit")
    assert list(reading.values) == [f"gpu{i}{end}" for i in (0, 1) for end in ends]
    assert (reading.values["gpu0.power"], reading.values["gpu1.power"]) == (250.5, 70)
    assert reading.values["gpu0.utilization"] == 0.37
    assert reading.problem == ""
    energy, power, busy, slowed, _ = (reading.channels[f"gpu1{end}"] for end in ends)
    assert (energy.quantity, energy.kind) == ("energy", "counter")
    assert (power.quantity, power.kind) == ("power", "instant")
    assert (busy.quantity, busy.resolution) == ("utilization", 0.01)
    uuid = node.gpus[1].uuid
    for channel in (energy, power, busy, slowed):
        assert (channel.device, channel.part, channel.meter) == ("n1", uuid, "nvml")
        assert (channel.boundary, channel.within) == ("gpu", "")
        assert dict(channel.labels) == {
            "index": "1",
            "uuid": uuid,
            "model": "NVIDIA H100 80GB HBM3",
            "aliases": "0000:1b:00.0,nvidia1",
            "power_limit_w": "700",
        } | ({"refresh_s": "0.1"} if channel.meters_energy else {}) | (
            {"limit_w": "700"} if channel is power else {}
        )
    assert (slowed.quantity, slowed.kind, slowed.resolution) == ("throttle", "instant", 1)


def test_the_limit_is_the_hardwares_and_not_the_users_cap(start):
    node, reader = start(Gpu(limit_w=300))
    power = reader.read().channels["gpu0.power"]
    assert (power.label("power_limit_w"), power.label("limit_w")) == ("300", "700")
    node.gpus[0].limit_w = 450
    assert counted(reader).values["gpu0.power_limit"] == 450


def test_clock_event_reasons_become_power_and_heat_bits(start):
    node, reader = start(Gpu())
    # nvml.h: idle, application clocks, power cap, slowdown, sync boost, two thermal, power brake.
    bits = {0: 0, 0x1: 0, 0x2: 0, 0x4: 1, 0x8: 2, 0x10: 0, 0x20: 2, 0x40: 2, 0x80: 2, 0x6C: 3}
    for reasons, expected in bits.items():
        node.gpus[0].clock_events = reasons
        assert reader.read().values["gpu0.throttle"] == expected


def test_throttling_is_read_under_either_name_and_is_optional(start):
    function_not_found = 13
    _, reader = start(
        Gpu(clock_events=0x4, events_error=function_not_found),
        Gpu(clock_events=0x4, throttles_error=function_not_found),
        Gpu(events_error=NOT_SUPPORTED, throttles_error=NOT_SUPPORTED),
    )
    reading = counted(reader)
    assert (reading.values["gpu0.throttle"], reading.values["gpu1.throttle"]) == (1, 1)
    assert ("gpu2.throttle" in reading.values, reading.problem) == (False, "")


def test_the_counter_and_the_power_follow_the_curve(start):
    node, reader = start(Gpu(watts=400, amplitude=200, period_s=1))
    first = counted(reader)
    last = until(reader, lambda reading: reading.before > first.after + 0.3)
    assert_rise(first, last, "gpu0", node.joules)
    slack = 200 * 6.3 * (last.after - last.before) + 0.01
    assert last.values["gpu0.power"] == pytest.approx(node.gpus[0].power(last.before), abs=slack)


def test_the_counter_is_read_only_when_due_or_at_an_edge(start):
    node, reader = start(Gpu(), interval_s=0.1, counter_interval_s=600)
    first, calls = counted(reader), node.gpus[0].counter_calls
    between = reader.read()
    assert between.channels == first.channels
    assert (between.values["gpu0"], between.values["gpu0.power"]) == (None, 300)
    assert (between.problem, node.gpus[0].counter_calls) == ("", calls)
    assert reader.read(edge=True).values["gpu0"] > first.values["gpu0"]


def test_the_counter_comes_due_again(start):
    _, reader = start(Gpu(), interval_s=0.02, counter_interval_s=0.2)
    first, second = counted(reader), counted(reader)
    assert second.after - first.before >= 0.19


def test_at_the_default_interval_every_tick_has_the_counter_however_early(start):
    _, reader = start(Gpu())
    counted(reader)
    assert all(reader.read().values["gpu0"] for _ in range(5))


def test_power_falls_back_by_generation(start):
    cases = [
        (Gpu(instant_error=NOT_SUPPORTED), "mean", 1),
        (Gpu(instant_error=UNKNOWN, usage_error=NOT_SUPPORTED), "mean", 1),
        (Gpu(**NO_FIELDS), "mean", 1),
        (Gpu("NVIDIA A10", capability=86, architecture=7, **NO_FIELDS), "mean", 1),
        (Gpu("NVIDIA PG509-210", capability=80, architecture=7, **NO_FIELDS), "instant", 0),
        (Gpu("NVIDIA A100-SXM4-80GB", capability=0, architecture=7, **NO_FIELDS), "instant", 0),
        (Gpu("NVIDIA RTX A1000", capability=0, architecture=7, **NO_FIELDS), "mean", 1),
        (Gpu("Tesla V100", capability=0, architecture=5, **NO_FIELDS), "instant", 0),
    ]
    _, reader = start(*(gpu for gpu, _, _ in cases))
    reading = counted(reader)
    for i, (_, kind, window_s) in enumerate(cases):
        channel = reading.channels[f"gpu{i}.power"]
        assert (i, channel.kind, channel.window_s) == (i, kind, window_s)
        assert reading.values[channel.name] == 300
    assert reading.problem == ""


def test_a_library_with_few_functions_works(start, tmp_path):
    node, reader = start(Gpu(), library=nvml.build(tmp_path / "old", minimal=True))
    reading = counted(reader)
    assert list(reading.values) == ["gpu0", "gpu0.power"]
    assert reading.values["gpu0.power"] == 300
    labels = {"index": "0", "uuid": node.gpus[0].uuid, "refresh_s": "0.1"}
    assert dict(reading.channels["gpu0"].labels) == labels


def test_either_power_or_energy_is_enough(start):
    no_power = {"usage_error": NOT_SUPPORTED, **NO_FIELDS}
    no_counter = {"counter_error": NOT_SUPPORTED}
    _, reader = start(Gpu(**no_power), Gpu(**no_counter), Gpu(**no_power, **no_counter))
    reading = counted(reader)
    assert [c.name for c in reading.channels.values() if c.meters_energy] == ["gpu0", "gpu1.power"]
    assert reading.problem.startswith("gpu2 ")
    assert "no power or energy" in reading.problem


def test_a_field_that_fails_is_no_reading(start):
    node, reader = start(Gpu())
    counted(reader)
    node.gpus[0].instant_error = UNKNOWN
    reading = reader.read()
    assert reading.values["gpu0.power"] is None
    assert reading.values["gpu0"] > 0
    assert "gpu0" in reading.problem
    node.gpus[0].instant_error = 0
    assert reader.read().problem == ""


@pytest.mark.parametrize("milliwatts", [0, 0xFFFFFFFF])
def test_a_sentinel_is_no_power(start, milliwatts):
    node, reader = start(Gpu())
    counted(reader)
    node.gpus[0].fixed_mw = milliwatts
    assert reader.read().values["gpu0.power"] is None


def test_a_counter_at_zero_or_frozen_is_no_reading(start):
    _, reader = start(Gpu(fixed_mj=0), Gpu(fixed_mj=5000))
    reading = until(reader, lambda reading: "stands still" in reading.problem)
    assert (reading.values["gpu0"], reading.values["gpu1"]) == (None, None)
    assert (reading.values["gpu0.power"], reading.values["gpu1.power"]) == (300, 300)
    assert "reads 0" in reading.problem


def test_a_counter_between_two_refreshes_is_not_frozen(start):
    _, reader = start(Gpu(refresh_s=0.1))
    counted(reader)
    assert all(reader.read().values["gpu0"] for _ in range(5))


def test_the_counter_of_a_gh200_is_its_modules(start):
    gh200 = {"model": "NVIDIA GH200 480GB", "module_extra_w": 120}
    _, reader = start(Gpu(**gh200), Gpu(watts=100, socket=1, **gh200))
    counted(reader, "module1")
    first, last = counted(reader, "module0"), reader.read()
    assert "gpu0" not in last.values
    assert (last.values["gpu0.power"], last.values["module0.power"]) == (300, 420)
    assert (last.values["gpu1.power"], last.values["module1.power"]) == (100, 220)
    assert_rise(first, last, "module0", lambda start, end: 420 * (end - start))
    module = last.channels["module1"]
    assert (module.boundary, module.part) == ("module", last.channels["gpu1.power"].within)


def test_a_gh200_without_fields_is_known_by_its_counters_rise(start):
    _, reader = start(Gpu("NVIDIA GH200 120GB", module_extra_w=120, **NO_FIELDS))
    names = ["gpu0.power", "gpu0.utilization", "gpu0.throttle", "gpu0.power_limit", "module0"]
    assert list(counted(reader, "module0").values) == names


def test_two_gpus_of_one_module_count_it_once(start):
    gb200 = GB200 | {"model": "NVIDIA Graphics Device"}
    node, reader = start(*(Gpu(watts=100 * (i + 1), socket=i // 2, **gb200) for i in range(4)))
    counted(reader, "module1")
    reading = counted(reader, "module0")
    modules = [c.name for c in reading.channels.values() if c.boundary == "module"]
    assert modules == ["module0", "module0.power", "module1", "module1.power"]
    assert (reading.values["module0.power"], reading.values["module1.power"]) == (450, 850)
    within = [reading.channels[f"gpu{i}.power"].within for i in range(4)]
    assert within == ["module0", "module0", "module1", "module1"]
    node.gpus[0].error = GPU_IS_LOST
    values = reader.read().values
    assert (values["module0"], values["module0.power"]) == (None, 450)


@pytest.mark.parametrize(
    "chip", [GB200, GB200 | {"model": "NVIDIA GH200 480GB"}, {"model": "NVIDIA GB10"}]
)
def test_a_superchips_counter_that_follows_its_gpus_power_is_the_gpus(start, chip):
    node, reader = start(Gpu(counts_module=0, **chip))
    assert "energy" not in {channel.quantity for channel in reader.read().channels.values()}
    first, last = counted(reader), reader.read()
    assert "module0" not in last.values
    assert_rise(first, last, "gpu0", node.gpus[0].joules)


@pytest.mark.parametrize("socket", [-1, 0])
def test_modules_that_cannot_be_told_apart_are_left_out(start, socket):
    _, reader = start(*(Gpu(socket=socket, **GB200) for _ in range(4)))
    channels = reader.read().channels.values()
    assert [c.name for c in channels if c.meters_energy] == [f"gpu{i}.power" for i in range(4)]


def test_a_driver_that_ignores_the_scope_makes_no_module(start):
    _, reader = start(Gpu(ignores_scope=1))
    assert {channel.boundary for channel in reader.read().channels.values()} == {"gpu"}


def test_mig_devices_are_labels_of_their_gpu_and_are_kept_current(start):
    node, reader = start(Gpu(mig=0b101), rescan_s=0.01)
    gpu, reading = node.gpus[0], counted(reader)
    assert list(reading.values) == ["gpu0", "gpu0.power", "gpu0.throttle", "gpu0.power_limit"]
    assert reading.channels["gpu0"].label("mig") == f"{gpu.mig_uuid(0)},{gpu.mig_uuid(2)}"
    assert reading.channels["gpu0"].label("mig_sizes") == "1,3"
    gpu.mig = 0
    until(reader, lambda reading: reading.channels["gpu0"].label("mig") is None)


@pytest.mark.parametrize("rescan_s", [0.01, 600])
def test_a_lost_gpu_keeps_its_channels_and_the_others_are_read(start, rescan_s):
    node, reader = start(Gpu(), Gpu(), rescan_s=rescan_s)
    healthy = counted(reader)
    node.gpus[0].error = GPU_IS_LOST
    reading = until(reader, lambda r: r.before > healthy.after + 0.05 and r.values["gpu1"])
    assert reading.channels == healthy.channels
    assert [value is None for value in reading.values.values()] == [True] * 5 + [False] * 5
    assert reading.problem.count("GPU is lost") == 1
    assert node.gpus[0].uuid in reading.problem
    node.gpus[0].error = 0
    assert counted(reader).problem == ""


def test_a_gpu_lost_from_the_start_is_named_and_joins_later(start):
    node, reader = start(Gpu(error=GPU_IS_LOST), Gpu(), rescan_s=0.01)
    assert "GPU 0: GPU is lost" in counted(reader, "gpu1").problem
    node.gpus[0].error = 0
    assert until(reader, lambda reading: reading.values.get("gpu0")).problem == ""


def test_the_gpus_of_other_jobs_are_no_problem(start):
    _, reader = start(Gpu(error=NO_PERMISSION), Gpu())
    assert counted(reader, "gpu1").problem == ""


def test_a_hung_gpu_is_set_aside_until_it_answers(start):
    node, reader = start(Gpu(), Gpu(), Gpu(), hang_s=0.1)
    counted(reader)
    node.gpus[1].hang = 1
    first = until(reader, lambda reading: node.gpus[1].hung_calls)
    assert (first.values["gpu0"], first.values["gpu2"]) == (None, None)
    reading = until(reader, lambda reading: reading.values["gpu0"] and reading.values["gpu2"])
    assert (reading.values["gpu1"], reading.values["gpu1.power"]) == (None, None)
    assert f"gpu1 ({node.gpus[1].uuid}): a call to the driver hung" in reading.problem
    assert node.gpus[1].hung_calls == 1
    node.gpus[1].hang = 0
    until(reader, lambda reading: reading.values["gpu1"] and not reading.problem)


def test_a_gpu_hung_from_the_start_blocks_neither_the_others_nor_the_exit(start):
    _, reader = start(Gpu(hang=1), Gpu(), timeout_s=1.0, hang_s=0.5)
    first = reader.read(edge=True)
    assert first.values["gpu1"] > 0
    assert "GPU 0: a call to the driver hung" in first.problem
    assert reader.close() == 0


def test_a_driver_that_appears_late(start):
    node, reader = start(Gpu())
    node.fail_driver()
    with pytest.raises(AbsentError, match="not loaded"):
        reader.read()
    node.load_driver()
    assert reader.read().values["gpu0.power"] == 300


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="NVML is installed here")
def test_a_library_that_appears_late(start, library, tmp_path):
    (tmp_path / "lib").mkdir()
    _, reader = start(Gpu(), library=tmp_path / "lib")
    with pytest.raises(AbsentError, match=r"libnvidia-ml\.so\.1"):
        reader.read()
    shutil.copy(library / "libnvidia-ml.so.1", tmp_path / "lib")
    assert reader.read().values["gpu0.power"] == 300


def test_gpus_on_the_bus_are_missed_until_their_driver_comes(start, tmp_path):
    nvml.plug_in(tmp_path / "bus/pci/devices")
    node, reader = start()
    with pytest.raises(UnreadableError, match=r"GPUs can't be read: .* sees no GPU.*GPU Operator"):
        reader.read()
    node.fail_driver()
    with pytest.raises(UnreadableError, match="not loaded"):
        reader.read()
    node.load_driver([Gpu()])
    assert reader.read().values["gpu0.power"] == 300


def test_a_new_driver_gets_its_own_library(start):
    node, reader = start(Gpu())
    reader.read()
    assert node.in_use()
    node.upgrade_driver()
    for words in ("Uninitialized", "version mismatch"):
        with pytest.raises(UnreadableError, match=words):
            reader.read()
        assert not node.in_use()
    assert reader.read().values["gpu0.power"] == 300


def test_a_driver_without_gpus_is_absent(start):
    _, reader = start()
    with pytest.raises(AbsentError, match="no GPU"):
        reader.read()


@pytest.mark.parametrize(
    ("driver", "gpu", "fix"),
    [
        (NO_PERMISSION, 0, "/dev/nvidia"),
        (0, NO_PERMISSION, "/dev/nvidia"),
        (nvml.VERSION_MISMATCH, 0, "reboot"),
        (0, GPU_IS_LOST, "Xid"),
    ],
)
def test_a_failure_names_its_fix(start, driver, gpu, fix):
    node, reader = start(Gpu(error=gpu))
    node.fail_driver(driver)
    with pytest.raises(SourceError, match=fix) as caught:
        reader.read()
    assert not isinstance(caught.value, AbsentError)


def test_after_a_reload_each_gpu_keeps_its_name(start):
    node, reader = start(Gpu(watts=100), Gpu(watts=200))
    before = counted(reader)
    node.load_driver([node.gpus[1]])
    with pytest.raises(SourceError):
        reader.read()
    after = counted(reader, "gpu1")
    assert (after.values["gpu0.power"], after.values["gpu1.power"]) == (None, 200)
    assert after.values["gpu1"] < before.values["gpu1"]
    assert after.channels["gpu1"].part == before.channels["gpu1"].part
    assert [after.channels[name].label("index") for name in ("gpu0", "gpu1")] == [None, "0"]
    assert after.problem.startswith("gpu0 ")
