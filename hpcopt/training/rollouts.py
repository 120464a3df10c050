"""A step's batch for GRPO: each replica answers its prompts with the weights that it trains, and scores them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hpcopt.comm.group import Group
from hpcopt.data.rewards import Rewards, total
from hpcopt.engine.runner import Outcome, Reader
from hpcopt.errors import DivergenceError, HpcoptError
from hpcopt.inference.batch import Answer, Batch
from hpcopt.inference.generate import Generator
from hpcopt.inference.prompts import Prompt, Prompts
from hpcopt.inference.sampling import LogitsError, Sampling
from hpcopt.layout.batch import NO_TARGET, Rollouts
from hpcopt.layout.spans import Span, share
from hpcopt.model.objectives.grpo import advantages
from hpcopt.training.setup.prompt_data import PromptData
from hpcopt.training.setup.session import Session


class Rollout(NamedTuple):
    prompt_ids: list[int]
    completion_ids: list[int]
    """With the stop token, if one was drawn."""
    reward: float
    texts: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        return self.texts | {name: getattr(self, name) for name in self._fields[:3]}


def as_sequence(group: Sequence[Rollout]) -> Rollouts:
    rewards = np.array([each.reward for each in group])
    tokens, targets, weights, edges = list[int](), list[int](), list[float](), [0]
    for (prompt, answer, *_), advantage in zip(group, advantages(rewards).tolist(), strict=True):
        if advantage:
            tokens += prompt + answer[:-1]
            targets += [NO_TARGET] * (len(prompt) - 1) + answer
            weights += [advantage] * len(answer)
            edges.append(len(tokens))
    if not tokens:  # A micro-batch cannot be empty.
        tokens, targets, edges = group[0].prompt_ids[:1], [NO_TARGET], [0, 1]
    return Rollouts(
        np.array(tokens, np.int32),
        np.array(targets, np.int32),
        np.array(edges, np.int32),
        advantages=np.array(weights, np.float32),
        rewards=rewards,
        completion_tokens=sum(len(each.completion_ids) for each in group),
    )


class SampledBatches:
    def __init__(self, session: Session, data: PromptData) -> None:
        self._session, self._engine, self._data = session, session.engine, data
        settings, ranks = session.job.settings, session.engine.ranks
        self._generator, self._prompts = Generator(session.engine), Prompts(data.policy, settings, (), None)
        self._sampling = Sampling(settings.max_new_tokens, settings.temperature, seed=settings.seed)
        self._together = ranks.world if session.engine.strategy.lockstep else ranks.member
        with ranks.world.agreed():
            self._rewards = Rewards(settings.reward) if ranks.tp.rank == 0 else None
        self.records: list[dict[str, Any]] = []
        """The last batch's lines of rollouts.jsonl, from all replicas that sum a gradient with this one."""

    def _answers(self, asked: Sequence[tuple[Prompt, tuple[int, ...]]], sampling: Sampling) -> list[Answer]:
        """Some are missing if the run was interrupted."""
        engine, stops, done = self._engine, self._prompts.tokenizer.stop_tokens, list[Answer]()
        batch = Batch(
            self._generator, self._generator.sequences, sampling, stops, engine.part.job.settings.seq_len
        )
        try:
            for ended in batch.answer(asked):
                done += ended
                self._session.watchdog.beat()
                if engine.ranks.tp.max([engine.interrupt.requested()])[0]:
                    break
                if sampling.temperature:  # Otherwise the centre stands in for the weights.
                    engine.strategy.between_layers()
        finally:
            batch.clear()
        return sorted(done, key=lambda answer: answer.key)

    def _scored(self, answers: Sequence[Answer]) -> list[Rollout]:
        assert self._rewards
        records = [self._prompts.record(each.prompt, each.tokens, each.stopped) for each in answers]
        drawn = [each.tokens + ([] if each.stop is None else [each.stop]) for each in answers]
        scores = self._rewards.score(
            [
                self._prompts.scored(each.prompt, each.tokens, record)._replace(completion_ids=list(ids))
                for each, record, ids in zip(answers, records, drawn, strict=True)
            ]
        )
        return [
            Rollout(
                each.prompt.ids,
                ids,
                total(own) or 0.0,
                {name: record[name] for name in ("source", "prompt", "completion") if name in record},
            )
            for each, record, ids, own in zip(answers, records, drawn, scores, strict=True)
        ]

    def _roll_out(
        self, asked: Sequence[tuple[Prompt, tuple[int, ...]]], sampling: Sampling, together: Group
    ) -> list[Rollout] | None:
        """None on all ranks of `together` if one was interrupted or failed. The run then saves, and ends."""
        engine, rollouts = self._engine, None
        try:
            if len(answers := self._answers(asked, sampling)) == len(asked):
                rollouts = engine.ranks.tp.once(lambda: self._scored(answers))
        except LogitsError:
            engine.read_error = DivergenceError("The logits are not finite, so no answer can be sampled.")
        except HpcoptError as error:
            engine.read_error = error
        return None if together.max([rollouts is None])[0] else rollouts

    def batch(self, step: int, replica: int) -> tuple[Reader, Span] | None:
        first, stop = self._session.sequences_of(step)
        mine, size = (
            share(stop - first, self._session.job.grid.dp, replica),
            self._session.job.settings.num_generations,
        )
        # The key is the place in the run, so a resume or another layout draws the same numbers.
        prompts = {place: self._data.train.prompt(place) for place in range(*mine.shifted(first))}
        asked = [(prompt, (place, number)) for place, prompt in prompts.items() for number in range(size)]
        if (rollouts := self._roll_out(asked, self._sampling, self._together)) is None:
            return None
        own = [each.to_json() for each in rollouts] if self._engine.ranks.tp.rank == 0 else []
        self.records = [record for theirs in self._together.gather(own) for record in theirs]
        return lambda index: as_sequence(rollouts[(index - mine.start) * size :][:size]), mine

    def evaluate(self, watched: Callable[[Reader], Reader]) -> Outcome:
        """Collective. One greedy answer to each held-out prompt. The loss is minus the reward."""
        engine, rows = self._engine, self._data.held_out.rows
        mine = rows[share(len(rows), engine.part.job.grid.dp, engine.part.position.replica).slice]
        asked, greedy = [(row, (row.row,)) for row in mine], replace(self._sampling, temperature=0.0)
        with engine.computing_with_centre():
            rollouts = self._roll_out(asked, greedy, engine.ranks.world)
        if rollouts is None:
            return Outcome(0.0, 0, 0, interrupted=True)
        own = sum(each.reward for each in rollouts), sum(len(each.completion_ids) for each in rollouts)
        reward, length = engine.ranks.dp.sum(own).tolist()
        sums = {"reward_sum": reward, "length_sum": length, "answers": len(rows)}
        return Outcome(-reward, len(rows), round(length), sums=sums)
