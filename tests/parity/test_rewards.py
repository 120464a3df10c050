"""TRL's own reward functions work unchanged."""

from trl.rewards import get_soft_overlong_punishment, think_format_reward

from hpcopt.data.rewards import Rewards, Scored


def test_trls_rewards():
    chat, rewards = (
        [{"role": "user", "content": "?"}],
        Rewards([think_format_reward, get_soft_overlong_punishment(4, 2)]),
    )
    answers = [
        Scored("here", chat, text, [1] * size, {}, text, None)
        for text, size in (("<think>a</think>b", 2), ("b", 3))
    ]
    assert [list(own.values()) for own in rewards.score(answers)] == [[1.0, 0.0], [0.0, -0.5]]
