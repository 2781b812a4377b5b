"""The token counters of this node's labelled pods, each under its pod's uid."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

from joulemesh_agent.sources.base import Sample, Source, SourceConfig, SourceError
from joulemesh_agent.sources.http import Connection, HttpConfig, Origin, Response
from joulemesh_agent.sources.local_log import log_only
from joulemesh_agent.sources.prometheus.page import Picker
from joulemesh_agent.sources.prometheus.servers import SERVERS
from joulemesh_proto import transport
from joulemesh_proto.channels import UNSTATED, WORK, Channel
from joulemesh_proto.errors import InputError
from joulemesh_proto.kubernetes import PATH_ANNOTATION, POD_UID, PORT_ANNOTATION
from joulemesh_proto.kubernetes.api import ACCOUNT, Api, Namespace
from joulemesh_proto.kubernetes.pod import Pod
from joulemesh_proto.kubernetes.watch import PodWatch

_PATH = "/metrics"
_AT_ONCE = 32
_YOUNG_S = 3.0
_STOPPING_S = 5.0
"""A server that has exited refuses connections for a moment before the kubelet tells the API."""
_MOST_COUNTERS = 128
"""Of one pod, so that no pod can fill the node's layout."""


class PodsConfig(SourceConfig, kw_only=True, frozen=True):
    api: str | None = None
    token_file: str = f"{ACCOUNT}/token"
    ca_file: str = f"{ACCOUNT}/ca.crt"
    namespaces: tuple[Namespace, ...] = ()


class PodsSource(Source[PodsConfig]):
    Config = PodsConfig

    def __init__(self, config: PodsConfig, node: str) -> None:
        super().__init__(config, node)
        self._api = Api(config.api, config.token_file, config.ca_file)
        self._watch: PodWatch | None = None
        self._threads = ThreadPoolExecutor(_AT_ONCE, "scrape")
        self._servers: dict[str, _Server] = {}
        self._count = Channel(
            device=self.device,
            name=f"{self.name}/scraped",
            quantity="count",
            kind="instant",
            boundary=UNSTATED,
            resolution=1,
        )

    def read(self, *, edge: bool) -> Sample:
        if self._watch is None:
            self._watch = PodWatch(self._api, self.config.namespaces, self.device)
            self._watch.await_list(self.config.timeout_s / 2)
        if not self._watch.listed:
            raise SourceError(_unlisted(self._watch))
        pods = {
            uid: seen.pod
            for uid, seen in sorted(self._watch.pods().items())
            if seen.ended_s is None and PORT_ANNOTATION in seen.pod.metadata.annotations
        }
        doubles = _take_doubles(pods)
        for uid in self._servers.keys() - pods.keys():
            self._servers.pop(uid).close()
        for uid in pods.keys() - self._servers.keys():
            self._servers[uid] = _Server(self.name, self.device, self.config.timeout_s / 2)
        failures = list(self._threads.map(lambda uid: self._servers[uid].scrape(pods[uid]), pods))
        problem = "; ".join(filter(None, [_unlisted(self._watch), *failures, *doubles]))
        if failures and all(failures):
            raise SourceError(problem)
        self.problem = problem
        sample: dict[Channel, float | None] = {self._count: failures.count("")}
        for uid in pods:
            sample |= self._servers[uid].totals
        return sample

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()
        self._threads.shutdown(wait=False)
        for server in self._servers.values():
            server.close()


def _unlisted(watch: PodWatch) -> str:
    said = watch.problem
    return said and (
        f"the Kubernetes API does not list the pods ({log_only('Kubernetes', said)}); check that it"
        " is reached, and that the service account may list and watch them"
    )


def _take_doubles(pods: dict[str, Pod]) -> list[str]:
    """Leaves a page to its oldest pod: on the host's network, several may point to one server."""
    owners: dict[tuple[str, int, str], Pod] = {}
    problems = []
    for uid, pod in sorted(pods.items(), key=lambda item: (item[1].created_s, item[1].name)):
        notes = pod.metadata.annotations
        if (port := pod.port(notes[PORT_ANNOTATION])) and pod.status.pod_ip:
            page = pod.status.pod_ip, port, notes.get(PATH_ANNOTATION, _PATH)
            if (owner := owners.setdefault(page, pod)) is not pod:
                del pods[uid]
                problems.append(
                    f"the pod {pod.name} has the address and port of {owner.name}, for which alone"
                    " their tokens count"
                )
    return problems


