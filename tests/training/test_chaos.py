import pytest

from benchmarks.chaos.episodes import Chaos


@pytest.mark.long
@pytest.mark.parametrize("episode", range(4), ids=["sync", "easgd", "async", "diloco"])
def test_a_run_survives_a_few_faults(tmp_path, episode):
    chaos = Chaos(tmp_path, seed=0, hang_timeout=10)
    chaos.episode(episode, faults=4)
    assert not chaos.failures
    assert chaos.struck.total() >= 3
