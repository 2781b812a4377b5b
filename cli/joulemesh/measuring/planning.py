"""Chooses how a run is measured, alike for `joulemesh run` and the Python API."""

import os
import time
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from joulemesh.backend import Place
from joulemesh.measuring import gpu_choice
from joulemesh.measuring.embedded import Embedded
from joulemesh.measuring.measurement import Measurement
from joulemesh.measuring.on_cluster import OnCluster
from joulemesh.options import common
from joulemesh.options.declaring import option
from joulemesh.slurm import allocation, job
from joulemesh.terminal.output import say
from joulemesh_agent.config import AgentConfig, load_config
from joulemesh_collector.model.marks import check_mark, put_facts
from joulemesh_collector.model.run import Facts
from joulemesh_collector.model.system_names import refuse_slips
from joulemesh_proto import collectors, nodeset, transport
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import marks_pb2


@dataclass(frozen=True)
class Setup:
    labels: dict[str, str] = common.label
    config: Path | None = common.config
    gpus: str | None = option("LIST", "Its own GPUs; by default those of CUDA, ROCm or Slurm.")
    nodes: str | None = option(
        "SET", "With --collector, its devices; by default, the Slurm job's or this host."
    )
    stated: common.Stated = common.stated
    place: Place = common.place

    @cached_property
    def settings(self) -> AgentConfig:
        return load_config(self.config)

    @cached_property
    def agent_of(self) -> dict[str, str]:
        return job.agents(self.settings.node) if self.place.collector else {}

    @property
    def agent_here(self) -> str:
        """Where agents go by Slurm's names, this host's name may be none of them."""
        return self.agent_of.get(os.environ.get("SLURMD_NODENAME", ""), self.settings.node)

    def check(self) -> list[str] | None:
        """Returns the GPUs that are named."""
        if self.nodes and not self.place.collector:
            raise InputError(
                "--nodes needs --collector: alone, `run` reads only this machine's sources"
            )
        return None if self.gpus is None else gpu_choice.parse_gpus(self.gpus)

    def plan(self, name: str, run_id: str, *, shared: bool) -> Measurement:
        place, settings, nodes, agent_of = self.place, self.settings, self.nodes, self.agent_of
        own, for_cluster = self.check(), bool(place.collector)
        of_job = list(dict.fromkeys(agent_of.values()))
        devices = nodeset.expand(nodes) if nodes else of_job or [settings.node]
        here = devices == [self.agent_here]
        opened = marks_pb2.RunOpened(
            name=name,
            labels=allocation.labels() | self.labels,
            gpus=job.gpus(agent_of, for_cluster=for_cluster, here=here)
            if own is None
            else gpu_choice.in_stated_order(own),
            system_json=self.stated.system.for_run(time.time_ns()).to_json(),
        )
        measurement: Measurement
        if place.collector:
            opened.devices.extend(devices)
            opened.cpus.update({} if nodes else job.cpus(agent_of))
            # A mistyped path is bad usage, and must not leave a long job unmeasured.
            secrets = place.credentials.read()
            for address in collectors.split(place.collector):
                transport.check_safe(address, secrets)
            measurement = OnCluster(opened, settings.node, place, run_id, shared=shared)
        else:
            if finding := job.one_node_only():
                put_facts(opened, Facts(findings=(finding,)))
                if job.speaks_for_all():
                    say(f"warning: {finding.message}")
            measurement = Embedded(opened, settings, self.config, place.folder)
        if own is None and here:
            measurement.ranks_gpus = partial(gpu_choice.of_other_rank, for_cluster=for_cluster)
        elif own is None and shared and len(of_job) > 1 and not nodes:
            measurement.ranks_gpus = job.StepGpus(self.agent_here).add
            if told := measurement.ranks_gpus(gpu_choice.variables()):
                measurement.sender.add([marks_pb2.Mark(more_gpus=marks_pb2.MoreGpus(gpus=told))])
        refuse_slips(self.stated.system, opened.devices)
        check_mark(marks_pb2.Mark(run_id="new", opened=opened))
        return measurement
