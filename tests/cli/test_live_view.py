"""The live view in a real Chromium, and `joulemesh top` in a real terminal, on one real cluster."""

import io
import json
import os
import pty
import re
import select
import subprocess
import termios
import time
from contextlib import contextmanager
from urllib.request import Request, urlopen

import pyte
import pytest
from playwright.sync_api import expect

from joulemesh_collector.formats import bundle
from peers.builders.keys import Keys
from peers.needs import free_port
from peers.servers import browser, firefox
from peers.servers.browser import NARROW, WIDE
from peers.servers.cluster import COMMAND, Cluster, wait_for, write_toml

pytestmark = pytest.mark.slow
chromium, tab = browser.chromium, browser.tab
expect.set_options(timeout=40_000)

NAME = "<img src=x onerror=alert(1)></script><b>&amp;"


class Watched(Cluster):
    """It asks for tokens. Each test but the last leaves it as it found it, but for more runs."""

    def __init__(self, folder):
        super().__init__(folder)
        self.keys, self.http = Keys(folder / "keys"), f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.http}/"

    def start_collector(self):
        identities = str(self.keys.collector / "identities.json")
        config = write_toml(self.folder / "collector.toml", identities_file=identities)
        super().start_collector("--http", self.http, "--config", config)

    def env(self):
        return super().env() | {"JOULEMESH_TOKEN_FILE": str(self.keys.of("operator") / "token")}

    def node(self, name, watts, **settings):
        source = {"type": "simulated", "watts": watts, "interval_s": 0.1}
        return self.agent(name, [source], token_file=str(self.keys.of(name) / "token"), **settings)

    def post(self, path, **body):
        """The id of the run. A command would take a second."""
        token = self.keys.secrets("operator").token
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
        with urlopen(
            Request(f"{self.url}api/v1/{path}", json.dumps(body).encode(), headers)
        ) as answer:
            return json.load(answer)["runs"][0]["id"]

    def sign_in(self, page, who="viewer"):
        page.get_by_label("Token").fill(self.keys.secrets(who).token)
        page.get_by_role("button", name="Sign in").click()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Watched(tmp_path_factory.mktemp("view")) as cluster:
        cluster.node("n1", 1000)
        cluster.n2 = cluster.node("n2", 500)
        wait_for(lambda: "2 of 2 devices" in cluster.call("top").stdout, "both nodes to be read")
        cluster.call("runs", "start", NAME, "--nodes", "n1")
        yield cluster


@pytest.fixture(scope="module")
def jobs(cluster):
    """24 short runs, more than a page. The oldest is the largest, and the next the most efficient."""
    cluster.await_readings("n[1-2]")
    for number in range(24):
        nodes, labels = "n2" if number else "n[1-2]", {"user": "lin" if number % 2 else "ada"}
        run = cluster.post("runs", name=f"job{number}", nodes=nodes, labels=labels)
        time.sleep(0.05 if number else 2)
        cluster.post(f"runs/{run}/stop", work={"tokens": 1e9 if number == 1 else 100})


def complaints(tab):
    """Besides Chromium's own line for each request that fails."""
    return [line for line in tab.errors if "Failed to load resource" not in line] + tab.outside


def test_an_empty_collector_says_so_and_a_bad_token_is_refused(tab, tmp_path):
    with Watched(tmp_path) as cluster:
        page = tab.open(cluster.url, NARROW)
        cluster.sign_in(page)
        expect(page.locator("#tiles")).to_have_text("Cluster power–No agent has delivered yet")  # noqa: RUF001
        for part, words in ("#found", "runs start NAME --nodes NODES"), ("#fleet", "agent"):
            command = f"joulemesh {words} --collector {cluster.address} --credentials"
            expect(page.locator(f"{part} code")).to_contain_text(command)
        expect(page.locator("#open-runs")).to_contain_text("No run is open")
        assert not tab.overflows()
        tab.assert_clean()

        page.goto(cluster.url + "#run=nothing")
        expect(page.locator("#run-error")).to_contain_text("No run has the id or name 'nothing'")
        page.get_by_role("button", name="Sign out").click()
        assert page.evaluate("sessionStorage.length") == 0
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#refusal")).to_have_text("The token is unknown or revoked.")
        cluster.sign_in(page, "n1")
        expect(page.locator("#refusal")).to_contain_text("The role agent may not read")
        cluster.sign_in(page)
        expect(page.locator("#caller")).to_have_text("viewer (viewer)")
        cluster.keys.run("revoke", "viewer")
        expect(page.locator("#refusal")).to_have_text("The token is unknown or revoked.")
        expect(page.locator("#sheet")).to_be_hidden()
        assert complaints(tab) == []


