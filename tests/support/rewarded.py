"""Prompts of ids, and rewards for their answers."""

PROMPTS = [{"prompt_ids": [10 + n, *range(8, 8 + n % 5)], "n": n} for n in range(24)]

_REWARDS = """
import os

def low(completion_ids, n, **_):
    if 17 in n and os.path.exists(__file__ + ".broken"):
        raise KeyError("seventeen")
    return [sum(token < 20 for token in ids) / len(ids) for ids in completion_ids]

def sometimes(completion_ids, n, **_):
    return [sum(ids) % 7 / 10 if row % 3 else 0.1 for ids, row in zip(completion_ids, n)]
"""


def reward_file(folder):
    (path := folder / "rewards.py").write_text(_REWARDS)
    return path
