"""The oracle of `campaign.py`, where it rests on an argument and not on arithmetic."""

import campaign
import mpmath
import numpy as np

import jaxglm as jg


def test_a_normal_with_the_log_link_is_separated_by_a_group_below_zero():
    X, y = np.column_stack([np.ones(4), [0, 0, 0, 1]]), np.array([2.5, 2.8, 3.5, -0.8])
    with mpmath.workdps(500):
        # The slope moves the last row alone, and each step down lowers that row's loss.
        losses = [(mpmath.exp(1 - k) - y[-1]) ** 2 for k in (0, 1, 10, 100, 1000)]
        assert losses == sorted(set(losses), reverse=True)
    assert campaign.separated("normal", "log", X, y, np.ones(4))
    assert not campaign.separated("normal", "log", X, np.abs(y), np.ones(4))
    assert jg.fit(X, y, jg.Normal(), link="log").status == jg.Status.SEPARATED
