"""Readings from a page in Prometheus' text format, by an exporter's preset or as the user says."""

import re
from urllib.parse import urlsplit

from joulemesh_agent.sources.base import Roles, Sample, Source, SourceError
from joulemesh_agent.sources.declared import clash
from joulemesh_agent.sources.freshness import STALE
from joulemesh_agent.sources.http import Connection, HttpConfig, Response
from joulemesh_agent.sources.prometheus.custom import Custom, Metric
from joulemesh_agent.sources.prometheus.dcgm import DcgmExporter
from joulemesh_agent.sources.prometheus.ipmi_exporter import IpmiExporter
from joulemesh_agent.sources.prometheus.node_exporter import NodeExporter
from joulemesh_agent.sources.prometheus.page import Page, Picker
from joulemesh_agent.sources.prometheus.reader import Preset, Reader
from joulemesh_agent.sources.prometheus.servers import SERVERS, Sglang, TensorRtLlm, Vllm
from joulemesh_agent.sources.prometheus.tokens import Tokens
from joulemesh_proto import gpu_lists, settings
from joulemesh_proto.channels import Channel, Role
from joulemesh_proto.errors import InputError
from joulemesh_proto.tokens import Stage

PRESETS: dict[str, tuple[type[Preset], ...]] = {
    "node-exporter": (NodeExporter,),
    "ipmi-exporter": (IpmiExporter,),
    "dcgm-exporter": (DcgmExporter,),
    "vllm": (Vllm,),
    "sglang": (Sglang,),
    "tensorrt-llm": (TensorRtLlm,),
    "dynamo": SERVERS,
}
"""Of several, those are used that fit the page."""
_MAX_BYTES = 16 << 20
_LOGIN_KEYS = "token_file, or username and password_file"
# Prometheus adds the first to what it federates, and dcgm-exporter one of the others.
_HOST_LABELS = ("instance", "Hostname", "hostname")


class PrometheusConfig(HttpConfig, kw_only=True, frozen=True):
    preset: str | None = None
    """Default: those that fit the page, unless there are `metrics`."""
    metrics: tuple[Metric, ...] = ()
    roles: Roles = {}  # noqa: RUF012
    """For the devices of `metrics` whose role is not the source's own."""
    gpus: gpu_lists.Stated = None
    stage: Stage | None = None
    """Of a server that only prefills or only decodes, and does not tell."""
    token_file: str | None = None
    token_env: str | None = None


