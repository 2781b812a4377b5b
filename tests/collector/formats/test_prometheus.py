import json

import pytest

from joulemesh_proto.errors import InputError
from peers.builders.power_reports import START_S, codes, readings, recorded, reported

HWMON, DCMI = "node_hwmon_power_average_watt", "ipmi_dcmi_power_consumption_watts"
ACPI, CARD = "lnxsybus:00_acpi000d:00", "0000:00:01_1_0000:03:00_0"


def series(name, first, rise=0, **labels):
    """Every 10 s for 100 s."""
    labels = {"__name__": name, "instance": "n1:9100"} | labels
    values = [[START_S + at, str(first + rise * at)] for at in range(0, 101, 10)]
    return {"metric": {key: value for key, value in labels.items() if value}, "values": values}


def answer(*rows, **more):
    return json.dumps(
        {"status": "success", "data": {"resultType": "matrix", "result": rows}} | more
    )


@pytest.fixture
def saved(tmp_path):
    def save(*rows, text=None):
        (path := tmp_path / "result.json").write_text(text or answer(*rows))
        return path

    return save


def joules(run):
    return {device.name: pytest.approx(device.energy_j) for device in run.devices}


def test_series_become_devices(saved):
    run = reported(
        saved(
            series(HWMON, 400, chip=ACPI),
            series(HWMON, 500, chip=ACPI, instance="[fd00::2]:9100"),
            series(HWMON, 600, chip=ACPI, instance="10.0.0.3:9100", host="n3"),
        )
    )
    assert joules(run) == {"n1": 40_000, "fd00::2": 50_000, "n3": 60_000}
    assert run.energy.boundary == "system"


def test_a_gpus_hwmon_chip_is_never_the_node(saved):
    card = series(HWMON, 300, chip=CARD)
    assert reported(saved(card), boundaries={"": "wall"}).energy.boundary == "partial"
    named = series("node_hwmon_chip_names", 1, chip=CARD, chip_name="amdgpu")
    run = reported(saved(card, named, series(HWMON, 700, chip=ACPI)))
    assert joules(run) == {"n1": 70_000}
    assert [(p.boundary, round(p.energy_j)) for p in run.devices[0].parts] == [("gpu", 30_000)]


def test_several_acpi_meters_are_not_added_or_taken_for_the_node(saved):
    run = reported(saved(series(HWMON, 90, chip=ACPI), series(HWMON, 400, chip="acpi000d:01")))
    assert (joules(run), run.energy.boundary) == ({"n1": 40_000}, "partial")


def test_rapl_counts_packages_and_memory_once(saved):
    run = reported(
        saved(
            series("node_rapl_package_joules_total", 5000, 100, index="0", path="/intel-rapl:0"),
            series(
                "node_rapl_package_joules_total", 5000, 100, index="2", path="/intel-rapl-mmio:0"
            ),
            series("node_rapl_package_joules_total", 9000, 80, index="1", path="/intel-rapl:1"),
            series("node_rapl_core_joules_total", 700, 60, index="0", path="/intel-rapl:0:0"),
            series("node_rapl_dram_joules_total", 300, 10, index="0", path="/intel-rapl:0:1"),
        )
    )
    assert (joules(run), run.energy.boundary) == ({"n1": 19_000}, "partial")


