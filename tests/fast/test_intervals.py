import math

import pytest

from app.measure.intervals import mean_ratio, t_quantile

# scipy.special.stdtrit(degrees, 0.975)
SCIPY = {
    1: 12.706204736,
    1.5: 6.016663104,
    2: 4.30265273,
    5: 2.570581836,
    7.3: 2.345066737,
    30: 2.042272456,
    200: 1.971896224,
    5000: 1.960438552,
}


@pytest.mark.parametrize("degrees", SCIPY)
def test_the_t_quantile_is_scipys(degrees):
    assert t_quantile(degrees) == pytest.approx(SCIPY[degrees], abs=1e-8)


def test_groups_weigh_the_same_and_share_welchs_interval():
    groups = [[math.exp(log) for log in logs] for logs in ([0, 1, 2], [1, 1.5, 3, 2.5, 2])]
    # Half the interval of scipy.stats.ttest_ind on the first and the negated second.
    expected = (1.5, 0.5090686, 2.4909314)
    assert list(map(math.log, mean_ratio(*groups))) == pytest.approx(expected)
