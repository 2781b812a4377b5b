"""When agents send."""

import pytest

from joulemesh_proto import bursts


@pytest.mark.parametrize("started_s", [1_767_607_200.013, 1_767_607_201.37, 1_767_607_203.999])
def test_agents_that_start_at_any_time_cut_their_batches_on_one_grid(started_s):
    cuts_s = [started_s]
    for _ in range(4):
        wall_s = cuts_s[-1] + 0.03 * (len(cuts_s) > 1)  # Syncing a batch takes a while.
        cuts_s.append(wall_s + bursts.next_batch_s(5, wall_s))
    assert 4.8 <= cuts_s[1] - started_s <= 5
    assert [each - cuts_s[1] for each in cuts_s[2:]] == pytest.approx([5, 10, 15], abs=1e-5)
    assert cuts_s[1] * 5 == pytest.approx(round(cuts_s[1] * 5), abs=1e-4)
