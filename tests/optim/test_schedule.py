import pytest

from hpcopt.config.settings import Settings
from hpcopt.optim.schedule import learning_rate


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [8, 8, 8, 8]), ("linear", [8, 6, 4, 2]), ("cosine", [8, 4 + 8**0.5, 4, 4 - 8**0.5])],
)
def test_rates(schedule, after_warmup):
    settings = Settings.of(learning_rate=8.0, lr_schedule=schedule, warmup_steps=2, max_steps=6)
    assert [learning_rate(settings, step, 6) for step in range(1, 7)] == pytest.approx([4, 8, *after_warmup])