class PrometheusSource(Source[PrometheusConfig]):
    Config = PrometheusConfig

    def __init__(self, config: PrometheusConfig, node: str) -> None:
        super().__init__(config, node)
        self.gpus = gpu_lists.of_source(config.gpus)
        self._connection = Connection(config, credentials=_LOGIN_KEYS, max_bytes=_MAX_BYTES)
        origin, url = self._connection.origin, urlsplit(config.url)
        self._choices = _choices(config)
        usual = self._choices[0].path if len(self._choices) == 1 else Preset.path
        path = url.path if url.path.strip("/") else usual
        # Messages name only this, since a path or a query may hold a key.
        self._origin = str(origin)
        self._target = origin.target(f"{origin}{path}?{url.query}") or path
        self._headers = _headers(config)
        self._customs = [self._custom(n, metric) for n, metric in enumerate(config.metrics, 1)]
        self.promised = [c for each in self._customs for c in each.promised if c.meters_energy]
        if twice := clash(self.promised):
            raise InputError(f"metrics: {twice}")
        self._adopt(self._choices if len(self._choices) == 1 else [])
        own = [self.device] if config.preset or not config.metrics else []
        own += [it.device or self.device for it in config.metrics if not it.device_label]
        self.devices = self._with_roles(own)

    def read(self, *, edge: bool) -> Sample:
        response = self._fetch()
        try:
            sample = self._interpret(response.body, response.now_s())
        except SourceError as error:
            raise SourceError(f"{self._origin}: {error}") from None
        self.devices = self._with_roles([*self.devices, *(c.device for c in sample)])
        return sample

    def close(self) -> None:
        self._connection.close()

    def _with_roles(self, devices: list[str]) -> dict[str, Role]:
        return {device: self.config.roles.get(device, self.config.role) for device in devices}

    def _custom(self, number: int, metric: Metric) -> Custom:
        if metric in self.config.metrics[: number - 1]:
            raise InputError(f"metrics {number} repeats an earlier one, so it would count twice")
        try:
            return Custom(self.name, self.device, metric)
        except InputError as error:
            raise InputError(f"metrics {number} ({metric.name}): {error}") from None

    def _adopt(self, presets: list[type[Preset]]) -> None:
        self._presets = [preset(self.name, self.device) for preset in presets]
        for preset in self._presets:
            if isinstance(preset, Tokens):
                preset.stage = self.config.stage
        self._readers: list[Reader] = [*self._presets, *self._customs]
        self._picker = Picker(name for reader in self._readers for name in reader.names)

    def _fetch(self) -> Response:
        response = self._connection.request("GET", self._target, self._headers)
        status = response.status
        if status in (401, 403):
            try:
                # Tokens, such as those of Kubernetes, are replaced while the agent runs.
                self._headers = _headers(self.config)
            except InputError as error:
                raise SourceError(str(error)) from None
            raise SourceError(f"{self._origin} refuses the scrape ({status}); check {_LOGIN_KEYS}")
        if status != 200:
            raise SourceError(f"{self._origin} answers with status {status}; check url")
        if response.cut_short:
            raise SourceError(f"{self._origin} gave a page that is cut short")
        return response

    def _interpret(self, body: bytes, now_s: float) -> Sample:
        if self._choices and not self._presets:
            self._adopt([preset for preset in self._choices if preset.recognizes(body)])
        if self.config.preset and not self._presets:
            raise SourceError(f"the page has nothing to read: {self._choices[-1].advice}")
        if not self._readers:
            raise SourceError(
                f"this is no page of {', '.join(PRESETS)}; check url, or say what to read with metrics"
            )
        page = self._picker.pick(body, now_s)
        if self._presets:
            _check_one_host(page)
        sample: dict[Channel, float | None] = {}
        problems = [f"{name} is no reading: {STALE}" for name in self._picker.stale[:1]]
        for reader in self._readers:
            reader.problems = []
            # Another service's page must not pass as one on which nothing has been counted yet.
            if isinstance(reader, Preset) and not reader.recognizes(body):
                reader.problems.append(f"the page has nothing to read: {reader.advice}")
            else:
                sample.update(reader.read(page))
            problems += reader.problems
        problem = "; ".join(dict.fromkeys(problems))
        if not sample:
            advice = "; ".join(preset.advice for preset in self._presets)
            raise SourceError(problem or f"the page has nothing to read: {advice}")
        if self._customs and (twice := clash(c for c in sample if c.meter == self.name)):
            raise SourceError(twice)
        self.problem = problem and f"{self._origin}: {problem}"
        return sample


def _choices(config: PrometheusConfig) -> list[type[Preset]]:
    if config.preset is None:
        every = dict.fromkeys(preset for each in PRESETS.values() for preset in each)
        return [] if config.metrics else list(every)
    key = config.preset.lower().replace("_", "-").replace("trtllm", "tensorrt-llm")
    if key not in PRESETS:
        raise InputError(f"unknown preset {config.preset!r}; {settings.suggest(key, [*PRESETS])}")
    return list(PRESETS[key])


def _check_one_host(page: Page) -> None:
    for label in _HOST_LABELS:
        for rows in page.values():
            hosts = sorted({row.labels[label] for row in rows if label in row.labels})
            if len(hosts) > 1:
                raise SourceError(
                    f"the page mixes hosts ({hosts[0]}, {hosts[1]}); scrape each exporter itself, "
                    "or use metrics with device_label"
                )


def _headers(config: PrometheusConfig) -> dict[str, str]:
    headers = {"Accept": "text/plain;version=0.0.4"}
    token = settings.read_secret("token", config.token_file, config.token_env)
    if token is not None and (config.username or config.password_file or config.password_env):
        raise InputError("a token and a username exclude each other; keep one")
    if (password := config.read_password()) is not None:
        return headers | config.basic_auth(password)
    if token is not None:
        if not re.fullmatch(r"[!-~]+", token.strip()):
            raise InputError("the token must be one word of ASCII characters")
        headers["Authorization"] = f"Bearer {token.strip()}"
    return headers
