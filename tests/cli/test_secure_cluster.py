"""A cluster with mutual TLS and tokens, in real processes."""

import gzip
import os
import re
import shutil
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from joulemesh_agent.config import AgentConfig
from joulemesh_agent.daemon import running_agent
from joulemesh_proto.clock import Clock
from peers.builders import wire
from peers.builders.keys import Keys
from peers.needs import free_port
from peers.servers.cluster import Cluster, joulemesh
from peers.servers.delivery import Scripted, collector, opened, until

SOURCE = {"type": "simulated", "interval_s": 0.1}


class SecureCluster(Cluster):
    def __init__(self, folder):
        super().__init__(folder)
        self.keys = Keys(folder / "keys", "--mutual-tls")

    def start_collector(self):
        super().start_collector("--credentials", self.keys.collector)

    def env(self):
        return super().env() | {"JOULEMESH_CREDENTIALS": str(self.keys.of("operator"))}


def test_refusals_and_rotations_cost_an_agent_no_reading(tmp_path, caplog):
    keys, source = Keys(tmp_path / "keys", "--mutual-tls"), Scripted()
    keys.run("allow", "n1", "--devices", "other")
    with (
        collector(tmp_path / "data", credentials=str(keys.collector), upkeep_s=3600) as address,
        opened(tmp_path / "data") as store,
    ):

        def flowing():
            def cursor():
                return sum(stream.cursor for stream in store.agent_streams("n1"))

            before = cursor()
            until(lambda: cursor() > before + 1, 60)

        config = AgentConfig(
            node="n1",
            collector=address,
            credentials=str(keys.of("n1")),
            spool_dir=str(tmp_path / "spool"),
            batch_s=0.05,
        )
        with running_agent(config, [source], Clock()) as recorder:
            until(lambda: "may not write the device 'n1'" in caplog.text, 60)
            keys.run("allow", "n1")
            flowing()
            for step in "rotate tokens", "rotate ca", "rotate certificates", "retire":
                keys.run(step)
                flowing()
            until(lambda: "it refused: the token is unknown or revoked" in caplog.text, 60)
            flowing()
            recorder.flush()
        [stream] = store.agent_streams("n1")
        stored = wire.series(store.batches(stream.key, *wire.EVER), store.layouts(stream.key))
        assert (stream.final, store.losses(stream.key)) == (True, [])
    watts = [value for _, value in stored["wall"]]
    assert watts == list(range(1, len(watts) + 1))
    # The agent may stop while it reads.
    assert len(watts) >= len(source.edges) - 1


@pytest.mark.slow
def test_a_run_spans_a_rotation_and_no_secret_shows_anywhere(tmp_path):
    with SecureCluster(tmp_path) as cluster:
        keys, said = cluster.keys, []
        first = Path(shutil.copytree(keys.folder, tmp_path / "first-keys"))
        agent = cluster.agent("n1", [SOURCE], credentials=str(keys.of("n1")), batch_s=0.2)
        cluster.await_readings("n1")
        assert "cryptography" not in Path(f"/proc/{agent.process.pid}/maps").read_text()
        steps = "rotate tokens", "rotate ca", "rotate certificates", "retire"
        script = "".join(f'"$0" -m joulemesh keys {step} "$1" && ' for step in steps) + "env"
        measured = "sh", "-c", script, sys.executable, keys.folder
        environment = cluster.env() | {"JOULEMESH_PROMETHEUS_TOKEN": "CANARY"}
        (keys.of("operator") / "token").chmod(0o644)
        done = joulemesh("run", "--name", "job", "--nodes", "n1", "--", *measured, env=environment)
        assert "other users can read the token" in done.stderr
        assert "JOULEMESH_COLLECTOR=" in done.stdout
        assert "GRPC_VERBOSITY" not in done.stdout
        assert ("OPENBLAS_NUM_THREADS" in done.stdout) == ("OPENBLAS_NUM_THREADS" in os.environ)
        report = cluster.json("report", "job", "--credentials", keys.of("viewer"))
        assert report["runs"][0]["complete"]
        assert report["runs"][0]["devices"][0]["coverage"] > 0.9
        cluster.call("export", "job", "--format", "bundle", "--out", tmp_path / "out")
        cluster.call("import", *(tmp_path / "out").iterdir())
        said += [done.stdout, done.stderr, str(report)]

        for option, words in [
            (["--credentials", keys.of("viewer")], "has the role viewer, which may not mark runs"),
            (["--credentials", first / "clients" / "operator"], "not from the CA given here"),
            (["--token-file", first / "clients" / "operator" / "token"], "unknown or revoked"),
        ]:
            refused = cluster.call("runs", "start", "x", "--nodes", "n1", *option, status=1)
            [line] = refused.stderr.splitlines()
            assert words in line
            said.append(line)

        canaries = {"CANARY"}
        for path in (*first.rglob("*"), *keys.folder.rglob("*")):
            text = path.read_text() if path.is_file() else ""
            canaries.update(re.findall(r"jm_[\w-]{43}", text))
            canaries.update(re.findall(r"BEGIN PRIVATE KEY-----\n.*\n(.*)", text))
        assert len(canaries) == 1 + 2 * (4 + 4 + 2)
        for daemon in agent, cluster.collector:
            said.append(Path(f"/proc/{daemon.process.pid}/cmdline").read_text())
        keys.run("revoke", "n1")
        agent.await_log("cannot read the credentials")
        assert (agent.stop(), cluster.collector.stop()) == (0, 0)

    for path in tmp_path.rglob("*"):
        if path.is_file() and not {first, keys.folder} & set(path.parents):
            said.append(unpacked(path).decode("latin-1"))
    assert [canary for canary in canaries if canary in "".join(said)] == []
    assert all(" joulemesh " in line for line in cluster.collector.log.read_text().splitlines())


@pytest.mark.slow
def test_run_starts_no_command_with_unreadable_credentials(tmp_path):
    options = "--collector", f"127.0.0.1:{free_port()}", "--credentials", tmp_path / "typo"
    done = joulemesh("run", *options, "--", "touch", tmp_path / "ran", status=2)
    assert "cannot read the credentials" in done.stderr
    assert not (tmp_path / "ran").exists()


def unpacked(path):
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    with suppress(gzip.BadGzipFile):
        return gzip.decompress(path.read_bytes())
    return path.read_bytes()
