"""Each replica answers prompts with the weights that it trains, and scores them: for a step, or held out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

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
from hpcopt.strategy.base import Figures
from hpcopt.training.setup.prompt_data import PromptData, Task
from hpcopt.training.setup.session import Session

_TEXTS = ("source", "prompt", "completion")


class Rollout(NamedTuple):
    prompt_ids: list[int]
    completion_ids: list[int]
    """With the stop token, if one was drawn."""
    reward: float | None
    texts: dict[str, Any]
    log_p: Sequence[float] = ()

    def to_json(self) -> dict[str, Any]:
        ids = {"prompt_ids": self.prompt_ids, "completion_ids": self.completion_ids}
        return self.texts | ids | ({} if self.reward is None else {"reward": self.reward})


def as_sequence(group: Sequence[Rollout], keeps_all: bool = False, shares: bool = False) -> Rollouts:
    """Without a teacher or a reference, an answer whose advantage is 0 has no gradient."""
    rewards = np.array([each.reward or 0.0 for each in group])
    tokens, targets, weights, log_p, edges = list[int](), list[int](), list[float](), list[float](), [0]
    for each, advantage in zip(group, advantages(rewards).tolist(), strict=True):
        if advantage or keeps_all:
            tokens += each.prompt_ids + each.completion_ids[:-1]
            targets += [NO_TARGET] * (len(each.prompt_ids) - 1) + each.completion_ids
            weights += [advantage] * len(each.completion_ids)
            log_p += each.log_p
            edges.append(len(tokens))
    if not tokens:  # A micro-batch cannot be empty.
        tokens, targets, edges = group[0].prompt_ids[:1], [NO_TARGET], [0, 1]
    return Rollouts(
        np.array(tokens, np.int32),
        np.array(targets, np.int32),
        np.array(edges, np.int32),
        shared=len(group[0].prompt_ids) - 1 if shares and weights else 0,
        advantages=np.array(weights, np.float32),
        log_p=np.array(log_p),
        rewards=rewards,
        completion_tokens=sum(len(each.completion_ids) for each in group),
    )


class Sampler:
    def __init__(self, session: Session, task: Task) -> None:
        self._session, self._engine, self._held_out = session, session.engine, task.prompts
        settings, ranks = session.job.settings, session.engine.ranks
        self._generator, self._prompts = Generator(session.engine), Prompts(task.policy, settings, (), None)
        self._sampling = Sampling(settings.max_new_tokens, settings.temperature, seed=settings.seed)
        self._together = ranks.world if session.engine.strategy.lockstep else ranks.member
        with ranks.world.agreed():
            scores = ranks.tp.rank == 0 and settings.reward
            self._rewards = (session.rewards or Rewards(settings.reward)) if scores else None
        self.records: list[dict[str, Any]] = []
        """The last batch's lines of rollouts.jsonl, from all replicas that sum a gradient with this one."""

    def _answers(self, asked: Sequence[tuple[Prompt, tuple[int, ...]]], sampling: Sampling) -> list[Answer]:
        """Some are missing if the run was interrupted."""
        engine, stops, done = self._engine, self._prompts.tokenizer.stop_tokens, list[Answer]()
        positions = engine.part.job.settings.seq_len
        batch = Batch(self._generator, self._generator.sequences, sampling, stops, positions)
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
        records = [self._prompts.record(each.prompt, each.tokens, each.stopped) for each in answers]
        drawn = [each.tokens + ([] if each.stop is None else [each.stop]) for each in answers]
        rewards: Sequence[float | None] = [None] * len(answers)
        if self._rewards:
            scored = [
                self._prompts.scored(each.prompt, each.tokens, record)._replace(completion_ids=list(ids))
                for each, record, ids in zip(answers, records, drawn, strict=True)
            ]
            rewards = [total(own) or 0.0 for own in self._rewards.score(scored)]
        texts = [{name: record[name] for name in _TEXTS if name in record} for record in records]
        return [
            Rollout(each.prompt.ids, ids, reward, own, each.log_p)
            for each, ids, reward, own in zip(answers, drawn, rewards, texts, strict=True)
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
        job, train = self._session.job, cast(PromptData, self._session.corpus).train
        first, stop = self._session.sequences_of(step)
        mine, size = share(stop - first, job.grid.dp, replica), job.settings.num_generations
        # The key is the place in the run, so a resume or another layout draws the same numbers.
        prompts = {place: train.prompt(place) for place in range(*mine.shifted(first))}
        asked = [(prompt, (place, number)) for place, prompt in prompts.items() for number in range(size)]
        if (rollouts := self._roll_out(asked, self._sampling, self._together)) is None:
            return None
        own = [each.to_json() for each in rollouts] if self._engine.ranks.tp.rank == 0 else []
        self.records = [record for theirs in self._together.gather(own) for record in theirs]
        how = bool(job.teacher), job.settings.facts.shares_prompts
        return lambda index: as_sequence(rollouts[(index - mine.start) * size :][:size], *how), mine

    def evaluate(self, loss: Callable[[], Outcome]) -> tuple[Outcome, Figures]:
        """Collective. Gives each held-out prompt its likeliest answer. `loss` is for a run on given targets."""
        engine, rows, settings = self._engine, self._held_out, self._session.job.settings
        mine = share(len(rows), engine.part.job.grid.dp, engine.part.position.replica)
        asked = [(row, (row.row,)) for row in rows[mine.slice]]
        with engine.computing_with_centre():
            rollouts = self._roll_out(asked, replace(self._sampling, temperature=0.0), engine.ranks.world)
        if rollouts is None:
            return Outcome(0.0, 0, 0, interrupted=True), {}
        own = sum(each.reward or 0.0 for each in rollouts), sum(len(each.completion_ids) for each in rollouts)
        reward, length = (engine.ranks.dp.sum(own) / len(rows)).tolist()
        figures = {"eval_completion_tokens": length} | ({"eval_reward": reward} if settings.reward else {})
        if settings.on_policy:
            read = self._session.beating(lambda n: as_sequence([rollouts[n - mine.start]], keeps_all=True))
            return engine.evaluate(read, len(rows)), figures
        return Outcome(-reward, 1, 0) if settings.samples else loss(), figures