def test_a_viewer_watches_finds_opens_and_downloads(tab, cluster):
    page = tab.open(cluster.url)
    cluster.sign_in(page)
    expect(page.locator("#tiles")).to_contain_text("Cluster powersimulated1.500 kW2 of 2 devices")
    expect(page.locator("#open-runs tbody")).to_contain_text(re.compile(r"\d k?J1.000 kW"))
    expect(page.locator("#fleet tbody tr")).to_contain_text(["n1live", "n2live"])
    page.get_by_role("button", name="Devices").click()
    page.get_by_label("Filter by name").fill("N2")
    expect(page.locator("#fleet tbody tr")).to_have_text([re.compile("^n2500.0 W")])
    page.get_by_label("Search runs").fill("nothing")
    expect(page.locator("#found")).to_have_text("No run matches.")
    page.get_by_label("Search runs").fill("<IMG")
    expect(page.locator("#found a")).to_have_text([NAME])
    expect(page.locator("#chart")).to_contain_text("in means of 5 s")
    page.set_viewport_size({"width": NARROW, "height": 800})
    assert not tab.overflows()

    page.locator("#found a").click()
    expect(page.locator("#so-far h1")).to_contain_text(NAME)
    expect(page.frame_locator("iframe").locator("h1")).to_contain_text(NAME)
    assert page.frames[1].evaluate("origin") == "null"
    for width in (NARROW, WIDE):
        page.set_viewport_size({"width": width, "height": 800})
        assert not tab.overflows()
    files = {}
    for label in ("HTML", "JSON", "CSV", "Markdown", "Bundle"):
        with page.expect_download() as started:
            page.get_by_role("button", name=label).click()
        stem, suffix = started.value.suggested_filename.split(".")
        assert re.fullmatch(r"_img_src_[\w-]+", stem)
        files[suffix] = started.value.path().read_bytes()
    (run,) = json.loads(files["json"])["runs"]
    assert bundle.decode(io.BytesIO(files["joulemesh"]), "it").run.name == run["name"] == NAME
    assert all(run["id"].encode() in files[suffix] for suffix in ("html", "csv", "md"))
    assert not [url for url in tab.requests if cluster.keys.secrets("viewer").token in url]
    tab.assert_clean()


def test_zooming_a_report_fetches_that_window_from_the_collector(tab, cluster):
    cluster.call("runs", "start", "zoomed", "--nodes", "n[1-2]")
    wait_for(
        lambda: cluster.json("report", "zoomed")["runs"][0]["duration_s"] > 2, "2 s of the run"
    )
    (run,) = cluster.json("runs", "stop", "zoomed")["runs"]
    page = tab.open(f"{cluster.url}#run={run['id']}")
    cluster.sign_in(page)
    report = page.frame_locator("iframe")
    expect(report.locator(".status")).to_contain_text("Drag over a chart")
    report.get_by_role("button", name="Zoom in").click()
    expect(report.locator(".status")).to_contain_text("From the collector")
    step_s, kj = re.search(
        r"of ([\d.]+) s.*: ([\d.]+) kJ", report.locator(".status").inner_text()
    ).groups()
    half_s = run["duration_s"] / 2
    assert (float(step_s), float(kj)) == pytest.approx((half_s / 480, 1.5 * half_s), rel=0.05)
    report.locator(".view-1 .names span").last.click()
    report.locator(".trace .plot").hover()
    expect(report.locator(".readout")).to_contain_text("n2\n500.0 W")
    tab.assert_clean()

    page.route("**/report?*", lambda route: route.abort())
    report.get_by_role("button", name="Later").click()
    expect(report.locator(".status")).to_contain_text("no detail: the collector does not answer")
    report.locator(".power").hover()
    expect(report.locator(".readout")).to_contain_text("nodes: 1.500 kW")


