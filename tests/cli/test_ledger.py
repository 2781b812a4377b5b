"""From a journal's entries to a run's phases, work and findings."""

import json
import os

import pytest

from joulemesh.marks import ledger
from joulemesh.marks.journal import Journal, Reader, root
from joulemesh_collector.model import mark_findings, marks
from joulemesh_proto.v1.marks_pb2 import Mark, PhaseEdge, RelayEdge, RunClosed, RunOpened


def outcome(*entries, more=(), **options):
    """The nth entry is at time n, in a run from 0 to 100."""
    book, sent = ledger.Ledger(**{"joined": True} | options), []
    for at, entry in enumerate(entries, 1):
        book.read(entry if isinstance(entry, bytes) else json.dumps([at, *entry]).encode())
        sent += book.take_work()
    book.close(99)
    made = [Mark(opened=RunOpened(name="r")), Mark(at_ns=100, closed=RunClosed()), *more]
    made += book.take_events() + sent
    run = marks.from_marks([(mark.at_ns, mark) for mark in made], 100)
    phases = {phase.name: (list(phase.windows), phase.work.get("n")) for phase in run.phases}
    return phases, [finding.code for finding in mark_findings.findings(made)]


def begin(name, held=True, by="a"):
    return "phase", name, True, held, by


def end(name, held=True, by="a"):
    return "phase", name, False, held, by


def work(amount, phase="", by="a"):
    return "work", phase, {"n": amount}, by


P = "performance"


def test_work_counts_for_the_phases_under_way():
    entries = begin("warm"), work(1), end("warm"), begin(P), begin("step"), work(20), end("step")
    assert outcome(*entries, work(300), end(P), work(4000, P)) == (
        {"warm": ([(1, 3)], 1), P: ([(4, 9)], 4320), "step": ([(5, 7)], 20)},
        [],
    )


def test_a_ranks_work_is_not_that_of_a_phase_which_only_another_has_entered():
    early = begin("train"), begin("train", by="b"), end("train"), begin("eval")
    late = work(64, by="b"), end("train", by="b"), begin("eval", by="b")
    rest = work(300), work(300, by="b"), end("eval"), work(5), end("eval", by="b")
    phases, found = outcome(*early, *late, *rest)
    assert {name: done for name, (_, done) in phases.items()} == {"train": 64, "eval": 600, P: 669}
    assert found == []


def test_a_rank_may_come_to_a_phase_after_the_other_has_left_it():
    warm = begin("warm", by="b"), begin(P), work(0.1, by="b"), work(0.2, by="b"), end(P)
    phases, found = outcome(*warm, end("warm", by="b"), begin(P, by="b"), end(P, by="b"))
    assert (phases[P][1], phases["warm"][1], found) == (None, pytest.approx(0.3), [])


def test_work_that_proves_to_be_outside_every_phase_shows():
    entries = begin(P), work(1, by="b"), begin(P, by="b"), work(20, by="b"), end(P), end(P, by="b")
    assert outcome(*entries) == ({P: ([(1, 6)], 20)}, ["work_unplaced"])


def test_a_phase_that_one_rank_marks_has_the_work_of_all():
    entries = (
        begin(P),
        begin("step", by="b"),
        work(1),
        work(20, by="b"),
        end("step", by="b"),
        end(P),
    )
    assert outcome(*entries) == ({P: ([(1, 6)], 21), "step": ([(2, 5)], 21)}, [])


def test_with_no_performance_phase_all_work_is_the_blocks():
    block = [("block", "b", begins, 0, 0, "a") for begins in (True, False)]
    assert outcome(block[0], work(1), begin("a"), work(20), end("a"), block[1], joined=False) == (
        {P: ([(1, 6)], 21), "a": ([(3, 5)], 20)},
        [],
    )


def test_a_jobs_performance_phase_replaces_the_one_after_idle():
    after_idle = [Mark(phase=PhaseEdge(name=P, begins=True, fallback=True))]
    assert outcome(begin(P), end(P), more=after_idle) == ({P: ([(1, 2)], None)}, [])


def test_work_is_not_guessed_into_another_nodes_phase():
    other = [Mark(at_ns=at, phase=PhaseEdge(name=P, begins=at < 9)) for at in (0, 9)]
    assert outcome(work(5), more=other) == ({P: ([(0, 9)], None)}, ["work_unplaced"])


def test_overlapping_windows_count_once():
    assert outcome(begin(P), begin(P), end(P), work(1), end(P)) == ({P: ([(1, 5)], 1)}, [])


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([begin(P), end(P), work(1)], ["work_unplaced"]),
        ([work(1, "misspelt")], ["work_unplaced"]),
        ([begin("a", held=False)], []),
        ([begin("a")], ["marks_lost"]),
        ([end("a", held=False)], ["marks_lost"]),
        ([("block", "b", True, 0, 0, "a")], ["marks_lost"]),
        ([work(-1)], ["marks_lost"]),
        ([work(None)], ["marks_lost"]),
        ([begin("")], ["marks_lost"]),
        ([b'[1, "wo'], ["marks_lost"]),
        ([b"\xff\0"], ["marks_lost"]),
    ],
)
def test_what_cannot_count_shows(entries, expected):
    assert outcome(*entries)[1] == expected


def test_a_lone_end_shows_unless_another_node_began_the_phase():
    alone = ledger.lone_marks(50, end(P, held=False))
    alone[0].id = "sent"
    assert outcome(more=alone)[1] == ["marks_lost"]
    assert outcome(begin(P, held=False), more=alone) == ({P: ([(1, 50)], None)}, [])


def test_too_many_windows_spare_the_headline(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_WINDOWS", 2)
    steps = [begin("s"), work(1), end("s")] * 3
    assert outcome(*steps, begin(P), end(P)) == (
        {"s": ([(1, 3), (4, 6)], 2), P: ([(10, 11)], None)},
        ["marks_lost"],
    )


def test_a_node_that_never_finished_shows():
    relays = [RelayEdge(id=name, begins=True) for name in "ab"]
    relays.append(RelayEdge(id="a", ranks=[0], world_size=2, bound_s=0.2))
    found = outcome(more=[Mark(relay=each) for each in relays])[1]
    assert found == ["marks_pending", "ranks_missing", "marks_unaligned"]


def test_a_journal_gives_back_what_was_read():
    journal = Journal.create(root())
    try:
        reader = Reader(journal)
        for _ in range(3):
            for number in range(1500):
                journal.post(number, "x" * 1000)
            assert [json.loads(line)[1] for line in reader.lines()] == [*range(1500)]
        reader.close()
        assert os.stat(journal.folder / "marks").st_blocks * 512 < 1.1 * 2**20
    finally:
        journal.remove()
