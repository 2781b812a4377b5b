from datetime import UTC, datetime, timedelta, timezone

import pytest

from joulemesh_collector.analysis.compare.verdicts import compare
from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.model.comparison import Terms
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_collector.pipeline.offline.repeats import of_report
from joulemesh_proto.errors import InputError

NOON = int(datetime(2025, 6, 1, 12, tzinfo=UTC).timestamp())
# 2/3 N^3 + 3/2 N^2 for N = 30,000.
FLOPS = 18e12 + 1.35e9
HPL = """\
HPLinpack 2.3  --  High-Performance Linpack benchmark
T/V                N    NB     P     Q               Time                 Gflops
--------------------------------------------------------------------------------
WR11C2R4       30000   256     2     2             100.40             1.7930e+02
HPL_pdgesv() start time Sun Jun  1 12:00:00 2025

HPL_pdgesv() end time   Sun Jun  1 12:01:40 2025

||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)=   2.1e-03 ...... PASSED
T/V                N    NB     P     Q         Time          Gflops (   per GPU)
WC0            30000  1024     2     2        20.00       9.001e+02 ( 2.250e+02)
HPL_pdgesv() start time Sun Jun  1 12:05:00 2025
HPL_pdgesv() end time   Sun Jun  1 12:05:24 2025
||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)=   nan ...... FAILED
"""
MXP = """\
 ****** HPL MxP Result    ******
  ||Ax-b||_oo / (EPS * (||A||_oo * ||x||_oo + ||b||_oo) * N) =    5.5E-04 ...... PASSED
    N = 30000, NB = 1024, NPROW = 1, NPCOL = 1, SLOPPY-TYPE = 2
       GFLOPS = 9.0007e+03, per GPU =   9000.68 ------ The HPL-MxP performance to report
    LU GFLOPS = 2.4940e+04, per GPU =  24940.00 ------ Without the iterative solver
 ****** HPL MxP Result    ******
"""


@pytest.fixture
def runs(tmp_path):
    def read(content, **options):
        (tmp_path / "HPL.out").write_text(content)
        return [each.run for each in load(FileRequest(tmp_path, **{"zones": {"": UTC}} | options))]

    return read


def span(run):
    return pytest.approx([edge / 1e9 - NOON for edge in run.span], abs=1e-3)


def findings(run):
    return {finding.code: finding.severity for finding in run.facts.findings}


@pytest.mark.parametrize("prefix", ["", "  0: ", "[1,0]<stdout>:"])
def test_each_test_is_a_run_of_its_reported_time_between_the_stamps(runs, prefix):
    passed, failed = runs("".join(f"{prefix}{line}\r\n" for line in HPL.splitlines()))
    # To end within second 100, 100.4 s must begin between 0 and 0.6.
    assert span(passed) == [0.3, 100.7]
    assert passed.performance.work == {"flops": pytest.approx(FLOPS)}
    assert findings(passed) == {"log_window": "info"}
    assert span(failed) == [302.5, 322.5]
    assert findings(failed) == {"benchmark_failed": "error", "log_window": "warning"}


def test_stamps_are_in_the_given_zone_and_amd_names_mxp_in_them(runs):
    content = HPL.replace("HPL_pdgesv", "HPLMXP_pdgesv")
    run = runs(content, zones={"": timezone(timedelta(hours=1))})[0]
    assert span(run) == [-3599.7, -3499.3]
    assert run.facts.benchmark.figures["benchmark"] == "HPL-MxP"


def test_mixed_precision_is_not_ranked_against_hpl(tmp_path):
    (tmp_path / "power.csv").write_text(
        "time,watts\n" + "".join(f"{NOON + s},{1000 + s % 2}\n" for s in range(110))
    )
    groups, first_test = {}, HPL.partition("PASSED")[0] + "PASSED\n"
    for name in ("HPL", "HPLMXP"):
        (tmp_path / name).write_text(first_test.replace("HPL_", f"{name}_"))
        request = FileRequest(tmp_path / name, [("n1", tmp_path / "power.csv")], zones={"": UTC})
        groups[name] = of_report(build_report(load(request)))
    assert compare(groups, Terms(metric="gflops_per_w")).pairs[0].obstacles == ["different_work"]


def test_nvidias_mxp_has_only_a_rate(runs):
    (run,) = runs(MXP, start_ns=NOON * 10**9)
    assert span(run) == [0, 2]
    assert findings(run) == {"log_window": "info", "log_work": "info"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MXP, "2.00 s, but not when"),
        (HPL[:100], "no finished test"),
        (HPL.replace("100.40", "10.04"), "line 4: N, Time and Gflops do not agree"),
        (HPL.replace("20.00", "20,00"), "line 12: a test's times have no result row"),
    ],
)
def test_refusals(runs, content, message):
    with pytest.raises(InputError, match=message):
        runs(content)


def test_a_jobs_captured_output_repeats_no_test(runs, tmp_path):
    (tmp_path / "slurm-1.out").write_text(f"starting\n{HPL}")
    assert [run.name for run in runs(HPL)] == ["HPL/1", "HPL/2"]
