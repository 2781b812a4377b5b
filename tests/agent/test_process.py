"""The agent and the collector as processes: what they load, what they log and how they end."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

from peers.needs import free_port
from peers.servers.delivery import opened, until

LISTING_MODULES = """
import atexit, sys
from joulemesh.main import main
atexit.register(lambda: print(*{name.partition(".")[0] for name in sys.modules}))
main()
"""


@contextmanager
def running(*arguments):
    command = [sys.executable, "-c", LISTING_MODULES, *map(str, arguments)]
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def stop(process, number):
    process.send_signal(number)
    modules, log = process.communicate(timeout=30)
    assert process.returncode == 0
    return set(modules.split()), log.splitlines()


def test_both_end_cleanly_with_plain_logs_and_the_agent_stays_light(tmp_path):
    address, data = f"127.0.0.1:{free_port()}", tmp_path / "data"
    (config := tmp_path / "agent.toml").write_text(f"""
        node = "n1"
        collector = "{address}"
        spool_dir = "{tmp_path}/spool"
        source = [{{type = "simulated", gpus = 2}}, {{type = "disk"}}]
    """)
    with (
        running("collector", "--data-dir", data, "--listen", address) as collector,
        running("agent", "--config", config) as agent,
        opened(data) as store,
    ):
        until(lambda: store.device_streams(["n1"]))
        _, collector_log = stop(collector, signal.SIGINT)
        modules, agent_log = stop(agent, signal.SIGTERM)
    assert "grpc" in modules
    assert not modules & {"numpy", "rich", "pydantic", "uvloop", "zlib_ng"}
    for log in collector_log, agent_log:
        assert log[-1].endswith("stopped")
        assert not [line for line in log if re.search(r"Traceback|\.cc:\d+|absl", line)]
    assert len(collector_log) == 2
