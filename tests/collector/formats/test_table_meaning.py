"""A known set of meters, written in many ways, gives its sum or a refusal."""

import random
from datetime import UTC, datetime

import numpy as np
import pytest

from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.formats.power_file import TableOptions
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_proto.errors import InputError

START_S = 1_768_471_200  # 2026-01-15 10:00:00 UTC


def written(form, cut=0):
    return lambda s: datetime.fromtimestamp(START_S + s, UTC).strftime(form)[: -cut or None]


CLOCKS = [
    ("timestamp", lambda s: f"{START_S + s:.3f}"),
    ("TimeStampUs", lambda s: str(round((START_S + s) * 1e6))),
    ("time", written("%Y-%m-%dT%H:%M:%S.%fZ")),
    ("Date", written("%Y/%m/%d %H:%M:%S.%f", 3)),
    ("stamp", written("%Y%m%d%H%M%S%f")),
    ("Time", written("%H:%M:%S.%f", 3)),
    ("Time", written("%m/%d/%Y %I:%M:%S %p")),
    ("elapsed_ms", lambda s: str(round(s * 1000))),
    ("Time (mins)", lambda s: f"{s / 60:.7f}"),
    ("Elapsed (mm:ss)", lambda s: f"{s // 60:02.0f}:{s % 60:06.3f}"),
]
# Each with what it is in watts or joules, and whether it is a running total.
QUANTITIES = [
    ("power_w", 1, False),
    ("Watts", 1, False),
    ("Power (kW)", 1e3, False),
    ("Avg Power [mW]", 1e-3, False),
    ("Energy (W*s)", 1, True),
    ("Energy per node (kW h)", 3.6e6, True),
    ("watt_hours", 3600, True),
]
KEYS = ["host", "GPUId", "gpu_idx", "card", "rank", "slot", "sensor", "which", "Zähler", None]
NAMES = [
    str,
    "gpu{}".format,
    "n0{}".format,
    lambda m: ["web", "db", "mail", "dns", "log", "ci", "nfs", "vpn"][m],
]
DECOYS = {
    "Max Power (W)": lambda rng, s: 4000 + rng.random(),
    "power_limit_w": lambda rng, s: 700,
    "Perf per Watt": lambda rng, s: 30 + rng.random(),
    "J/token": lambda rng, s: rng.random(),
    "temp_c": lambda rng, s: rng.randint(60, 62),
    "stage": lambda rng, s: "warm" if s < 20 else "run",
    "queue": lambda rng, s: rng.randint(0, 3),
}


def table(rng):
    """Its text, and the joules that its meters drew."""
    count, step_s = rng.choice([1, 1, 2, 3, 4, 8]), rng.choice([1, 5, 60])
    (clock, stamp), (heading, factor, total) = rng.choice(CLOCKS), rng.choice(QUANTITIES)
    key, name, wide = rng.choice(KEYS), rng.choice(NAMES), rng.random() < 0.3
    # With nothing to name them, meters that take even turns are the same as one that swings.
    lag_s = 0 if wide else rng.choice([0, 0.003, *[step_s / count] * bool(key)])
    decoys, alike = rng.sample(sorted(DECOYS), rng.randint(0, 3)), rng.random() < 0.5
    seconds, rows, joules = np.arange(121) * step_s, [], 0
    for meter in range(count):
        level = 600 if alike else rng.uniform(100, 900)
        watts = level * (1 + (seconds > 50 * step_s)) + [rng.uniform(-5, 5) for _ in seconds]
        drawn = np.r_[0, np.cumsum(watts[1:] + watts[:-1]) * step_s / 2]
        joules += drawn[-1]
        values = (drawn + 1e6 * meter if total else watts) / factor
        rows += [(s + lag_s * meter, meter, v) for s, v in zip(seconds, values, strict=True)]
    order = rng.choice(["time", "time", "meter", "reversed"])
    rows = rows if order == "meter" else sorted(rows, reverse=order == "reversed")
    if wide:
        columns = {f"{name(m)} {heading}": [v for _, n, v in rows if n == m] for m in range(count)}
        rows = [row for row in rows if row[1] == 0]
    else:
        columns = {heading: [value for _, _, value in rows]}
    columns = {title: [f"{value:.9f}" for value in values] for title, values in columns.items()}
    columns[clock] = [stamp(float(s)) for s, _, _ in rows]
    columns |= {key: [name(meter) for _, meter, _ in rows]} if key and not wide else {}
    columns |= {decoy: [DECOYS[decoy](rng, s) for s, _, _ in rows] for decoy in decoys}
    titles, separator = (
        rng.sample(sorted(columns), len(columns)),
        rng.choice([",", ", ", ";", "\t"]),
    )
    lines = [titles, *zip(*(columns[title] for title in titles), strict=True)]
    return "".join(separator.join(map(str, line)) + "\n" for line in lines), joules, count


