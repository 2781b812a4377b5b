"""The cluster's power over the last minutes, added up second by second as devices are analysed."""

import numpy as np

from joulemesh_collector.analysis.integrate.curve import Flags
from joulemesh_collector.model.live import History
from joulemesh_collector.model.trace import Floats

SPAN_S = 900
_ROWS = 4
"""Of each second: watts, devices, those metered whole, and those that are simulated."""
STEP_S = 5


class Recent:
    """Times are whole seconds of the watch. No device may be added twice for one second."""

    def __init__(self) -> None:
        self._sums = np.zeros((_ROWS, SPAN_S))
        self.first_s = -2 * SPAN_S

    def move_to(self, now_s: int) -> None:
        if (shift := now_s - SPAN_S - self.first_s) > 0:
            kept = self._sums[:, shift:]
            self._sums = np.pad(kept, ((0, 0), (0, SPAN_S - kept.shape[1])))
            self.first_s += shift

    def add(self, first_s: int, watts: Floats, held: Floats, known: Flags | None = None) -> None:
        """`held` is what the device adds to each row but the first. In its gaps it adds nothing."""
        at = first_s - self.first_s
        inside = slice(max(0, -at), max(0, SPAN_S - at))
        watts = watts[inside] if known is None else (watts * known)[inside]
        sums = self._sums[:, max(0, at) : max(0, at) + len(watts)]
        sums[0] += watts
        sums[1:] += held[:, None] if known is None else held[:, None] * known[inside]

    def history(self, start_s: int, end_s: int, wall_shift_s: float) -> History | None:
        """From the first step with a reading. None if there is none."""
        start_s = -(-max(start_s, self.first_s) // STEP_S) * STEP_S
        end_s = max(start_s, min(end_s, self.first_s + SPAN_S) // STEP_S * STEP_S)
        seconds = self._sums[:, start_s - self.first_s : end_s - self.first_s]
        steps = seconds.reshape(_ROWS, -1, STEP_S)
        devices, whole = steps[1:3].min(axis=2).astype(int)
        if not devices.any():
            return None
        first = int(np.flatnonzero(devices)[0])
        means = zip(steps[0].mean(axis=1).tolist(), devices, strict=True)
        return History(
            start_unix_s=start_s + first * STEP_S + wall_shift_s,
            step_s=STEP_S,
            simulated=bool(steps[3].any()),
            power_w=[watts if some else None for watts, some in means][first:],
            devices=devices[first:].tolist(),
            whole_devices=whole[first:].tolist(),
        )
