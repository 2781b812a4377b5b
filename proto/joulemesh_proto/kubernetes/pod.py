"""The fields of a pod that are read, and what they say of its life."""

import re
from datetime import datetime

import msgspec

from joulemesh_proto.kubernetes import GPU_RESOURCES, RUN_LABEL

_CPUS = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)(m?)", re.ASCII)


class _Fields(msgspec.Struct, rename="camel", kw_only=True):
    pass


class Owner(_Fields):
    kind: str = ""
    name: str = ""
    controller: bool = False
    uid: str = ""


class Metadata(_Fields):
    uid: str = ""
    name: str = ""
    namespace: str = ""
    resource_version: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    annotations: dict[str, str] = msgspec.field(default_factory=dict)
    owner_references: tuple[Owner, ...] = ()


class _Resources(_Fields):
    limits: dict[str, str] = msgspec.field(default_factory=dict)
    requests: dict[str, str] = msgspec.field(default_factory=dict)


class _Port(_Fields):
    name: str = ""
    container_port: int = 0


class _Container(_Fields):
    resources: _Resources = msgspec.field(default_factory=_Resources)
    ports: tuple[_Port, ...] = ()


class _Spec(_Fields):
    node_name: str = ""
    containers: tuple[_Container, ...] = ()
    resource_claims: tuple[_Fields, ...] = ()


class _Terminated(_Fields):
    finished_at: datetime | None = None


class _State(_Fields):
    running: _Fields | None = None
    terminated: _Terminated | None = None


class _ContainerStatus(_Fields):
    ready: bool = False
    restart_count: int = 0
    state: _State = msgspec.field(default_factory=_State)
    last_state: _State = msgspec.field(default_factory=_State)

    @property
    def ran(self) -> bool:
        state = self.state
        return any(
            (state.running, state.terminated, self.last_state.terminated, self.restart_count)
        )


class _Status(_Fields):
    phase: str = ""
    start_time: datetime | None = None
    pod_ip: str = msgspec.field(name="podIP", default="")
    container_statuses: tuple[_ContainerStatus, ...] = ()
    init_container_statuses: tuple[_ContainerStatus, ...] = ()


class Pod(_Fields):
    metadata: Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def name(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def run(self) -> str:
        return self.metadata.labels.get(RUN_LABEL, "")

    @property
    def job(self) -> str:
        """The uid of the Job that would replace it if it failed."""
        return next((o.uid for o in self.metadata.owner_references if o.kind == "Job"), "")

    @property
    def owner(self) -> str:
        """As KIND/NAME. A Deployment's ReplicaSet stands for the Deployment."""
        owners = sorted(self.metadata.owner_references, key=lambda each: not each.controller)
        if not owners:
            return ""
        kind, name = owners[0].kind, owners[0].name
        revision = self.metadata.labels.get("pod-template-hash")
        if kind == "ReplicaSet" and revision and name.endswith(f"-{revision}"):
            return f"Deployment/{name.removesuffix(f'-{revision}')}"
        return f"{kind}/{name}"

    @property
    def cpus(self) -> float:
        """What its containers request. The API server writes each as 2 or as 1500m."""
        asked = (each.resources.requests.get("cpu", "") for each in self.spec.containers)
        amounts = filter(None, map(_CPUS.fullmatch, asked))
        return sum(float(each[1]) / (1000 if each[2] else 1) for each in amounts)

    @property
    def over(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def ready(self) -> bool:
        statuses = self.status.container_statuses
        return bool(statuses) and all(each.ready for each in statuses)

    @property
    def wants_gpus(self) -> bool:
        """A claim does not say what it is for, so any claim may be for a GPU."""
        return bool(self.spec.resource_claims) or any(
            name.startswith(GPU_RESOURCES) and amount != "0"
            for container in self.spec.containers
            for name, amount in container.resources.limits.items()
        )

    @property
    def created_s(self) -> float:
        created = self.metadata.creation_timestamp
        return created.timestamp() if created else 0.0

    @property
    def started_s(self) -> float | None:
        """When its node took it, on that node's clock. None while it waits, or if it was refused."""
        status = self.status
        refused = self.over and not (status.container_statuses or status.init_container_statuses)
        taken = self.spec.node_name and not refused
        return status.start_time.timestamp() if status.start_time and taken else None

    @property
    def finished_s(self) -> float | None:
        """Of a pod that is over: when its last container ended, on its node's clock."""
        statuses = self.status.container_statuses + self.status.init_container_statuses
        ends = [_ended_s(each) for each in statuses if each.ran]
        # A lost container has no time, or that of 1970. Those of a deleted node stay "running".
        return max(ends) if self.over and ends and all(ends) else None

    def port(self, number_or_name: str) -> int | None:
        named = {port.name: port.container_port for c in self.spec.containers for port in c.ports}
        numeric = number_or_name.isascii() and number_or_name.isdigit() and len(number_or_name) < 6
        port = int(number_or_name) if numeric else named.get(number_or_name or "?", 0)
        return port if 0 < port < 1 << 16 else None


def _ended_s(status: _ContainerStatus) -> float:
    finished = status.state.terminated and status.state.terminated.finished_at
    return max(0.0, finished.timestamp()) if finished else 0.0
