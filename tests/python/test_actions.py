"""A short run of actions.py."""

import actions


def test_random_actions_give_what_bitsandbytes_gives(device):
    differences, tally = actions.compare(device, 0, 100)
    assert not differences
    assert tally["compared"] > 700
