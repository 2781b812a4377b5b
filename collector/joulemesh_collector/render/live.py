"""The live state in a terminal."""

from collections.abc import Sequence
from datetime import UTC, datetime

from rich.console import Group, RenderableType
from rich.text import Text

from joulemesh_collector.model.live import (
    AgentState,
    Amounts,
    ClusterState,
    History,
    Live,
    RunState,
    Total,
)
from joulemesh_collector.render import units
from joulemesh_collector.render.tables import Table
from joulemesh_collector.render.terminal import table, text

_MISSING = {"agent_down": "agent down", "no_reading": "no reading", "no_agent": "read by no agent"}
_BLOCKS, _PLAIN_BLOCKS = " ▁▂▃▄▅▆▇█", " ..--==##"
_AXIS_WIDTH, _ROWS = 10, 4
_LONGEST_SET = 100
_LONGEST_PROBLEM = 200
_UNCERTAIN_CLOCK_S = 0.1
_STALE_S = 30.0
_NOTABLE = 1e-4
"""A smaller share would not show in the figure's digits."""
_FIXED_LINES = 17
"""What the heading, the chart and the tables' own headings take of a screen."""


def sections(
    live: Live, *, width: int, height: int | None = None, since_s: float = 0.0, plain: bool = False
) -> list[RenderableType]:
    """`since_s` have passed since it was fetched. With a `height`, long tables are cut to it."""
    if (cluster := live.cluster) is None:
        return [text(live.problem or "The collector is working the state out.", "yellow")]
    age_s = (live.age_s or 0.0) + since_s
    power = _power(cluster.total, age_s)
    power += (text(f"Not shown: {error}", "red") for error in cluster.errors)
    if age_s > _STALE_S:
        power.insert(0, text(f"All of this is {_age(age_s)} old.", "bold yellow"))
    runs = [run for run in reversed(cluster.runs) if run.open]
    room = None if height is None else max(2, height - _FIXED_LINES - len(power))
    most_runs = None if room is None else min(len(runs), max(room // 2, room - len(cluster.agents)))
    most_agents = None if room is None else room - (most_runs or 0)
    chart = [_chart(cluster.history, width, plain)] if cluster.history else []
    return [
        Group(*power),
        *chart,
        _runs(runs, cluster, age_s, most_runs),
        _agents(cluster.agents, age_s, most_agents),
    ]


def _age(seconds: float) -> str:
    return f"{max(0.0, seconds):.0f} s" if seconds < 120 else units.duration(seconds)


def _brief(words: str, longest: int = _LONGEST_SET) -> str:
    return words if len(words) <= longest else words[:longest] + "..."


def _power(total: Total, age_s: float) -> list[Text]:
    if total.power_w is None:
        why = "no device has a recent reading" if total.known_devices else "no agent has delivered"
        lines = [text(f"Power is unknown: {why}.", "bold yellow")]
    else:
        name = "Cluster power" if total.boundary == "system" else "Metered power (partial)"
        held = f"{total.devices:,} of {total.known_devices:,} devices"
        lines = [
            text(f"{name}  {units.si(total.power_w, 'W')}", "bold")
            + text("  SIMULATED" * total.simulated, "not dim bold magenta")
            + text(f"  {held}, {_age(age_s + (total.age_s or 0))} ago", "not bold")
        ]
    if len(total.by_role_w) > 1:
        roles = (f"{role} {units.si(watts, 'W')}" for role, watts in total.by_role_w.items())
        lines.append(text("  " + ", ".join(roles)))
    notes = {f"Left out, {_MISSING[each.reason]}": each.devices for each in total.missing}
    notes["Left out, a second agent called"] = total.refused_agents
    notes["Only parts are metered"] = total.metered_in_part
    notes["Partly estimated"] = total.partly_estimated
    return lines + [text(f"  {why}: {_brief(who)}", "yellow") for why, who in notes.items() if who]


def _chart(history: History, width: int, plain: bool) -> Group:
    """A column for each step, from zero. The marks below it need no colour."""
    last = slice(-max(1, width - _AXIS_WIDTH - 3), None)
    watts, blocks = history.power_w[last], _PLAIN_BLOCKS if plain else _BLOCKS
    most = max(history.devices), max(history.whole_devices)
    held = zip(history.devices[last], history.whole_devices[last], strict=True)
    marks = "".join("?" if not n else "!" if n < most[0] or w < most[1] else " " for n, w in held)
    top_w = max((each for each in watts if each is not None), default=None)
    eighths = [0 if w is None else max(1, round(8 * _ROWS * w / (top_w or 1))) for w in watts]
    lines = []
    for row in reversed(range(_ROWS)):
        label = units.si(top_w, "W") if row == _ROWS - 1 else "" if row else "0 W"
        line = Text().append(f"{label:>{_AXIS_WIDTH}}  ", "dim")
        for level, mark in zip(eighths, marks, strict=True):
            block = blocks[min(8, max(0, level - 8 * row))]
            line.append(block, "yellow" if mark == "!" else "cyan")
        lines.append(line)
    end_s = history.start_unix_s + history.step_s * len(history.power_w)
    until = f"{datetime.fromtimestamp(end_s, UTC):%H:%M:%S} UTC"
    legend = f"{_age(history.step_s * len(watts))} up to {until}"
    legend += ", SIMULATED" * history.simulated
    legend += "; ! fewer devices" * ("!" in marks) + "; ? no readings" * ("?" in marks)
    indent = " " * (_AXIS_WIDTH + 2)
    if marks.strip():
        lines.append(text(indent + marks, "yellow"))
    return Group(*lines, text(indent + legend, "dim"))


def _more(rows: Sequence[object], most: int | None) -> list[Text]:
    left = 0 if most is None else len(rows) - most
    return [text(f"  and {left:,} more; --once shows all", "dim")] if left > 0 else []


def _so_far(amounts: Amounts) -> str:
    figure, estimated_j = units.si(amounts.energy_j, "J"), amounts.estimated_j or 0.0
    if estimated_j <= _NOTABLE * (amounts.energy_j or 0.0):
        return figure
    return f"{figure} ({units.si(estimated_j, 'J')} estimated)"


def _runs(runs: list[RunState], cluster: ClusterState, age_s: float, most: int | None) -> Group:
    if not runs:
        return Group(text("No run is open.", "dim"))

    def row(run: RunState) -> list[str]:
        adding = "adding up" if run.adding_up else units.UNKNOWN
        notes = ["partial"] * (run.boundary == "partial") + ["simulated"] * run.simulated
        notes += ["agent down"] * bool(run.agents_down)
        return [
            _brief(run.name, 40),
            ", ".join(notes),
            _so_far(run.so_far) if run.so_far else adding,
            units.si(run.power_w, "W"),
            _age(cluster.unix_s + age_s - run.start_unix_s),
            units.UNKNOWN if run.coverage is None else f"{int(100 * run.coverage + 1e-6)}%",
            units.UNKNOWN if run.age_s is None else _age(age_s + run.age_s),
        ]

    headers = "Run", "", "So far", "Power", "Open", "Measured", "Age"
    shown = table(Table(headers, list(map(row, runs[:most])), left=2), spare="Open")
    return Group(text(f"Running now: {len(runs):,}", "bold"), shown, *_more(runs, most))


def _problems(agent: AgentState) -> list[str]:
    found = [f"{source.name}: {source.problem}" for source in agent.sources if source.problem]
    if agent.second_refused:
        found.append("a second agent of this name is refused; give each its own node")
    found += [f"{agent.lost_batches:,} batches lost"] * bool(agent.lost_batches)
    return found + ["its clock is uncertain"] * ((agent.clock_bound_s or 0) > _UNCERTAIN_CLOCK_S)


def _agents(agents: list[AgentState], age_s: float, most: int | None) -> Group:
    if not agents:
        return Group(text("No agent has delivered in the last day.", "dim"))
    agents = sorted(agents, key=lambda each: (each.state == "live", not _problems(each)))
    troubled = [each for each in agents if _problems(each)][: None if most is None else most // 2]
    most = None if most is None else most - len(troubled)
    rows = [
        [
            agent.name,
            agent.state + ", troubled" * (agent.state == "live" and bool(_problems(agent))),
            _age(age_s + agent.behind_s),
            units.offset(agent.clock_offset_s, agent.clock_bound_s),
        ]
        for agent in agents[:most]
    ]
    notes = [
        text(_brief(f"  {each.name}: {'; '.join(_problems(each))}", _LONGEST_PROBLEM), "yellow")
        for each in troubled
    ]
    live = sum(agent.state == "live" for agent in agents)
    title = text(
        f"Agents: {live:,} of {len(agents):,} live", "bold" + " red" * (live < len(agents))
    )
    shown = table(Table(("Agent", "State", "Behind", "Clock"), rows, left=2))
    return Group(title, shown, *_more(agents, most), *notes)
