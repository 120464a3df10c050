from hpcopt.engine.device import thread_share

EIGHT = list("01234567")


def test_ranks_divide_the_cores_that_they_share():
    assert thread_share(EIGHT, [EIGHT] * 4) == 2
    assert thread_share(EIGHT, [EIGHT] * 3) == 2
    assert thread_share(EIGHT, [EIGHT] * 16) == 1


def test_a_bound_rank_keeps_its_own_cores():
    assert thread_share(EIGHT[:6], [EIGHT[:6], EIGHT[6:]]) == 6


def test_a_containers_quota_counts():
    assert thread_share(EIGHT, [EIGHT] * 2, quota=4.5) == 2
