"""The manual keeps up with the code."""

import ast
import re
import tomllib
import typing

import msgspec
import pytest

from joulemesh.main import COMMANDS, cli
from joulemesh_agent.config import AgentConfig
from joulemesh_agent.sources import SOURCES, source_class
from joulemesh_collector.model import report
from joulemesh_collector.model.system import DeviceSpec, System
from joulemesh_collector.service.config import CollectorConfig
from joulemesh_collector.service.http.api import make_app
from joulemesh_proto import settings
from peers.needs import REPOSITORY

PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted((REPOSITORY / "docs").rglob("*.md"))]


def page(name):
    return (REPOSITORY / "docs" / name).read_text()


def table(name, before):
    """The cells of the first table that begins at or after those words."""
    rows = re.search(r"^\|---.*\n((?:\|.*\n)+)", page(name).split(before)[1], re.MULTILINE)[1]
    return [list(map(str.strip, re.split(r"(?<!\\)\|", row)[1:-1])) for row in rows.splitlines()]


def quoted_words(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))


def finding_codes():
    for path in (REPOSITORY / "collector").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            called = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Finding"
            if called and node.args and isinstance(node.args[0], ast.Constant):
                yield node.args[0].value


def test_every_finding_code_is_listed():
    codes = set(finding_codes())
    assert "gap" in codes
    assert codes - quoted_words(page("report.md") + page("compare.md") + page("usage.md")) == set()


def test_every_listed_finding_code_is_given():
    listed = re.findall(r"^- (`.*?): ", page("report.md").partition("## Findings")[2], re.MULTILINE)
    sources = [path for part in ("cli", "collector") for path in (REPOSITORY / part).rglob("*.py")]
    spelled = {word for path in sources for word in re.findall(r'"(\w+)"', path.read_text())}
    assert "gap" in quoted_words(" ".join(listed))
    assert quoted_words(" ".join(listed)) - spelled == set()


def fields_within(kind):
    is_struct = hasattr(kind, "__struct_fields__")
    for name, hint in typing.get_type_hints(kind).items() if is_struct else ():
        # The first has its own module for a reference, and the second is never written.
        if name not in ("timeline", "site_load"):
            yield from (name, *fields_within(hint))
    for inner in typing.get_args(kind):
        yield from fields_within(inner)


def test_every_field_of_a_report_is_listed():
    fields = set(fields_within(report.Report))
    assert {"total_j", "rise_w", "refresh_s"} < fields
    assert fields - quoted_words(page("report.md")) == set()


@pytest.mark.parametrize(
    ("heading", "structure"),
    [
        ("Top level", report.Report),
        ("In a run", report.RunReport),
        ("In `energy`", report.Energy),
        ("In a device", report.DeviceReport),
    ],
)
def test_every_listed_field_of_a_report_exists(heading, structure):
    rows = page("report.md").split(f"| {heading} |")[1].split("\n\n")[0].splitlines()[2:]
    listed = quoted_words(" ".join(row.split("|")[1] for row in rows))
    assert listed
    assert listed - set(structure.__struct_fields__) == set()


def test_every_schema_is_described():
    sources = [path for part in ("cli", "collector") for path in (REPOSITORY / part).rglob("*.py")]
    schemas = {s for path in sources for s in re.findall(r"joulemesh\.\w+/\d", path.read_text())}
    assert "joulemesh.report/1" in schemas
    described = page("report.md") + page("compare.md") + page("live.md") + page("usage.md")
    assert {schema for schema in schemas if schema not in described} == set()


def test_every_folder_of_the_packages_is_in_the_architecture():
    rows = "".join(re.findall(r"^\|.*", page("architecture.md"), re.MULTILINE))
    for part in ("cli", "collector", "agent", "proto"):
        for folder in {path.parent for path in (REPOSITORY / part).rglob("__init__.py")}:
            below = folder.relative_to(REPOSITORY).parts[2:]
            name = "/".join(["…", *below]) if below else f"{part}/{folder.name}"
            assert f"`{name}`" in rows


def test_the_readme_leads_to_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    unnamed = [p.name for p in PAGES if f"({p.relative_to(REPOSITORY)})" not in readme]
    assert unnamed == ["README.md"]


def test_the_table_of_commands_has_exactly_the_commands():
    listed = {}
    for names, *_ in table("commands.md", "| Command |"):
        for name in re.findall("`(.*?)`", names):
            command, *below = re.findall(r"\w+", name)
            listed.setdefault(command, set()).update(below)
    commands = {name: cli.get_command(None, name) for name in COMMANDS}
    groups = {name: set(getattr(each, "commands", ())) for name, each in commands.items()}
    assert listed == groups | {"mark": set()}


def test_the_table_of_routes_has_exactly_the_routes():
    routes = make_app(None, None).routes
    served = {
        (method, re.sub("{.*}", "RUN", route.path))
        for route in routes
        for method in route.methods - {"HEAD"}
        if route.path.startswith("/api/") and not route.path.endswith(".json")
    }
    cells = " ".join(row[0] for row in table("commands.md", "| Route,"))
    listed = {(method, f"/api/v1{path}") for method, path in re.findall(r"`(\w+) (.*?)`", cells)}
    assert listed == served


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_key_is_listed(kind):
    # `password` is known only so that it can be refused with a helpful message.
    keys = {kind, *source_class(kind).Config.__struct_fields__}
    assert keys - quoted_words(page("sources.md") + page("configuration.md")) == set()


@pytest.mark.parametrize(
    ("before", "structure"),
    [
        ("## Agent", AgentConfig),
        ("## Collector", CollectorConfig),
        ("| Top-level key", System),
        ("| Key of `[[device]]`", DeviceSpec),
    ],
)
def test_a_table_of_settings_has_exactly_the_keys_and_their_defaults(before, structure):
    defaults = {field.encode_name: field.default for field in msgspec.structs.fields(structure)}
    listed = set()
    for names, *cells in table("configuration.md", before):
        keys = re.findall(r"\w+", names)
        listed.update(keys)
        for key in keys:
            if len(cells) == 2 and isinstance(default := defaults[key], str | int | float):
                shown = cells[0].replace("`", "").split(", ")[keys.index(key)]
                assert shown == str(default).lower().removesuffix(".0"), key
    assert listed == set(defaults) - {"device"}


def test_sample_settings_are_valid():
    samples = re.findall(r"```toml\n(.*?)```", page("configuration.md"), re.DOTALL)
    agent, system = map(tomllib.loads, samples)
    for table in settings.convert(agent, AgentConfig, "the sample").source:
        settings.convert(table, source_class(table["type"]).Config, "the sample")
    assert settings.convert(system, System, "the sample").by_name()["spine2"].share == 0.5


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