class _Server:
    """One pod. Its counters are kept as it gives them, so they bridge a restart of the agent."""

    def __init__(self, source: str, device: str, timeout_s: float) -> None:
        self.totals: dict[Channel, float | None] = {}
        self._source, self._device, self._timeout_s = source, device, timeout_s
        self._presets = [preset(source, device) for preset in SERVERS]
        self._picker = Picker(name for preset in self._presets for name in preset.names)
        self._connection: Connection | None = None
        self._since_s = time.time()
        self._refused_s: float | None = None
        self._from_zero = False
        """It was seen before any counter that it has not shown yet began to count."""

    def scrape(self, pod: Pod) -> str:
        """What went wrong, unless the pod is starting or stopping."""
        known, self.totals = self.totals, dict.fromkeys(self.totals)
        try:
            counters = self._counters(pod, self._fetch(pod))
        except SourceError as error:
            # An older pod that is not ready may be a busy one, with days of tokens.
            young = pod.started_s is None or pod.started_s > self._since_s - _YOUNG_S
            self._from_zero |= young and not pod.ready
            stopping = pod.metadata.deletion_timestamp or (known and self._just_closed(error))
            serving = pod.ready and not stopping
            return f"the tokens of the pod {pod.name} are not read: {error}" if serving else ""
        # A counter is made by its first request, whose tokens would be lost without a 0 before them.
        self.totals = {}
        for channel, (value, made_s) in counters.items():
            new = self._from_zero and channel not in known and (made_s or 1e18) >= self._since_s
            self.totals[channel] = 0.0 if new else value
        # One that is missing from a page and comes back must not start from 0 again.
        for channel in list(known)[: _MOST_COUNTERS - len(counters)]:
            self.totals.setdefault(channel, None)
        self.totals = dict(sorted(self.totals.items(), key=lambda item: item[0].name))
        self._from_zero, self._refused_s = True, None
        return ""

    def _just_closed(self, error: SourceError) -> bool:
        if not isinstance(error.__context__, ConnectionError):
            return False
        self._refused_s = self._refused_s or time.monotonic()
        return time.monotonic() - self._refused_s < _STOPPING_S

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _fetch(self, pod: Pod) -> Response:
        notes = pod.metadata.annotations
        if (port := pod.port(notes[PORT_ANNOTATION])) is None:
            raise SourceError(f"{PORT_ANNOTATION} must be a port's number or name")
        if not pod.status.pod_ip:
            raise SourceError("it has no address")
        url = f"http://{transport.join_address(pod.status.pod_ip, port)}"
        if self._connection is None or self._connection.origin != Origin.of(url):
            self.close()
            config = HttpConfig(url=url, timeout_s=self._timeout_s)
            try:
                self._connection = Connection(config, credentials="none", max_bytes=16 << 20)
            except InputError as error:
                raise SourceError(str(error)) from None
        target = self._connection.origin.target(notes.get(PATH_ANNOTATION, _PATH))
        if target is None:
            raise SourceError(f"{PATH_ANNOTATION} must be a path on the pod itself")
        response = self._connection.request("GET", target, {"Accept": "text/plain"})
        if response.status != 200:
            raise SourceError(f"{url} answers with status {response.status}")
        if response.cut_short:
            raise SourceError(f"{url} gave a page that is cut short")
        return response

    def _counters(self, pod: Pod, response: Response) -> dict[Channel, tuple[float, float | None]]:
        """Each with its value, and when it was made."""
        presets = [preset for preset in self._presets if preset.recognizes(response.body)]
        if not presets:
            raise SourceError("its page is none of vLLM, SGLang, TensorRT-LLM or Dynamo")
        page, uid = self._picker.pick(response.body, response.now_s()), pod.metadata.uid
        counters = {}
        for unit, row, made_s, _ in (each for preset in presets for each in preset.counters(page)):
            if row.value is None or not 0 <= row.value < 1 << 62:
                raise SourceError("a token counter is not a count")
            which = hashlib.sha256(repr((uid, row.key, made_s)).encode()).hexdigest()[:12]
            channel = Channel(
                device=self._device,
                name=f"{self._source}/{pod.name}/{which}.{unit}",
                quantity=WORK,
                kind="counter",
                boundary=UNSTATED,
                resolution=1,
                labels=((POD_UID, uid), ("unit", unit)),
            )
            counters[channel] = row.value, made_s
        if len(counters) > _MOST_COUNTERS:
            raise SourceError(f"it has more than {_MOST_COUNTERS} token counters")
        return counters
