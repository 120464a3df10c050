"""The experiments' tables and plots."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import mean

from matplotlib.axes import Axes

from benchmarks.strategies.runs import Run


def report_losses(runs: Mapping[str, Run], axes: Axes) -> None:
    rows: defaultdict[tuple[str, str], list[tuple[Run, Run]]] = defaultdict(list)
    for name, run in runs.items():
        kind, text, seed = name.split(".")
        if sync := runs.get(f"sync.{text}.{seed}"):
            rows[kind, text].append((run, sync))
    print(
        "| run | text | held-out loss by seed | above sync | sent_bytes | on the interfaces | sync's over that |"
    )
    print("|---" * 7 + "|")
    for (kind, text), pairs in rows.items():
        losses, (run, sync) = [run.loss for run, _ in pairs], pairs[0]
        above, counted = mean(losses) / mean(sync.loss for _, sync in pairs) - 1, run.interface_bytes
        # A ring's traffic grows with hosts - 1.
        usual = sync.interface_bytes * (run.hosts - 1) / (sync.hosts - 1)
        traffic = f"{counted / 1e6:,.0f} MB | {usual / counted:.1f}" if counted else " | "
        print(
            f"| {kind} | {text} | {', '.join(f'{loss:.4f}' for loss in losses)} | {above:+.1%} "
            f"| {run.summary['sent_bytes'] / 1e6:,.0f} MB | {traffic} |"
        )
        if counted:
            steps, _, curve = zip(*run.curve(), strict=True)
            axes.semilogx([counted * step / steps[-1] for step in steps], curve, marker=".", label=kind)
    axes.set(xlabel="bytes on the interfaces", ylabel="held-out loss")


def report_times(runs: Mapping[str, Run], axes: Axes) -> None:
    goal = max(run.loss for run in runs.values())
    print(f"| run | tokens/s | of the same without a limit | final held-out loss | seconds to {goal:.3f} |")
    print("|---" * 5 + "|")
    for name, run in runs.items():
        if name.endswith("-unlimited"):
            continue
        speed, free = run.summary["tokens_per_s"], runs.get(f"{name}-unlimited")
        kept = f"{speed / free.summary['tokens_per_s']:.0%}" if free else ""
        print(f"| {name} | {speed:,.0f} | {kept} | {run.loss:.3f} | {run.seconds_to(goal):.1f} |")
        _, seconds, losses = zip(*run.curve(), strict=True)
        axes.plot(seconds, losses, marker=".", label=name)
    axes.set(xlabel="seconds of training", ylabel="held-out loss", xlim=(0, None))