def test_dcgm_counts_each_gpu_once_inside_its_node(saved):
    gpu = {"instance": "n1:9400", "Hostname": "node1"}
    gpus = [
        series("DCGM_FI_DEV_POWER_USAGE", 50, UUID="GPU-a", gpu="0", GPU_I_ID=i, **gpu)
        for i in "345"
    ]
    gpus.append(
        series("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 7, 200_000, UUID="GPU-b", gpu="1", **gpu)
    )
    gpus[0]["values"][3][1] = "9223372036854775794"
    assert joules(reported(saved(*gpus))) == {"node1": 25_000}
    assert joules(reported(saved(*gpus, series(DCMI, 900)))) == {"node1": 90_000}


@pytest.mark.parametrize(("counter_w", "true_w"), [(204, 204), (320, 200)])
def test_a_superchips_counter_counts_if_it_follows_the_gpus_power(saved, counter_w, true_w):
    gpu = {"hostname": "node1", "UUID": "GPU-a", "gpu": "0", "modelName": "NVIDIA GB200"}
    counter = series("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 7, counter_w * 1000, **gpu)
    power = series("DCGM_FI_DEV_POWER_USAGE", 200, **gpu)
    for each, rate in ((counter, counter_w * 1000), (power, 0)):
        first_s, first = each["values"][0]
        each["values"] = [[first_s + t, str(float(first) + rate * t)] for t in range(101)]
    assert joules(reported(saved(counter, power))) == {"node1": pytest.approx(100 * true_w)}


def test_values_that_mean_no_reading_are_left_out(saved):
    row = series(DCMI, 400)
    for sample, value in zip(row["values"][1:], ["0", "65535", "NaN", "+Inf"], strict=False):
        sample[1] = value
    assert readings(recorded(saved(row)).traces[0]) == [
        (at, 400) for at in (0, *range(50, 101, 10))
    ]


@pytest.mark.parametrize(
    ("row", "assumed"),
    [
        (series("pdu_outlet_watts", 400), False),
        (series("pdu_power_kilowatts", 0.4), False),
        (series("pdu_energy_watt_hours_total", 0, 400 / 3600), False),
        (series("pdu_energy_kwh", 12, 400 / 3.6e6), False),
        (series("pdu_energy_milliwatt_hours", 5, 400 / 3.6), False),
        (series("pdu_kilo_watts", 0.4), False),
        (series("pdu_power_megawatts", 0.0004), False),
        (series("pdu_power_mw", 400_000), False),
        (series("instance:pdu_joules:rate5m", 400), False),
        (series("pdu_power", 400), True),
        (series("", 400), True),
    ],
)
def test_other_metrics_go_by_their_unit_and_are_unstated(saved, row, assumed):
    run = reported(saved(row))
    assert (joules(run), run.devices[0].boundary) == ({"n1": 40_000}, "unstated")
    assert ("unit_assumed" in codes(run)) == assumed


def test_several_series_of_a_device_are_not_added_or_averaged(saved):
    supplies = [series("ipmi_power_watts", 210, name_=name) for name in ("PS1", "PS2")]
    with pytest.raises(InputError, match=r'2 series of n1 \(name_="PS1"; name_="PS2"\)'):
        recorded(saved(*supplies))
    twice = [series(DCMI, 400, job=job) for job in "ab"]
    for rows in (twice, [*supplies, twice[0]]):
        run = reported(saved(*rows))
        assert joules(run) == {"n1": 40_000}
        assert "series_left_out" in codes(run)


def test_a_series_whose_labels_change_is_one_meter(saved):
    early, late = series(DCMI, 400, 1, rack="a"), series(DCMI, 400, 1, rack="b")
    del early["values"][5:], late["values"][:5]
    assert joules(reported(saved(early, late))) == {"n1": 45_000}


@pytest.mark.parametrize("name", ["10.0.9.1", "[fd00::9]:623", "idrac-7XK2"])
def test_a_bmc_under_an_address_of_its_own_is_not_added_to_a_host(saved, name):
    host = series(HWMON, 400, 1, chip=ACPI)
    with pytest.raises(InputError, match="`host` label"):
        reported(saved(series(DCMI, 400, 1, instance=name), host))
    assert joules(reported(saved(series(DCMI, 400, 1, instance=name, host="n1"), host))) == {
        "n1": 45_000
    }


def test_hosts_from_different_exporters_are_flagged(saved):
    rows = series(DCMI, 400, instance="n2"), series(HWMON, 400, chip=ACPI)
    assert "devices_unmatched" in codes(reported(saved(*rows)))


@pytest.mark.parametrize("name", ["n1-bmc", "n1.example.org:9290", "n1-ipmi.example.org"])
def test_a_bmc_named_after_its_node_is_that_node(saved, name):
    rows = series(DCMI, 400, 1, instance=name), series(HWMON, 400, 1, chip=ACPI)
    assert joules(reported(saved(*rows))) == {"n1": 45_000}


@pytest.mark.parametrize(
    "name", ["DCGM_FI_DEV_POWER_USAGE", "dcgm_fi_dev_power_usage", "nvidia_smi_power_draw_watts"]
)
def test_a_gpu_counts_once_under_any_hosts_and_labels(saved, name):
    rows = [
        series(name, 300, 1, uuid="GPU-aa", hostname="pod-1", slice="7"),
        series(name, 300, 1, uuid="gpu-aa", hostname="pod-2", instance="10.0.0.2", slice="8"),
        series(name, 100, 1, uuid="GPU-bb", hostname="pod-1"),
    ]
    assert reported(saved(*rows)).energy.total_j == pytest.approx(50_000)


@pytest.mark.parametrize("name", [DCMI, "DCGM_FI_DEV_POWER_USAGE", "pdu_watts"])
@pytest.mark.parametrize("other", [{}, {"rack": "b"}])
def test_series_that_differ_are_not_taken_for_one_meter(saved, name, other):
    with pytest.raises(InputError, match="2 series"):
        reported(saved(series(name, 300, gpu="0"), series(name, 100, gpu="0", **other)))


@pytest.mark.parametrize(
    ("second", "advised"),
    [
        (series("pdu_watts", 100, outlet="2"), True),
        (series("pdu_watts", 300, outlet="1", job="again"), False),
        (series("pdu_watts", 400, outlet="total"), False),
        (series("pdu_joules_total", 0, 300, outlet="1"), False),
    ],
)
def test_a_sum_is_advised_only_where_it_may_be_right(saved, second, advised):
    with pytest.raises(InputError) as refusal:
        reported(saved(series("pdu_watts", 300, outlet="1"), second))
    assert ("sum by" in str(refusal.value)) == advised


def test_a_file_of_impossible_readings_is_refused_by_their_value(saved):
    with pytest.raises(InputError, match="160,000"):
        reported(saved(series(HWMON, 160_000, 1, chip=ACPI)))


def test_what_jq_leaves_and_answers_that_follow_each_other(saved):
    row = series(DCMI, 400, 1)
    early, late = row | {"values": row["values"][:7]}, row | {"values": row["values"][4:]}
    for text in (json.dumps([row], indent=2), json.dumps(row), f"{answer(late)}\n{answer(early)}"):
        assert readings(recorded(saved(text=text)).traces[0]) == [
            (t, 400 + t) for t in range(0, 101, 10)
        ]


def test_the_servers_warning_is_passed_on(saved):
    text = answer(series(DCMI, 400), warnings=["remote read failed"])
    assert "query_warning" in codes(reported(saved(text=text)))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (answer(), "holds no series"),
        (answer(series(DCMI, 400))[:-30], "cut off"),
        (
            answer(series("up", 1), series("node_hwmon_power_cap_watt", 300)),
            "no series of a device's",
        ),
        (answer({"metric": {}, "value": [START_S, "4"]}), "one sample of each"),
        (answer({"metric": {}, "values": [[START_S * 1000, "4"]]}), "Unix seconds"),
        ('{"status":"error","errorType":"bad_data","error":"parse error"}', "parse error"),
        (f"# TYPE {DCMI} gauge\n{DCMI} 400\n", "exporter's page"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(saved, text, said):
    with pytest.raises(InputError, match=said):
        recorded(saved(text=text))


UTF8_NAMES = {
    "the unit in the name": ("node.power.kilowatts", {}),
    "the unit as a suffix": ("hw.host.power_kilowatts", {"__unit__": "kilowatts"}),
    "the unit as a label": ("hw.host.power", {"__unit__": "kilowatts"}),
}


@pytest.mark.parametrize("tool", ["api", "promtool"])
@pytest.mark.parametrize(("name", "labels"), UTF8_NAMES.values(), ids=UTF8_NAMES)
def test_prometheus_3_names_give_their_unit_and_host(saved, tool, name, labels):
    rows = [
        series(metric, kw, instance="gateway", **labels, **{"host.name": host})
        for host, drawn in (("n1", 0.4), ("n2", 1.5))
        for metric, kw in ((name, drawn), ("hw.power.limit", 9))
    ]
    lines = []
    for row in rows:
        said = ", ".join(f'{k}="{v}"' for k, v in row["metric"].items() if k != "__name__")
        lines += [f"{row['metric']['__name__']}{{{said}}} =>"]
        lines += [f"{value} @[{at}]" for at, value in row["values"]]
    run = reported(saved(*rows, text="\n".join(lines) if tool == "promtool" else None))
    assert joules(run) == {"n1": 40_000, "n2": 150_000}
    assert "unit_assumed" not in codes(run)
