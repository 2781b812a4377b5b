"""The figures behind a run's charts, as the page's script reads them."""

import base64
import zlib
from collections.abc import Sequence
from datetime import datetime

import numpy as np

from joulemesh_collector.model.report import RunReport
from joulemesh_collector.model.timeline import Dip
from joulemesh_collector.model.trace import Floats
from joulemesh_collector.render import units
from joulemesh_collector.render.heat_map import HeatMap
from joulemesh_collector.render.time_chart import Axis, Plot

_LEVELS = (8000, 1000, 250, 120, 60, 30, 15)
_BYTES_AT_LEAST = {8000: 3.0, 1000: 2.0}
"""For each step of a noisy node. Finer levels than can fit are not tried."""


def chart_data(
    run: RunReport,
    axis: Axis,
    plots: Sequence[Plot],
    dips: Sequence[Dip],
    heat: HeatMap | None,
    room_bytes: int,
) -> dict[str, object]:
    """Seconds count from the start of the performance phase."""
    series = (each for plot in plots for each in plot.series)
    return {
        "run": run.id,
        "zeroMs": round(1000 * datetime.fromisoformat(run.start).timestamp()),
        "joules": run.energy and run.energy.total_j,
        "edges": (axis.edges - axis.zero_s).round(6).tolist(),
        "series": [[units.printable(name), unit, _short(values)] for name, unit, values in series],
        "rows": heat and _rows(heat, room_bytes),
        "closeUps": [_close_up(dip, axis) for dip in dips],
    }


def _short(values: Floats) -> list[float | None]:
    return [float(f"{each:.5g}") if each == each else None for each in values.tolist()]


def _close_up(dip: Dip, axis: Axis) -> dict[str, object]:
    return {
        "name": units.printable(dip.name),
        "edges": (np.array(dip.edges_s) - axis.zero_s).round(4).tolist(),
        "watts": dip.watts,
        "median": dip.medians_w,
    }


def _rows(heat: HeatMap, room_bytes: int) -> dict[str, object]:
    tops = np.nan_to_num(heat.watts[2]).max(axis=1).clip(min=1e-9)
    for levels in _LEVELS:
        if _BYTES_AT_LEAST.get(levels, 0) * heat.watts[1].size <= room_bytes:
            packed = _packed(heat.watts / tops[:, None] * levels)
            if len(packed) <= room_bytes:
                break
    return {
        "what": heat.what,
        "names": heat.names,
        "quanta": _short(tops / levels),
        "coarse": levels < _LEVELS[0],
        "packed": base64.b64encode(packed).decode(),
        "median": _short(heat.median),
        "bounds": [_short(each) for each in heat.bounds],
        "notable": heat.notable_w,
        "scales": [scale._asdict() for scale in heat.scales],
        "blocks": [{"rows": block.rows, "each": block.each} for block in heat.blocks],
    }


def _packed(quanta: Floats) -> bytes:
    """Planes of the mean plus 1 (0 is unknown), the way down to the low and that up to the high.

    The low bytes of all three come first, and then the high ones.
    """
    low, mean, high = quanta.round()
    planes = np.nan_to_num([mean + 1, mean - low, high - mean]).clip(0).astype("<u2")
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    return packer.compress(planes.view(np.uint8).reshape(-1, 2).T.tobytes()) + packer.flush()
