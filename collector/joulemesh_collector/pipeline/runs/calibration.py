"""From stored runs, or from two power files, to the comparison of two meters."""

from collections.abc import Mapping, Sequence

import numpy as np

from joulemesh_collector.analysis.accounting.meters import enclosed
from joulemesh_collector.analysis.uncertainty.calibration import Load, common_load, compare
from joulemesh_collector.model.calibration import Comparison
from joulemesh_collector.model.run import Window
from joulemesh_collector.model.trace import Recording, Trace
from joulemesh_collector.pipeline.offline import files
from joulemesh_collector.pipeline.query.stored import Loading
from joulemesh_collector.pipeline.runs.run_registry import load_run
from joulemesh_collector.store.interface import Store
from joulemesh_proto import settings
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import runs_pb2

METER, REFERENCE = "meter", "reference"
"""The devices that the two files stand for."""


def of_runs(
    store: Store,
    request: runs_pb2.CalibrateRequest,
    resolved: runs_pb2.GetReportRequest,
    now_ns: int,
) -> Comparison:
    """`resolved` names its runs by id. Each one's performance phase is a load."""
    loads = []
    for run_id in resolved.runs:
        run, placer = load_run(store, run_id, now_ns)
        recording = Loading(store, run, placer, now_ns).streamed().whole()
        meter, reference = (
            _named(recording, request.device, name) for name in (request.meter, request.reference)
        )
        if _meter_name(meter[0]) == _meter_name(reference[0]):
            raise InputError(f"{request.meter} and {request.reference} are one meter; name two")
        if meter[0].channel.encloses_device != reference[0].channel.encloses_device:
            raise InputError(
                f"{request.meter} meters {meter[0].channel.boundary} and {request.reference}"
                f" {reference[0].channel.boundary}; compare two meters of the same thing"
            )
        windows = run.performance.windows
        loads.append(Load(run.name, windows, meter, reference, recording.wall_shift_ns))
    return compare(
        loads,
        request.reference_accuracy,
        device=request.device,
        meter=_meter_name(loads[0].meter[0]),
        reference=_meter_name(loads[0].reference[0]),
    )


def of_files(
    request: files.FileRequest,
    windows: Mapping[str, Window],
    reference_accuracy: float,
    meter_name: str | None,
) -> Comparison:
    """The request has one power file for each of `METER` and `REFERENCE`.

    With no windows, all the time that both measured is one load.
    """
    (recording,) = files.load(request)
    paths = dict(request.power)
    meter, reference = (
        _one_meter(_metering(recording, device), str(paths[device]))
        for device in (METER, REFERENCE)
    )
    if all(np.array_equal(a.values, b.values) for a in meter for b in reference):
        raise InputError(
            f"{paths[METER]} and {paths[REFERENCE]} have the very same readings; name the logs of"
            " two meters"
        )
    loads = [Load(name, [window], meter, reference) for name, window in windows.items()]
    loads = loads or [common_load(meter, reference)]
    result = compare(
        loads, reference_accuracy, device=None, meter=meter_name, reference=paths[REFERENCE].name
    )
    result.notes += [f.message for f in recording.run.facts.findings if f.severity != "info"]
    return result


def _meter_name(trace: Trace) -> str:
    return trace.channel.meter or trace.channel.name


def _metering(recording: Recording, device: str) -> list[Trace]:
    return [t for t in recording.traces if t.channel.device == device and t.channel.meters_energy]


def _named(recording: Recording, device: str, name: str) -> list[Trace]:
    traces, where = _metering(recording, device), f"in the run {recording.run.name!r}"
    if not traces:
        raise InputError(f"no meter read {device!r} {where}; check --device and the run")
    chosen = [trace for trace in traces if _meter_name(trace) == name]
    chosen = chosen or [trace for trace in traces if trace.channel.name == name]
    if not chosen:
        hint = settings.suggest(name, sorted({_meter_name(trace) for trace in traces}))
        raise InputError(f"{device} has no meter {name!r} {where}; {hint}")
    return _one_meter(chosen, f"the meter {name} of {device}")


def _one_meter(traces: Sequence[Trace], what: str) -> list[Trace]:
    """Of a meter that reads parts too, the channels of the whole device, at the wall if it can."""
    whole = [trace for trace in traces if trace.channel.encloses_device and not trace.channel.part]
    chosen = [trace for trace in whole if trace.channel.boundary == "wall"] or whole or list(traces)
    if not chosen:
        raise InputError(f"{what} has no power readings")
    if len({(enclosed(trace.channel), trace.channel.boundary) for trace in chosen}) > 1:
        names = ", ".join(trace.channel.name for trace in chosen)
        raise InputError(f"{what} reads several things ({names}); name one of them")
    return chosen