@pytest.fixture
def joules(tmp_path):
    def joules(content, column=None, date_order=None, **told):
        (tmp_path / "m.csv").write_text(content)
        power, table = [("", tmp_path / "m.csv")], TableOptions(**told)
        request = FileRequest(
            power=power, zones={"": UTC}, column=column, date_order=date_order, table=table
        )
        return build_report(load(request)).runs[0].energy.total_j

    return joules


@pytest.mark.parametrize("seed", range(10))
def test_meters_give_their_sum_or_a_refusal_whose_advice_gives_it(joules, seed):
    rng, refused = random.Random(seed), 0
    for _ in range(20):
        content, expected, count = table(rng)
        try:
            found = joules(content)
        except InputError as error:
            assert count > 1, f"{error}\n{content[:400]}"  # noqa: PT017
            if f"--series {count}," in str(error):
                found = joules(content, series=str(count))
            elif "--column all" in str(error):
                found = joules(content, "all")
            else:
                refused += 1
                continue
        assert found == pytest.approx(expected, rel=0.02), content[:400]
    assert refused <= 10


def rows(header, row, count=61):
    return header + "\n" + "".join(f"{row(s)}\n" for s in range(count))


def noise(s):
    return (s * s * 7919 % 101 - 50) / 100


def each(header, row):
    return rows(header, lambda s: f"{START_S + s},{row(s)}")


def of_gpus(header, row, gpus=2):
    return rows(header, lambda s: "\n".join(f"{START_S + s},{row(s, g)}" for g in range(gpus)))


AFTERNOON = rows("Date,Time,Half,W", lambda m: written("%F,%I:%M:%S,%p,1")(10_000 + 60 * m))
UNNAMED = of_gpus("time,W", lambda s, g: 250 + noise(2 * s + g))
RAGGED = rows(
    "time,W", lambda t: f"{START_S + t // 4 + t % 4 / 500},{500 + noise(t)}" * (noise(t) < 0.2), 400
)
SHORT_YEAR = rows("time,W", written("%y-%m-%d %T,500"))
TICKS = rows("time,W", lambda s: f"{s * 1000},500")


