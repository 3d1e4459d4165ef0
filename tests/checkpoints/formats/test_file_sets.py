"""The vote that decides which step a set of files is from."""

from math import nan

import pytest

from shardmend.checkpoints.formats.file_sets import majority_step


@pytest.mark.parametrize(
    ("steps", "majority"), [([3, 2, 2], 2), ([2, 3], 3), ([None, None, nan, nan, 0], 0), ([None, nan], None)]
)
def test_the_most_common_known_step_wins_and_then_the_latest(steps, majority):
    assert majority_step(steps) == majority


def test_a_tie_can_go_to_the_first_file():
    assert majority_step([2, 3], first_wins_ties=True) == 2
