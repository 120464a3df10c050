"""The objectives that sample or have a second model, on the stand-in against the CPU."""

import pytest

from tests.cuda_host.test_training import Run
from tests.support.rewarded import PROMPTS, reward_file
from tests.support.runs import marked_answers, small_config, write_config, write_rows

_SAMPLING = "--max-new-tokens 4 --num-generations 3"


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--objective kto", 1),
        ("--objective distill --teacher tiny --ignore-columns label --tp 2 --transport nccl", 2),
        (f"--objective distill --teacher tiny --on-policy {_SAMPLING} --ignore-columns n", 1),
        (f"--objective grpo --kl-beta 0.1 {_SAMPLING} --reward {{rewards}}:low", 1),
    ],
)
def test_the_losses_are_the_cpus(tmp_path, flags, ranks):
    data = write_rows(tmp_path / "rows.jsonl", PROMPTS if _SAMPLING in flags else marked_answers(12))
    model = write_config(tmp_path / "model", small_config(vocab_size=280, num_hidden_layers=1))
    flags = f"--model {model} --from-scratch --precision fp32 --max-steps 2 {flags}"
    flags = flags.format(rewards=reward_file(tmp_path))
    cpu = Run(tmp_path / "cpu", data, "cpu", flags.removesuffix("--transport nccl"), ranks)
    gpu = Run(tmp_path / "gpu", data, "cuda", flags, ranks, gpus=ranks)
    assert not gpu.summary["fallbacks"] and all(cpu.series("grad_norm"))
    for name in ("loss", "grad_norm"):
        assert gpu.series(name) == pytest.approx(cpu.series(name), rel=1e-4)