@pytest.mark.parametrize(
    ("content", "options", "watts"),
    [
        (each("time,Energy per node (kWh)", lambda s: 7 + s / 7200), {}, 500),
        (each("time,Energy (kWh),Max Power (W)", lambda s: f"{s / 7200},900"), {}, 500),
        (each("time,Perf per Watt,power", lambda s: "30,500"), {}, 500),
        (each("time,GPU Power (W),GPU Energy Consumed (J)", lambda s: f"500,{500 * s}"), {}, 500),
        (each("time,a (W),a (J),rank", lambda s: f"500,{500 * s},3"), {"column": "all"}, 500),
        (each("time,W", lambda s: '"5,500"' if s > 30 else 30), {}, (30 * 30.5 + 5500 * 29.5) / 60),
        (each("time,W,phase", lambda s: f"500,{'ab'[s // 5 % 2]}"), {}, 500),
        (of_gpus("time,host,gpu,W", lambda s, g: f"n{g // 2},{g % 2},125", 4), {}, 500),
        (of_gpus("time,rank,uuid,W", lambda s, g: f"{g // 2},GPU-1234-abc{g % 2},250", 4), {}, 500),
        (of_gpus("time,gpu,W", lambda s, g: f"{g},{100 + 400 * g}"), {"column": "1"}, 500),
        (of_gpus("time,which,W", lambda s, g: f"{'ab'[g]},250"), {"series": "which"}, 500),
        (
            each("time,gpu,state,W", lambda s: f"{99 + (noise(s) > 0)},P{noise(s + 9) > 0},500"),
            {},
            500,
        ),
        (each("time,Active energy Wh (A),Min V", lambda s: f"{s / 7.2},229"), {}, 500),
        (rows("time,W", lambda t: f"{START_S + t * 52 // 100},{500 + noise(t)}", 117), {}, 500),
        (of_gpus("time,gpu,node_w,gpu_w", lambda s, g: f"{g},500,9"), {"column": "node_w"}, 500),
        (of_gpus("time,gpu,W", lambda s, g: f"{g},{500 + noise(s)}"), {"column": "gpu0"}, 500),
        (of_gpus("time,gpu,uuid,W", lambda s, g: f"0,GPU-1234-abc{g},250"), {}, 500),
        (of_gpus("time,host,W", lambda s, g: f"n{g // 2},250", 4), {"series": "one"}, 500),
        (of_gpus("time,rank,W", lambda s, g: f"{g},500"), {"series": "one"}, 500),
        (UNNAMED, {"series": "2"}, 500),
        (UNNAMED, {"series": "one"}, 250),
        (AFTERNOON, {}, 60),
        (SHORT_YEAR, {"date_order": "ymd"}, 500),
        (TICKS, {"time_unit": "ms"}, 500),
        (rows("Time (hr),W", lambda s: f"{s / 3600},500"), {}, 500),
        (rows("time,W", lambda t: f"{START_S + t * 10 // 49},{500 + (t > 151)}", 298), {}, 500.5),
        (rows("Date,Time,W", lambda s: f"2026-01-15,{(36_000 + s) / 86_400},500"), {}, 500),
        (rows("time,W", written("%d-%b-%y %T,500")), {}, 500),
        (each("time,kWh/h", lambda s: 0.5 + noise(s) / 1000), {}, 500 * 61 / 60),
        (rows("time,W", lambda t: f"{START_S + t // 10},{400 + t / 3}", 610), {}, 501.5),
    ],
    ids=lambda each: each.partition("\n")[0] if isinstance(each, str) else None,
)
def test_what_the_table_or_an_option_establishes_is_read(joules, content, options, watts):
    assert joules(content, **options) == pytest.approx(60 * watts, rel=0.002)


@pytest.mark.parametrize(
    ("content", "column", "said"),
    [
        (UNNAMED, None, "--series 2.*--series one"),
        (each("time,W", lambda s: 100 + 200 * (s % 2) + noise(s)), None, "--series 2"),
        (each("time,W", lambda s: 500 + 10 * (s % 2) + noise(s)), None, "--series 2"),
        (each("time,W", lambda s: (500, 530, 510, 520)[s % 4] + noise(s)), None, "--series 4"),
        (RAGGED, None, "no column tells them apart"),
        (of_gpus("time,device,W", lambda s, g: f"{('node', 'gpu0')[g]},5"), None, "a total"),
        (SHORT_YEAR, None, "--date-order ymd"),
        (TICKS, None, "--time-unit"),
        (rows("Elapsed,W", lambda s: f"00:{s:02},500", 50), None, "mm:ss"),
        (AFTERNOON.replace(",Half", "").replace(",PM", ""), None, "AM or PM"),
        (each("time,Peak Demand (kW)", lambda s: 5), None, "not the power"),
        (each("time,Interval Energy (Wh)", lambda s: s), None, "--energy"),
        (each("time,Power (kW),Energy (J)", lambda s: f"500,{500 * s}"), None, "factor of"),
        (each("time,power", lambda s: 250_000), None, "--unit"),
        (each("time,Power (W),Avg Power (W)", lambda s: "5,5"), "all", "two meters"),
        (each("time,node_w,gpu_w", lambda s: "900,500"), "all", "two meters"),
        (each("time,gpu_w,gpu0_w,gpu1_w", lambda s: "9,5,3"), "all", "a total"),
        (
            of_gpus("time,host,metric,W", lambda s, g: f"n1,{('pdu', 'ilo')[g]},5"),
            "all",
            "two meters",
        ),
        (of_gpus("time,meter,W", lambda s, g: f"{('wall', 'bmc')[g]},5"), None, "two meters"),
        (of_gpus("time,gpu,W", lambda s, g: f"{g},{900 + noise(s)}"), None, "--column gpu0"),
    ],
    ids=lambda each: each.partition("\n")[0] if isinstance(each, str) else None,
)
def test_what_is_not_established_is_refused(joules, content, column, said):
    with pytest.raises(InputError, match=said) as refusal:
        joules(content, column)
    assert "--column all" not in str(refusal.value)


