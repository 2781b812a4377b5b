"""A scripted sensor and a real collector on a thread, for the two ends of the delivery path."""

import asyncio
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager

import uvloop

from joulemesh_agent.sources.base import Source, SourceConfig
from joulemesh_collector.service.config import CollectorConfig
from joulemesh_collector.service.server import running_collector
from joulemesh_collector.store import open_store
from joulemesh_proto.channels import Channel


def until(condition, timeout_s=20):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


def channel(name="wall", **fields):
    usual = {"device": "n1", "quantity": "power", "kind": "instant", "boundary": "wall"}
    return Channel(name=name, **usual | {"resolution": 1} | fields)


class Scripted(Source):
    """Its nth read gives `script(n)`; by default n watts, so that a lost or doubled one shows."""

    def __init__(self, script=None, name="wall", **settings):
        super().__init__(SourceConfig(type=name, **{"interval_s": 0.01} | settings), "n1")
        self.script = script or (lambda count: {channel(name): count})
        self.edges = []
        self.closed = False

    def read(self, *, edge):
        self.edges.append(edge)
        return self.script(len(self.edges))

    def close(self):
        self.closed = True


@contextmanager
def collector(data_dir, listen="127.0.0.1:0", **settings):
    """Gives the address."""
    started, stop = Future(), Future()

    async def serve():
        try:
            config = CollectorConfig(listen=listen, **settings)
            async with running_collector(config, data_dir) as address:
                started.set_result(address)
                await asyncio.wrap_future(stop)
        except Exception as error:
            started.set_exception(error)

    thread = threading.Thread(target=uvloop.run, args=[serve()], daemon=True)
    thread.start()
    try:
        yield started.result(20)
    finally:
        stop.set_result(None)
        thread.join(20)
        assert not thread.is_alive(), "the collector does not stop"


def opened(data_dir):
    return closing(open_store(data_dir))
