"""What every trainer's callback does: holds the run, marks its phases, and gives figures to log."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from joulemesh.api import block, launchers
from joulemesh.api.block import Run
from joulemesh.callbacks import batches
from joulemesh.callbacks.batches import Work
from joulemesh.marks.progress import SoFar
from joulemesh_proto.errors import InputError, JoulemeshError

if TYPE_CHECKING:
    from joulemesh.api.results import RunReport

PERFORMANCE, TRAIN, EVAL = "performance", "train", "eval"

Counter = Callable[[Any], Work]

_ADD_EVERY_S = 0.25
"""To read a count that lies on a GPU is to wait for that GPU."""


class Training:
    """One process's part. Outside `begin` and `end`, it does nothing."""

    def __init__(
        self,
        name: str | None,
        work: Counter | None,
        options: Mapping[str, Any],
        shares: Callable[[str], float],
    ) -> None:
        """`shares` gives, for a unit, how many ranks count the same work."""
        self._shares = shares
        self.name = name or os.path.basename(sys.argv[0]).lstrip("-")[:100] or "training"
        self.report: RunReport | None = None
        self._options: dict[str, Any] = {"sync": "torch", **options}
        block.measure(self.name, **self._options)  # Wrong arguments are refused here.
        if not (work is None or callable(work)):
            raise InputError(f"work: {work!r:.60} is no function of a batch")
        self._count = work or batches.count
        self._run: Run | None = None
        self._own: Run | None = None
        self._phases: list[AbstractContextManager[None]] = []
        self._evaluating = False
        self._waiting: dict[str, Any] = {}
        self._added_s = 0.0
        self._counts: bool | None = None
        """Whether its batches can be counted, once one was seen."""
        self._first: SoFar | None = None
        self._last: SoFar | None = None
        self._began_s = 0.0

    @property
    def under_way(self) -> bool:
        return self._run is not None

    def begin(self, rank: launchers.Rank | None = None) -> None:
        """Inside a `measure` block, it marks that block's run."""
        if self._run:
            return
        self._own = self._counts = self._first = self._last = self.report = None
        self._began_s = time.monotonic()
        if (run := block.under_way()) is None:
            run = self._own = block.measure(self.name, **self._options).enter(rank, PERFORMANCE)
        self._run, self._evaluating = run, False
        self._phases = [run.phase(PERFORMANCE), run.phase(TRAIN)]
        for phase in self._phases:
            phase.__enter__()
        self._look(run)

    def switch(self, *, evaluating: bool) -> None:
        if self._run and evaluating != self._evaluating:
            self._add(self._run)
            self._phases.pop().__exit__(None, None, None)
            self._phases.append(self._run.phase(EVAL if evaluating else TRAIN))
            self._phases[-1].__enter__()
            self._evaluating = evaluating

    def count(self, batch: object) -> None:
        if not self._run or self._counts is False:
            return
        try:
            for unit, amount in self._count(batch).items():
                self._waiting[unit] = self._waiting.get(unit, 0) + amount
        except Exception as error:
            reason = f"a batch cannot be counted: {error}; give the callback a `work` function"
            if self._counts:
                self._run.lose(reason)
            else:
                block.warn(reason)
                self._counts = False
            return
        self._counts = True
        if time.monotonic() - self._added_s >= _ADD_EVERY_S:
            self._add(self._run)

    def figures(self) -> dict[str, float]:
        """Until now. The power is the mean since they were last asked for."""
        if not self._run:
            return {}
        before, now = self._last, self._look(self._run)
        if now.energy_j is None or not now.duration_s:
            return {}
        found = _energy(now.energy_j, now.own_gpus_j, now.boundary, simulated=now.simulated)
        if before and before.energy_j is not None and now.duration_s > before.duration_s:
            found["power_w"] = (now.energy_j - before.energy_j) / (
                now.duration_s - before.duration_s
            )
        return found | (_efficiency(self._first, now) if self._first else {})

    def end(self, failure: BaseException | None = None) -> None:
        if (run := self._run) is None:
            return
        told = (type(failure), failure, None) if failure else (None, None, None)
        try:
            # After a failure, a GPU may never finish.
            if not failure or not any(getattr(n, "is_cuda", 0) for n in self._waiting.values()):
                self._add(run)
            while self._phases:
                self._phases.pop().__exit__(*told)
        finally:
            self._run, self._waiting = None, {}
            if self._own:
                self._own.__exit__(*told)

    def last_figures(self) -> dict[str, float]:
        """From the report, once every rank has ended. A `measure` block has none before its own end."""
        if self._own is None:
            return {}
        try:
            report = self.report = self._own.report
        except JoulemeshError as error:
            block.warn(str(error))
            return {}
        for finding in report.findings:
            if finding.severity == "error" or finding.code == "ranks_missing":
                block.warn(finding.message)
        if (energy := report.energy) is None:
            return {}
        found = _energy(
            energy.total_j, energy.own_gpus_j, energy.boundary, simulated=report.simulated
        )
        more = {"energy_low_j": energy.low_j, "energy_high_j": energy.high_j}
        more |= {key: value for key, value in report.efficiency.items() if key.endswith("_joule")}
        more["power_w"] = report.mean_power_w
        return found | {key: value for key, value in more.items() if value is not None}

    def _look(self, run: Run) -> SoFar:
        self._last = now = run.so_far()
        # A run that began earlier has energy, and maybe work, that is not this training's.
        fresh = now.age_s is not None and time.monotonic() - now.age_s >= self._began_s
        if self._first is None and fresh and now.energy_j is not None:
            self._first = now
        return now

    def _add(self, run: Run) -> None:
        waiting, self._waiting, self._added_s = self._waiting, {}, time.monotonic()
        try:
            amounts = {unit: float(n) / self._shares(unit) for unit, n in waiting.items()}
        except Exception as error:
            run.lose(f"a batch cannot be counted: {error}")
        else:
            if amounts:
                run.add_work(EVAL if self._evaluating else None, **amounts)


def _energy(
    total_j: float, own_gpus_j: float | None, boundary: str | None, *, simulated: bool
) -> dict[str, float]:
    """Loggers take only numbers."""
    found = {"energy_j": total_j, "energy_is_partial": float(boundary != "system")}
    found |= {} if own_gpus_j is None else {"own_gpus_energy_j": own_gpus_j}
    return found | ({"energy_is_simulated": 1.0} if simulated else {})


def _efficiency(first: SoFar, now: SoFar) -> dict[str, float]:
    found = {}
    for prefix, before_j, now_j in (
        ("", first.energy_j, now.energy_j),
        ("own_gpus_", first.own_gpus_j if first.duration_s else 0.0, now.own_gpus_j),
    ):
        if before_j is not None and now_j is not None and now_j > before_j:
            for unit, amount in (now.work or {}).items():
                done = amount - (first.work or {}).get(unit, 0.0)
                found[f"{prefix}{unit}_per_joule"] = done / (now_j - before_j)
    return found
