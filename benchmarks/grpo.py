"""Seconds until GRPO reaches a held-out reward, beside TRL's trainer with the same settings and cores."""

import argparse
import json
import random
import resource
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.measure import GIB, KEEP_MEMORY, SMOLLM2, run

MODEL = f"{SMOLLM2}-Instruct"
GOAL, EVAL_EVERY, MAX_NEW_TOKENS, HELD_OUT, ROWS = 0.8, 3, 16, 64, 864
NAMES = ["Anna", "Ben", "Carl", "Dora", "Emma", "Finn", "Gina", "Hugo"]
PEER_PROMPTS = 2
"""Of a micro-batch. More take far more memory."""
Rows = list[dict[str, str]]


class Reached(Exception):
    pass


class Curve:
    def __init__(self) -> None:
        self.started, self.points = time.monotonic(), list[tuple[int, float, float]]()

    def add(self, step: int, reward: float) -> None:
        self.points.append((step, reward, time.monotonic() - self.started))
        if reward > GOAL:
            raise Reached


def questions() -> Rows:
    pick, rows = random.Random(0), []
    for _ in range(ROWS):
        (a, b, c), ages, asked = pick.sample(NAMES, 3), pick.sample(range(10, 99), 3), pick.randrange(3)
        facts = f"{a} is {ages[0]}, {b} is {ages[1]} and {c} is {ages[2]}."
        rows.append({"prompt": f"{facts} How old is {(a, b, c)[asked]}?", "answer": str(ages[asked])})
    return rows


def ours(rows: Rows, folder: Path, curve: Curve) -> None:
    import hpcopt

    def on_step(line: dict[str, Any]) -> None:
        if "eval_reward" in line:
            curve.add(line["step"], line["eval_reward"])

    hpcopt.fit(
        model=MODEL, objective="grpo", data=rows[HELD_OUT:], eval_data=rows[:HELD_OUT], reward="final_number",
        max_new_tokens=MAX_NEW_TOKENS, eval_every=EVAL_EVERY, keep_best=False, output_dir=folder / "ours",
        precision="bf16", on_step=on_step, quiet=True,
    )  # fmt: skip


def peer(rows: Rows, folder: Path, curve: Curve) -> None:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from hpcopt.data.rewards import BUILT_IN, Scored
    from hpcopt.store.plan_file import read_plan

    def score(text: str, answer: str) -> float:
        return BUILT_IN["final_number"](Scored("", None, text, [], {}, text, answer)) or 0.0

    def final_number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        return [score(chat[0]["content"], own) for chat, own in zip(completions, answer, strict=True)]

    class Greedy(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step % EVAL_EVERY:
                return
            tokenizer, asked = trainer.processing_class, [row["prompt"] for row in chats[:HELD_OUT]]
            inputs = tokenizer.apply_chat_template(
                asked, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            with torch.no_grad(), torch.autocast("cpu", enabled=config.bf16):
                ids = trainer.model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
            texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            curve.add(state.global_step, sum(map(score, texts, (row["answer"] for row in rows))) / HELD_OUT)

    s = read_plan(folder / "ours" / "plan.h5").settings
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    config = GRPOConfig(
        str(folder / "peer"),
        num_generations=s.num_generations,
        per_device_train_batch_size=PEER_PROMPTS * s.num_generations,
        gradient_accumulation_steps=s.global_batch_size // PEER_PROMPTS,
        max_completion_length=MAX_NEW_TOKENS,
        max_steps=s.max_steps,
        learning_rate=s.learning_rate,
        lr_scheduler_type=s.lr_schedule,
        warmup_steps=s.warmup_steps,
        weight_decay=s.weight_decay,
        gradient_checkpointing=False,
        bf16=s.precision == "bf16",
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        use_cpu=True,
        report_to="none",
    )
    trainer = GRPOTrainer(
        MODEL, final_number, config, Dataset.from_list(chats[HELD_OUT:]), callbacks=[Greedy()]
    )
    trainer.train()


SIDES = {"hpcopt": ours, "TRL": peer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    if side := parser.parse_args().side:
        curve = Curve()
        with suppress(Reached):
            SIDES[side[0]](questions(), Path(side[1]), curve)
        print("\n" + json.dumps([curve.points, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]))
        return
    with tempfile.TemporaryDirectory() as folder:
        for name in SIDES:
            words = (
                *KEEP_MEMORY * (name == "TRL"),
                sys.executable,
                "-m",
                "benchmarks.grpo",
                "--side",
                name,
                folder,
            )
            points, peak = json.loads(run("env", *words).splitlines()[-1])
            rewards = ", ".join(f"{reward:.0%} at step {step}" for step, reward, _ in points)
            print(f"{name}: {points[-1][2]:.0f} s, {peak / GIB:.2f} GiB; held out {rewards}", flush=True)


if __name__ == "__main__":
    main()
