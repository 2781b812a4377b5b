"""A collector and its agents, each behind a proxy, as real processes with the hooks loaded."""

import os
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from joulemesh.backend.remote import RemoteBackend
from joulemesh_collector.store.sqlite.database import FILE_NAME
from joulemesh_proto.v1 import marks_pb2, runs_pb2
from peers.chaos.ledger import Ledger
from peers.needs import free_port
from peers.servers.cluster import Daemon, wait_for, write_toml
from peers.servers.proxy import Proxy

PATIENCE_S = 60
_HOOKS = str(Path(__file__).with_name("hooks"))


class Agent:
    def __init__(self, site, node, *, twin=False):
        """A `twin` is a second agent of that name, with a spool of its own."""
        self.node = node
        self.home = site.folder / (f"{node}-twin" if twin else node)
        self.home.mkdir()
        self.spool = self.home / "spool"
        self.ledger = Ledger(self.home / "ledger")
        self.proxy = Proxy(site.port)
        self.daemon = None
        self.capped = False
        self._site = site
        self._env = {"CHAOS_TWIN": str(int(twin)), "CHAOS_ZERO_NS": str(site.zero_ns)}

    def start(self, *, capped=False):
        self.capped = capped
        write_toml(
            self.home / "agent.toml",
            node=self.node,
            collector=self.proxy.address,
            spool_dir=str(self.spool),
            spool_max_mb=0.01 if capped else 256,
            batch_s=0.15,
            source=[{"type": "simulated", "interval_s": 0.05}],
        )
        self.daemon = self.launch()

    def launch(self):
        return self._site.launch(
            self.home, self._env, "agent", "--config", self.home / "agent.toml"
        )

    def await_spooled(self):
        """Wait until a reading that is taken from now on is in the spool."""
        now_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME)

        def spooled():
            assert self.daemon.process.poll() is None, self.daemon.log.read_text()
            return next(reversed(self.ledger.update().spooled.values()), 0) > now_ns

        wait_for(spooled, f"a batch in {self.spool}", PATIENCE_S)

    def stop(self, number=signal.SIGKILL):
        self.daemon.stop(number)
        if self.capped:
            self.ledger.excuse_damage()


class Site:
    def __init__(self, folder, nodes, *, haste=10):
        """Keepalives and reconnections come `haste` times as fast as they do in use."""
        self.folder = Path(folder).resolve()
        self.data_dir = self.folder / "data"
        self.port = free_port()
        self.zero_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - 100 * 10**9
        self.agents = [Agent(self, f"n{number + 1}") for number in range(nodes)]
        self.twins = [Agent(self, agent.node, twin=True) for agent in self.agents]
        self._haste = haste
        self._daemons = []

    def __enter__(self):
        try:
            self.start_collector()
            for agent in self.agents:
                agent.start()
            for agent in self.agents:
                agent.await_spooled()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for daemon in self._daemons:
            daemon.stop(signal.SIGKILL)
        for agent in self.agents + self.twins:
            agent.proxy.close()

    def launch(self, home, env, *arguments):
        env = env | {
            "PYTHONPATH": os.pathsep.join(filter(None, [_HOOKS, os.environ.get("PYTHONPATH")])),
            # Under a limit on file size, Python would leave truncated bytecode behind.
            "PYTHONDONTWRITEBYTECODE": "1",
            "CHAOS_HOME": str(home),
            "CHAOS_HASTE": str(self._haste),
        }
        self._daemons.append(Daemon(home / f"{len(self._daemons)}.log", *arguments, env=env))
        return self._daemons[-1]

    def launch_collector(self, port):
        config = write_toml(self.folder / "collector.toml", upkeep_s=0.2, chunk_ticks=45)
        place = "--data-dir", self.data_dir, "--listen", f"127.0.0.1:{port}"
        return self.launch(self.folder, {}, "collector", *place, "--config", config)

    def start_collector(self):
        self.collector = self.launch_collector(self.port)
        self.collector.await_log("listening on")

    def kill_collector_at(self, point):
        """Returns what the hook saw of the transaction as it killed."""
        cue = self.folder / point
        cue.touch()
        assert self.collector.process.wait(PATIENCE_S) == -signal.SIGKILL
        evidence = wait_for(cue.read_text, f"the evidence in {cue}")
        cue.unlink()
        return evidence

    def await_compaction(self):
        """Wait until the collector has written one more chunk."""
        with closing(sqlite3.connect(self.data_dir / FILE_NAME)) as db:

            def count():
                both = "SELECT (SELECT count(*) FROM chunks) + (SELECT count(*) FROM rolled_chunks)"
                return db.execute(both).fetchall()

            before = count()
            wait_for(lambda: count() > before, "a compaction", PATIENCE_S)

    def backend(self):
        return closing(RemoteBackend(f"127.0.0.1:{self.port}"))

    def report(self, nodes, start_ns, end_ns, wait_s=0):
        """The collector's report of a run over that stretch of wall time."""
        opened = marks_pb2.RunOpened(name="probe", devices=nodes)
        with self.backend() as backend:
            run = backend.change(
                runs_pb2.AddRunRequest(run=opened, start_ns=start_ns, end_ns=end_ns)
            )
            return backend.report(runs_pb2.GetReportRequest(runs=[run.id], wait_s=wait_s)).runs[0]
