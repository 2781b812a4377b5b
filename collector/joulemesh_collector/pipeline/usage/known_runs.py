"""The runs of a window: all from the store's index, and whole only those that are needed."""

from functools import cached_property, lru_cache

import numpy as np
from msgspec import structs

from joulemesh_collector.model.run import Run, Window
from joulemesh_collector.model.system import System, system_from_json
from joulemesh_collector.pipeline.clocks.epochs import farthest_wall_ns
from joulemesh_collector.pipeline.runs.run_registry import load_run
from joulemesh_collector.pipeline.runs.sharing import Loaded
from joulemesh_collector.pipeline.usage.page import Array, Names, keys_of
from joulemesh_collector.store.interface import ClusterRun, Store

_MOST_LOADED = 20_000
_SLACK_NS = 3600 * 10**9


class KnownRuns:
    def __init__(self, store: Store, window: Window, now_ns: int, stated: System) -> None:
        """The window is in Unix time. `stated` is laid over the collector's description."""
        self._store, self._window, self.now_ns, self.stated = store, window, now_ns, stated
        self.site = system_from_json(store.system()).overlaid(stated)
        self._loaded = lru_cache(_MOST_LOADED)(self._load)
        # A page's list is asked about several times in a row.
        self.places = lru_cache(1)(self._places)

    @cached_property
    def slack_ns(self) -> int:
        """More than any collector's line lies from Unix time."""
        return _SLACK_NS + farthest_wall_ns(self._store)

    @cached_property
    def index(self) -> dict[str, ClusterRun]:
        start_ns, end_ns = self._window
        found = self._store.cluster_runs(start_ns - self.slack_ns, end_ns + self.slack_ns)
        return {run.id: run for run in found}

    @cached_property
    def ids(self) -> list[str]:
        return list(self.index)

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        """The keys, and the place of each. Last comes one for any run that is not there."""
        order = (keys := keys_of(self.ids)).argsort()
        return np.append(keys[order], np.iinfo(np.int64).max), np.append(order, -1)

    def _places(self, runs: Names) -> Array:
        """In the index, or -1."""
        keys, places = self._sorted
        # In order, they are found several times as fast.
        order, found = runs.keys.argsort(), np.empty(len(runs), np.intp)
        found[order] = keys.searchsorted(runs.keys[order])
        return np.where(keys[found] == runs.keys, places[found], -1)

    def load(self, run_id: str) -> Loaded:
        """What the collector's description says now goes before what was frozen into the run."""
        return self._loaded(run_id)[0]

    def frozen(self, run_id: str) -> System:
        return self._loaded(run_id)[1]

    def named(self, run_id: str) -> ClusterRun | Run:
        """For its name and its labels."""
        return self.index.get(run_id) or self.load(run_id).run

    def _load(self, run_id: str) -> tuple[Loaded, System]:
        run, placer = load_run(self._store, run_id, self.now_ns)
        system = run.system.overlaid(self.stated if placer.own_streams else self.site)
        bare = structs.replace(run.system, device=())
        return Loaded.of(self._store, structs.replace(run, system=system), placer), bare