def test_runs_are_sorted_filtered_and_compared_and_back_finds_the_same_place(tab, cluster, jobs):
    page = tab.open(cluster.url, 390)
    cluster.sign_in(page)
    names, first = page.locator("#found a"), page.locator("#found tbody tr").first
    page.get_by_label("Search runs").fill(f"job n[2-3] {time.strftime('%Y-%m', time.gmtime())}")
    page.get_by_role("button", name="Energy").click()
    expect(first).to_contain_text(
        re.compile(r"^job0[\d.]+ kJof [\d.]+ kJ shared.*tokens/J.* UTCn1,n2user=ada$")
    )
    page.get_by_role("button", name="Efficiency").click()
    expect(names.first).to_have_text("job1")
    first.get_by_role("button", name="user=lin").click()
    page.reload()
    expect(names).to_have_count(12)
    expect(names.first).to_have_text("job1")
    expect(page.locator("#found")).not_to_contain_text("adding up")

    link = page.get_by_role("link", name="job21", exact=True)
    link.focus()
    address, scrolled, title = (
        page.evaluate("location.href"),
        page.evaluate("scrollY"),
        page.title(),
    )
    page.keyboard.press("Enter")
    expect(page.frame_locator("iframe").locator("h1")).to_have_text("job21")
    expect(page).to_have_title(f"job21 · {cluster.http} · joulemesh")
    page.go_back()
    expect(link).to_be_focused()
    assert (page.evaluate("location.href"), page.evaluate("scrollY"), "kW" in title) == (
        address,
        scrolled,
        True,
    )
    assert scrolled > 500

    for name in ("job3", "job1"):
        page.get_by_label(f"Compare {name}", exact=True).check()
    page.get_by_role("button", name="Compare 2 runs").click()
    shown = page.frame_locator("iframe").locator("main")
    expect(shown).to_contain_text(re.compile("job3.*job1", re.DOTALL))
    page.locator("#compare-form select").select_option("efficiency")
    page.get_by_role("button", name="Show").click()
    expect(shown).to_contain_text("tokens/J")

    page.get_by_role("link", name="Usage").click()
    page.get_by_label("By", exact=True).fill("user")
    page.keyboard.press("Enter")
    expect(shown.locator(".legend")).to_contain_text("ada")
    with page.expect_download() as started:
        page.get_by_role("button", name="CSV").click()
    assert '"lin"' in started.value.path().read_text()
    assert not tab.overflows()
    tab.assert_clean()


def test_firefox_signs_in_sorts_opens_a_run_and_comes_back(cluster, jobs, tmp_path):
    def shows(selector, words):
        text = f"document.querySelector({selector!r})?.innerText"
        wait_for(lambda: words in (fox.evaluate(text) or ""), f"{words!r} in {selector}")

    def click(selector):
        fox.mouse(selector, (0.5, 0.5), "down", "up")

    with firefox.launched(tmp_path / "profile") as fox:
        fox.call("Navigate", url=f"{cluster.url}#q=job")
        wait_for(lambda: fox.evaluate("document.activeElement.id") == "token", "the sign-in")
        fox.evaluate(f"document.activeElement.value = {cluster.keys.secrets('viewer').token!r}")
        click("#sign-in button")
        shows("#tiles", "1.500 kW")
        shows("#found", "job23")
        click("#found [value=energy]")
        shows("#found a", "job0")
        click("#found a")
        height = "document.querySelector('iframe')?.style.height"
        wait_for(lambda: fox.evaluate(height), "the report to tell its height")
        fox.call("SwitchToFrame", id=0)
        shows("h1", "job0")
        fox.call("SwitchToParentFrame")
        fox.call("Back")
        shows("#found a:focus", "job0")