@pytest.mark.parametrize("heading", ["KWH/hh (per half hour) ", "energy(kWh/hh)", "kWh/30min"])
def test_smart_meters_amounts_for_each_interval_add_up(joules, heading):
    def row(n):
        return f"M{n // 48},Std,{START_S + 1800 * (n % 48)}, {1 + n % 2}.5 "

    content = rows(f"LCLid,tariff,DateTime,{heading}", row, 96)
    assert joules(content, "all") == pytest.approx(96 * 2 * 3.6e6)


@pytest.mark.parametrize("length_s", [3540, 3600])
def test_a_utilitys_intervals_begin_at_their_start(tmp_path, length_s):
    def row(hour):
        start, end = written("%F,%H:%M")(3600 * hour), written("%H:%M")(3600 * hour + length_s)
        return f"Electric usage,{start},{end},{2 - hour % 2}.5,kWh,$0.08,"

    path = tmp_path / "m.csv"
    path.write_text(rows("TYPE,DATE,START TIME,END TIME,USAGE,UNITS,COST,NOTES", row, 30))
    (run,) = build_report(load(FileRequest(power=[("", path)], zones={"": UTC}))).runs
    assert (run.start, run.duration_s) == ("2026-01-15T10:00:00.000Z", 30 * 3600)
    assert run.energy.total_j == pytest.approx(60 * 3.6e6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", ["1e308", "1e999", "-inf", "1.2.3", "nan"])
@pytest.mark.parametrize("stamp", [str, lambda s: START_S + s, lambda s: 46_000 + s / 86_400])
def test_a_damaged_number_for_a_time_loses_only_its_row(joules, stamp, damage):
    content = rows("time,W", lambda s: f"{damage if s == 30 else stamp(s)},500")
    assert joules(content) == pytest.approx(30_000)


def test_missing_intervals_under_load_are_a_gap(joules):
    minutes = [m for m in range(1, 241) if not 130 < m <= 150]
    lines = (f"{START_S + 60 * m},{50 if 100 < m <= 180 else 5}\n" for m in minutes)
    found = joules("time,Wh\n" + "".join(lines), energy="ending")
    assert found == pytest.approx((80 * 50 + 160 * 5) * 3600, rel=0.03)


def test_a_table_of_many_blocks_reads_as_a_small_one(joules):
    content = rows(
        "time,gpu,W,note",
        lambda t: f'{START_S + t // 4},{t % 4},{100 + t % 4},"a\nb"' + "\nTotal,,5" * (t == 9000),
        40_004,
    )
    assert joules(content) == pytest.approx(406 * 10_000)
    with pytest.raises(InputError, match="line 60003: '100'"):
        joules(
            content.replace("gpu,", "host,").replace(f"{START_S + 7500},0,", f"{START_S + 7500},,")
        )
