"""What a running agent says of its own health."""

from joulemesh_agent.recorder import Recorder
from joulemesh_agent.spool_folder import SpoolFolder
from joulemesh_agent.uplink import Uplink
from joulemesh_proto.exposition import Page


class Status:
    def __init__(self, node: str, recorder: Recorder, folder: SpoolFolder, uplink: Uplink) -> None:
        self._node, self._recorder, self._folder, self._uplink = node, recorder, folder, uplink
        self._started = False

    def alive(self) -> bool:
        return self._recorder.alive()

    def ready(self) -> bool:
        """With a collector or without, since the spool is there for that."""
        self._started = self._started or self._recorder.await_edge(0)
        return self._started and self.alive()

    def metrics(self) -> bytes:
        """No power: the collector gives that, and a sum over both would count it twice."""
        page, agent, folder = Page(), {"agent": self._node}, self._folder
        # Only a collector can tell how much of an earlier start's spool it has.
        spools = [folder.current, *(folder.earlier if folder.welcomed else ())]
        page.gauge(
            "agent_connected",
            "1 while it has a stream to a collector.",
            [(agent, self._uplink.connected)],
        )
        page.gauge(
            "agent_backlog_batches",
            "Batches that no collector has acknowledged.",
            [(agent, sum(max(0, spool.last_sequence - spool.stored) for spool in spools))],
        )
        page.gauge(
            "agent_spool_bytes",
            "The size of its spools, with the batches that are delivered.",
            [(agent, sum(spool.size for spool in (folder.current, *folder.earlier)))],
        )
        page.gauge(
            "agent_spool_failing",
            "1 while batches wait in memory for the disk.",
            [(agent, bool(folder.trouble))],
        )
        page.counter(
            "agent_source_errors_total",
            "Reads of a source that failed or told of a problem.",
            ((agent | {"source": s.source.identity}, s.errors) for s in self._recorder.samplers),
        )
        return page.encode()