def test_a_runs_page_outlasts_a_restart_and_ends_with_the_final_energy(tab, cluster):
    run = cluster.post("runs", name="followed", nodes="n1")
    page = tab.open(cluster.url)
    cluster.sign_in(page)
    expect(page.locator("#open-runs")).to_contain_text("followed")
    assert cluster.collector.stop() == 0
    page.locator("#open-runs").get_by_role("link", name="followed").click()
    expect(page.locator("#run-error")).to_have_text("The collector does not answer.")
    cluster.start_collector()
    report = page.frame_locator("iframe").locator("main")
    expect(report).to_contain_text("still open")
    expect(page.locator("#run-error")).to_be_hidden()
    cluster.post(f"runs/{run}/stop")
    expect(report).not_to_contain_text("still open")
    expect(page.locator("#so-far")).to_be_empty()
    # At 1 kW, the run's seconds are its kilojoules.
    seconds = cluster.json("report", run)["runs"][0]["duration_s"]
    row = report.get_by_role("row", name="n1 node wall").inner_text()
    shown_kj = re.search(r"([\d.]+) kJ", row)[1]
    assert float(shown_kj) == pytest.approx(seconds, rel=2e-3)
    assert complaints(tab) == []


@contextmanager
def terminal(cluster):
    """Gives what waits for words on the screen of `top`, which must leave the terminal as it was."""
    outer, inner = pty.openpty()
    termios.tcsetwinsize(inner, (24, 80))
    screen, before = pyte.Screen(80, 24), termios.tcgetattr(inner)
    stream, env = pyte.ByteStream(screen), os.environ | cluster.env() | {"TERM": "xterm"}
    command = [*COMMAND, "top", "--interval", "0.5s"]
    process = subprocess.Popen(command, stdin=inner, stdout=inner, stderr=inner, env=env)

    def read():
        while select.select([outer], [], [], 0)[0]:
            stream.feed(os.read(outer, 1 << 16))
        return "\n".join(screen.display)

    try:
        yield lambda words: wait_for(lambda: words in read(), f"{words!r} on the screen", 60)
        os.write(outer, b"q")
        wait_for(lambda: read() and process.poll() is not None, "top to leave")
        assert (process.returncode, termios.tcgetattr(inner)) == (0, before)
    finally:
        process.kill()
        process.wait()
        os.close(outer)
        os.close(inner)


def test_a_lost_agent_and_a_lost_collector_show_on_the_page_and_in_top(tab, cluster):
    page = tab.open(cluster.url, 390)
    cluster.sign_in(page, "operator")
    with terminal(cluster) as shown:
        shown("Cluster power  1.500 kW  SIMULATED  2 of 2 devices")
        cluster.n2.stop()
        shown("Metered power (partial)  1.000 kW  SIMULATED  1 of 2 devices")
        shown("Left out, agent down: n2")
        expect(page.locator("#tiles")).to_contain_text(
            "Metered powerpartialsimulated1.000 kW1 of 2"
        )
        expect(page.locator("#omissions")).to_have_text("Not the whole clusterAgent down: n2.")
        expect(page.locator("#fleet tbody tr").first).to_contain_text("n2stopped")
        for warning in ("#open-runs [data-title='As of']", "#fleet [data-title=State]"):
            box = page.locator(warning).first.bounding_box()
            assert 0 < box["x"] < box["x"] + box["width"] < 390
        page.get_by_role("button", name="Dismiss").press("Enter")
        expect(page.locator("#dismissal")).to_have_text("n2 is dismissed, until it delivers again.")
        shown("Cluster power  1.000 kW  SIMULATED  1 of 1 devices")
        expect(page.locator("#fleet tbody tr")).to_contain_text(["n1live"])
        tab.assert_clean()

        assert cluster.collector.stop() == 0
        shown("Not current: ")
        expect(page.locator("#trouble")).to_contain_text("What is shown is not current")
        expect(page.locator("#power")).to_have_css("opacity", "0.45")
        cluster.start_collector()
        cluster.n2 = cluster.node("n2", 500)
        expect(page.locator("#status")).to_have_text("Live")
        shown("Cluster power  1.500 kW")

        cluster.node("n1", 7, spool_dir=str(cluster.folder / "second"))
        shown("Left out, a second agent called: n1")
        expect(page.locator("#tiles")).to_contain_text("Metered powerpartial")
        expect(page.locator("#fleet tbody tr").first).to_contain_text("n1refused")
    assert complaints(tab) == []
