"""An inference server's token counters, as rising totals of work for each model."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import ClassVar, NamedTuple

from joulemesh_agent.sources.prometheus.page import Page, Row
from joulemesh_agent.sources.prometheus.reader import Preset, Readings
from joulemesh_agent.sources.prometheus.tally import Tally
from joulemesh_proto.channels import UNSTATED, WORK, Channel
from joulemesh_proto.tokens import INPUT, MODEL, OUTPUT, PREFILLED, STAGE, Stage

_OF_WORKER = "dynamo_component_requests_total"
_MOST_MODELS = 32
_NAME_LENGTH = 100
_OTHER_MODELS = "other models"


class Count(NamedTuple):
    """One counter as the server has it."""

    unit: str
    row: Row
    made_s: float | None
    stage: Stage | None


class Tokens(Preset):
    server: ClassVar[str]
    finished: ClassVar[Mapping[str, str]] = {
        INPUT: "prompt_tokens_total",
        OUTPUT: "generation_tokens_total",
    }
    """By unit, the exact counter, which may wait for a request's end."""
    more: ClassVar[tuple[str, ...]] = ()
    """Regular expressions for the other metrics that it needs."""
    units_begin: ClassVar[str] = ""

    def __init__(self, source: str, device: str) -> None:
        super().__init__(source, device)
        stems = (name.replace("_total", "_(?:total|created)") for name in self.finished.values())
        self.names = (*(self.prefix + name for name in (*stems, *self.more)), _OF_WORKER)
        self.stage: Stage | None = None
        """As the user states it."""
        self._tallies = {(u, going): Tally() for u in self.finished for going in (0, 1)}
        self._sums: Counter[tuple[str, str, int]] = Counter()
        """By model, unit, and whether it is of the counters that go on during a request."""
        self._stages: dict[str, Stage | None] = {}
        """Of each model, in the order in which they came."""
        self._shown: set[tuple[int, str]] = set()
        """By the model's place and the unit."""

    def rows(self, page: Page, name: str) -> list[Row]:
        # Some versions and proxies write the colon as an underscore.
        named = (page.get(f"{self.server}{mark}{name}", ()) for mark in "_:")
        return list({row.key: row for rows in named for row in rows}.values())

    def ongoing(self, page: Page) -> Iterator[tuple[str, Row]]:
        """By unit, the counters that rise during a request. They may miss its first token."""
        return iter(())

    def stage_of(self, page: Page) -> Stage | None:
        """That of all the page's rows. Dynamo names it in its workers' components."""
        return next(filter(None, map(_stage, page.get(_OF_WORKER, ()))), None)

    def counters(self, page: Page) -> Iterator[Count]:
        """The exact ones that count, each under the unit of its work."""
        for count in self._finished(page):
            if unit := self._unit(count):
                yield count._replace(unit=unit)

    def read(self, page: Page) -> Readings:
        stage = self.stage or self.stage_of(page)
        ongoing = [Count(unit, row, None, _stage(row) or stage) for unit, row in self.ongoing(page)]
        counts = list(self._finished(page)), ongoing
        if any(c.row.value is None or c.row.value < 0 for each in counts for c in each):
            self.problems.append(f"a token counter of {self.server} is not a count")
            yield from ((channel, None) for channel, _ in self._totals())
            return
        for going, each in enumerate(counts):
            self._add(going, each)
        yield from self._totals()

    def _finished(self, page: Page) -> Iterator[Count]:
        stage = self.stage or self.stage_of(page)
        for unit, name in self.finished.items():
            made = self.rows(page, name.replace("_total", "_created")) if "_total" in name else ()
            made_s = {row.key: row.value for row in made}
            for row in self.rows(page, name):
                yield Count(unit, row, made_s.get(row.key), _stage(row) or stage)

    def _unit(self, count: Count) -> str | None:
        """A prefill server's one token of output is counted again where the rest is decoded."""
        if count.stage == "prefill":
            return PREFILLED if count.unit == INPUT else None
        return self.units_begin + count.unit

    def _add(self, going: int, counts: list[Count]) -> None:
        # A counter with a new time of creation is a new counter.
        keyed: dict[str, dict[Hashable, Count]] = {
            unit: {(c.row.key, c.made_s): c for c in counts if c.unit == unit}
            for unit in self.finished
        }
        # After a restart, one counter of a label set may already have passed its old value.
        fallen = {
            key
            for unit, each in keyed.items()
            for key, count in each.items()
            if self._tallies[unit, going].fell(key, count.row.value or 0.0)
        }
        for unit, each in keyed.items():
            tally = self._tallies[unit, going]
            for key in fallen:
                tally.restart(key)
            rises = tally.rises({key: count.row.value or 0.0 for key, count in each.items()})
            for key, count in each.items():
                model = self._model(count.row)
                stage = self._stages.get(model)
                self._stages[model] = stage if stage == "prefill" else count.stage or stage
                if counted := self._unit(count):
                    self._sums[model, counted, going] += round(rises[key])

    def _model(self, row: Row) -> str:
        name = (row.labels.get("model_name") or row.labels.get("model", ""))[:_NAME_LENGTH]
        return name if name in self._stages or len(self._stages) < _MOST_MODELS else _OTHER_MODELS

    def _totals(self) -> Iterator[tuple[Channel, float]]:
        """The first model has the plain channels, which are there before its first request."""
        for place, model in enumerate(self._stages or [""]):
            stage = self._stages.get(model)
            units = [self.units_begin + unit for unit in self.finished]
            for unit in units + [PREFILLED] * (stage == "prefill"):
                # Both count the same tokens: one sooner, and the other without missing any.
                total = max(self._sums[model, unit, 0], self._sums[model, unit, 1])
                # A channel that begins later must do so at 0, or its first rise would be lost.
                total = total if (place, unit) in self._shown else 0
                self._shown.add((place, unit))
                labels = (MODEL, model), (STAGE, stage or ""), ("unit", unit)
                channel = self.channel(
                    f"{self.server}.{unit}" + f"[{model}]" * bool(place),
                    quantity=WORK,
                    kind="counter",
                    boundary=UNSTATED,
                    resolution=1,
                    labels=tuple(label for label in labels if label[1]),
                )
                yield channel, total


def _stage(row: Row) -> Stage | None:
    """SGLang's own label, or the one that Dynamo adds. An encoder's prompts too are counted again."""
    named = f"{row.labels.get('engine_type')} {row.labels.get('dynamo_component')}".lower()
    if "prefill" in named or "encode" in named:
        return "prefill"
    return "decode" if "decode" in named else None
