"""A plan's figures as lines to read: the verdict in three lines, and then what it rests on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import get_args

from hpcopt.layout.buffers import Category, counted, format_bytes
from hpcopt.plan.hardware.rates import ASSUMED, MEASURED
from hpcopt.plan.output.figures import Figures
from hpcopt.plan.output.tables import byte_unit, duration, in_unit, number, percent, rate, table, time_unit
from hpcopt.plan.search.remedies import describe_remedies
from hpcopt.plan.search.search import PLAIN_MARGIN, RESIDENT_MARGIN
from hpcopt.pool.period import FEWEST_ROUNDS
from hpcopt.strategy.choice import STRATEGIES

_METHODS = {"full": "all weights trained", "lora": "LoRA", "qlora": "QLoRA"}
_OFFLOADED = {
    "activations": "activations",
    "optimizer": "optimizer state",
    "params": "all model state (weights, gradients, optimizer)",
}
_CATEGORIES = {
    "optimizer": "optimizer state",
    "strategy": "state of --strategy",
    "scratch": "workspace",
    "communication": "communication buffers",
}
_TIMES = {
    "compute_s": "forward and backward",
    "recompute_s": "recomputation",
    "update_s": "optimizer step",
    "offload_s": "waiting for offload",
    "tp_s": "tensor-parallel communication",
    "cp_s": "context-parallel communication",
    "ep_s": "expert-parallel communication",
    "pp_s": "pipeline communication",
    "bubble_s": "pipeline bubble",
    "dp_s": "data-parallel communication",
}
_WITHOUT = {
    "precision": "in fp32",
    "method": "with all weights trained",
    "recompute": "without recomputation",
    "offload_activations": "without --offload-activations",
    "sequence_parallel": "without sequence parallelism",
    "zero": "without ZeRO",
    "optimizer_bits": "with moments in 32 bits",
    "offload": "without offload",
    "tp": "without tensor parallelism",
    "cp": "without context parallelism",
    "ep": "without expert parallelism",
    "pp": "without the pipeline",
}
_GROUPS = {
    "tp": "tensor-parallel",
    "cp": "context-parallel",
    "ep": "expert-parallel",
    "pp": "pipeline",
    "dp": "data-parallel",
}


def _yes(value: object) -> str:
    return "yes" if value else "no"


def _on_gpu(plan: Figures) -> bool:
    return bool(plan["hardware"]["device"] == "cuda")


def _is_measured(plan: Figures) -> bool:
    return bool(plan["rates"]["origins"]["matmul"].startswith(MEASURED))


def describe_savings(saved: Mapping[str, int]) -> Iterator[str]:
    changes = [
        f"{format_bytes(abs(size))} {'more' if size > 0 else 'less'} {words}"
        for name, words in _WITHOUT.items()
        if (size := saved.get(name))
    ]
    if changes:
        yield f"  The fullest rank would need {', '.join(changes)}"


def describe_fit(plan: Figures) -> str:
    """In one line, for the start of a run."""
    used = percent(plan["utilization"])
    share = f"{used} of its GPU" if _on_gpu(plan) else f"and a node's ranks together use {used} of its memory"
    return f"Planned memory: {format_bytes(plan['peak_bytes'])} on the fullest rank, {share}"


def _fit(plan: Figures) -> str:
    hardware, tightest = plan["hardware"], plan["tightest"]
    model = PurePath(plan["model"]).name
    if plan["estimate"]:
        model = f"a model of {number(plan['parameters'] / 1e9)}B"
    devices = counted(hardware["ranks"], "GPU" if _on_gpu(plan) else "CPU rank")
    devices = f"{hardware['ranks']:,} x {hardware['gpu']}" if hardware["gpu"] else devices
    resource, needed, present = tightest["resource"], tightest["needed"], tightest["present"]
    if plan["fits"] and _on_gpu(plan):
        resource, needed, present = "GPU memory", plan["peak_bytes"], hardware["device_bytes"]
    holder = ("each GPU's" if hardware["ranks"] > 1 else "its") if resource == "GPU memory" else "a node's"
    kind = "" if resource == "GPU memory" else f" of {resource if _on_gpu(plan) else resource.split()[-1]}"
    need = f"{format_bytes(needed)} of {holder} {format_bytes(present)}{kind} ({percent(needed / max(1, present))})"
    if not present and plan["fits"]:
        need = f"{format_bytes(plan['node_host_bytes'])} a node"
    run = f"{model} ({_METHODS[plan['method']]}) on {devices}"
    if plan["fits"]:
        return f"Fits: {run} takes {need}"
    return f"Does not fit: {run} needs {need}; the limit is {plan['target_utilization']:.0%}"


def _axes(*plans: Figures) -> list[str]:
    unused = [name for name in ("cp", "ep") if all(plan["layout"].get(name, 1) == 1 for plan in plans)]
    return [name for name in ("tp", "cp", "pp", "dp", "ep") if name not in unused]


def _grid(plan: Figures) -> str:
    sizes = [f"{name} {plan['layout'][name]:,}" for name in _axes(plan)]
    return f"{' x '.join(sizes[:-1])} ({sizes[-1]})" if "ep" in _axes(plan) else " x ".join(sizes)


def _offloaded(plan: Figures) -> list[str]:
    state = [] if plan["offload"] == "none" else [plan["offload"]]
    return ["activations", *state] if plan["offload_activations"] else state


def _layout(plan: Figures) -> str:
    segment, place = plan["recompute"], "disk" if plan["stages"][0]["file_bytes"] else "the host"
    away = " and ".join(_OFFLOADED[name] for name in _offloaded(plan))
    switches = {
        f"micro-batch {plan['micro_batch_size']}": True,
        "sequence parallel": plan["sequence_parallel"],
        f"ZeRO-{plan['zero_stage']}": plan["zero"],
        "full recomputation": segment == 1,
        f"full recomputation in segments of {segment} layers": segment > 1,
    }
    title = "Layout" if plan["fits"] else "Closest layout"
    chosen = ", ".join([_grid(plan), *(words for words, used in switches.items() if used)])
    return f"{title}: {chosen}; offloaded to {place}: {away}" if away else f"{title}: {chosen}"


def _speed(plan: Figures) -> str:
    if not plan["fits"]:
        return describe_remedies(plan["remedies"])
    length, seconds = "a billion tokens", 1e9 / plan["tokens_per_s"]
    hours = plan["gpu_hours_per_billion_tokens"]
    if plan["steps"]:
        length, seconds, hours = counted(plan["steps"], "step"), plan["total_s"], plan["gpu_hours"]
        if plan["last_step"] != plan["steps"]:
            length += f", up to step {plan['last_step']:,},"
    basis = "measured" if _is_measured(plan) else "assumed"
    return (
        f"Predicted at {basis} rates: {duration(plan['step_s'])} a step, "
        f"{number(plan['tokens_per_s'])} tokens/s, MFU {percent(plan['mfu'])}; "
        f"{length} in {duration(seconds)}{f', {number(hours)} GPU-hours' if hours else ''}"
    )


def _premises(plan: Figures) -> Iterator[str]:
    hardware = plan["hardware"]
    shape = " in a typical architecture, so all figures are an estimate" if plan["estimate"] else ""
    share = plan["trainable_parameters"] / plan["parameters"]
    adapters = (
        f"; adapters of rank {plan['lora_rank']} and alpha {plan['lora_alpha'] or 0:g} train "
        f"{plan['trainable_parameters']:,} ({share:.2%})"
    )
    is_sparse = plan["active_parameters"] < plan["parameters"]
    active = f", {plan['active_parameters']:,} active for a token" if is_sparse else ""
    yield f"Model: {plan['parameters']:,} parameters{active}{shape}{adapters if plan['lora_rank'] else ''}"
    each = counted(hardware["gpus_per_node"], "GPU")
    if not _on_gpu(plan):
        each = f"{counted(hardware['ranks_per_node'], 'rank')} of {counted(hardware['threads'], 'thread')}"
    host = format_bytes(hardware["host_bytes"]) if hardware["host_bytes"] else "an unknown amount"
    nodes = f"{hardware['nodes']:,} nodes, each" if hardware["nodes"] > 1 else "1 node"
    assumed = " (assumed)" if hardware["host_assumed"] else ""
    yield (
        f"Hardware: {nodes} with {each} and {host} of host memory{assumed}; "
        f"a plan may fill {plan['target_utilization']:.0%} of any memory"
    )
    strategy = (
        "" if STRATEGIES[plan["strategy"]].lockstep else f"; replicas are synchronised by {plan['strategy']}"
    )
    batches = "micro-batches" if plan["micro_batches"] > 1 else "micro-batch"
    yield (
        f"Global batch: {counted(plan['global_batch_size'], 'sequence')} of {plan['seq_len']:,} tokens in "
        f"{plan['precision']}, {plan['micro_batches']:,} {batches} per replica{strategy}"
    )


def _layouts(plan: Figures) -> Iterator[str]:
    layouts = plan["layouts"]
    memory = byte_unit(row["peak_bytes"] for row in layouts)
    time = time_unit(row["step_s"] for row in layouts)
    rows = [
        {
            **{name: row["layout"][name] for name in _axes(*layouts)},
            "micro-batch": row["micro_batch_size"],
            "seq. parallel": _yes(row["sequence_parallel"]),
            "ZeRO": row["zero_stage"] or "no",
            "recompute layers": row["recompute"] or "no",
            "offload": "+".join(_offloaded(row)) or "no",
            f"{memory.name} per rank": in_unit(row["peak_bytes"], memory),
            f"{time.name} per step": in_unit(row["step_s"], time),
            "tokens/s": f"{row['tokens_per_s']:,.0f}",
            "MFU": percent(row["mfu"]),
        }
        for row in layouts
    ]
    yield "Layouts that fit, the chosen one first:"
    yield from table([list(rows[0]), *(list(row.values()) for row in rows)])
    if not STRATEGIES[plan["strategy"]].lockstep:
        yield f"  With {plan['strategy']} the number of replicas affects the loss, so it is the largest that fits."
    if any(row["step_s"] < layouts[0]["step_s"] for row in layouts):
        margin = RESIDENT_MARGIN if _on_gpu(plan) or _is_measured(plan) else PLAIN_MARGIN
        yield f"  The simpler layout is chosen unless another is predicted to be {margin} times as fast."


def _stages(plan: Figures) -> Iterator[str]:
    unit = byte_unit(stage["peak_bytes"] for stage in plan["stages"])
    rows: list[list[object]] = [
        ["stage", "layers", "parameters", f"{unit.name} per rank", "activation checkpoints at layers"]
    ]
    for index, stage in enumerate(plan["stages"]):
        (first, stop), points = stage["layers"], stage["recompute_points"]
        shown = " ".join(map(str, [*points[:3], "...", points[-1]] if len(points) > 6 else points))
        peak = in_unit(stage["peak_bytes"], unit)
        rows.append([index, f"{first}-{stop - 1}", f"{stage['parameters']:,}", peak, shown])
    yield "Pipeline stages:"
    yield from table([row if plan["recompute"] else row[:-1] for row in rows])


def _memory(plan: Figures, verbose: bool) -> Iterator[str]:
    stage, on_gpu = max(plan["stages"], key=lambda stage: stage["peak_bytes"]), _on_gpu(plan)
    places = {"GPU" if on_gpu else "memory": stage["bytes"], "host": stage["host"], "disk": stage["file"]}
    places = {name: sizes | {"total": sum(sizes.values())} for name, sizes in places.items() if sizes}
    unit = byte_unit(sizes["total"] for sizes in places.values())
    titles = _CATEGORIES | {"runtime": "CUDA and libraries (assumed)" if on_gpu else "Python and libraries"}
    rows = [["", *places]]
    for category in (*get_args(Category), "runtime", "total"):
        if any(sizes.get(category) for sizes in places.values()):
            cells = (
                in_unit(sizes[category], unit) if category in sizes else "-" for sizes in places.values()
            )
            rows.append([titles.get(category, category), *cells])
    yield f"Memory of the fullest rank, in {unit.name}:"
    yield from table(rows)
    if verbose:
        yield f"  A node's ranks together need {format_bytes(plan['node_host_bytes'])} of host memory"
        yield from describe_savings(plan["saved_bytes"])
    kept, size = plan["kept_checkpoints"], format_bytes(plan["checkpoint_bytes"])
    total = f"; the run keeps {kept:,}, or {format_bytes(plan['kept_checkpoint_bytes'])}" if kept else ""
    yield f"  A checkpoint takes {size} of disk{total}"


def _time(plan: Figures, verbose: bool) -> Iterator[str]:
    step, times, unit = plan["step_s"], plan["time"], time_unit([plan["step_s"]])
    yield f"Time of a step, in {unit.name}; communication counts where computing does not hide it:"
    spent = {title: times[key] for key, title in _TIMES.items() if times.get(key)}
    yield from table([[title, in_unit(s, unit), percent(s / step)] for title, s in spent.items()])
    if plan["blocked_attention"]:
        yield "  Attention is priced without cuDNN, which cannot run it for this model, card and precision"
    sent = [
        f"{format_bytes(size)} to {_GROUPS[name]} peers" for name, size in plan["sent_bytes"].items() if size
    ]
    if verbose and sent:
        yield f"  In a step a rank sends {', '.join(sent)}"


def _pool(pool: Figures) -> Iterator[str]:
    yield f"A pool of {counted(pool['jobs'], 'job')}; the figures above are those of one job alone:"
    yield (
        f"  A push takes {format_bytes(pool['push_bytes'])}. If a node moves {rate(pool['node_bytes_per_s'], 'GB/s')} "
        f"GB/s (assumed), a round lasts {counted(pool['period'], 'step')} of each job, or {duration(pool['round_s'])}"
    )
    written, read = (format_bytes(round(pool[f"{way}_bytes_per_s"])) for way in ("written", "read"))
    calls = number(pool["metadata_calls_per_s"])
    yield f"  In a second the folder gets {written} of writes, {read} of reads and {calls} metadata calls"
    yield f"  Beside the checkpoints it holds up to {format_bytes(pool['folder_bytes'])}"
    if pool["rounds"] and pool["rounds"] < FEWEST_ROUNDS:
        yield f"  The run has only {counted(pool['rounds'], 'round')}, which harms its loss; use fewer jobs"


def _rates(plan: Figures) -> Iterator[str]:
    rates, hardware, stage = plan["rates"], plan["hardware"], plan["stages"][0]
    flop = "TFLOP/s" if _on_gpu(plan) else "GFLOP/s"
    shown = {"matmul": ("matmuls", flop), "attention": ("attention", flop), "memory": ("memory", "GB/s")}
    if hardware["ranks_per_node"] > 1:
        shown["within"] = "all-reduce within a node", "GB/s"
    if hardware["nodes"] > 1:
        shown["between"] = "network of a node", "GB/s"
    if plan["time"]["offload_s"]:
        place = "disk" if stage["file_bytes"] else "host"
        shown[place] = f"offload to {place}", "GB/s"
    rows = []
    for name, (title, unit) in shown.items():
        value, origin = rates[name], rates["origins"][name]
        value = value["bus_bandwidth"] if isinstance(value, dict) else value
        if origin == ASSUMED and (peak := rates["peaks"].get(name)):
            origin = f"assumed: {value / peak:.0%} of a peak of {rate(peak, unit)}"
        rows.append([f"{title}, {unit}", rate(value, unit), origin])
    yield "Rates of a rank:"
    yield from table(rows, last_is_text=True)
    if any(rates["origins"][name] == ASSUMED for name in shown.keys() - {"host", "disk"}):
        yield "  To measure them: `hpcopt bench compute comm --output bench.json`, then --calibration bench.json."


def _comparison(methods: Sequence[Figures]) -> Iterator[str]:
    unit, axes = byte_unit(method["peak_bytes"] for method in methods), _axes(*methods)
    columns = [
        {
            "": method["method"],
            "fits": _yes(method["fits"]),
            f"{unit.name} per rank": in_unit(method["peak_bytes"], unit),
            "share of the memory": percent(method["utilization"]),
            f"{unit.name} of host memory per node": in_unit(method["node_host_bytes"], unit),
            "adapter rank": method["lora_rank"] or "-",
            "trained parameters": f"{method['trainable_parameters']:,}",
            "share of the model": f"{method['trainable_share']:.2%}",
            " x ".join(axes): " x ".join(str(method["layout"][name]) for name in axes),
            "layers per recomputed segment": method["recompute"] or "-",
            "ZeRO stage": method["zero_stage"] or "no",
            "offload": "+".join(_offloaded(method)) or "no",
            "tokens/s": f"{method['tokens_per_s']:,.0f}",
            "speed relative to full": f"{method['speed_against_full']:.2f}",
        }
        for method in methods
    ]
    yield "Methods, each in its own best layout:"
    yield from table([[title, *(column[title] for column in columns)] for title in columns[0]])


def describe_plan(plan: Figures, verbose: bool = False) -> str:
    fits, sections = plan["fits"], list[Iterable[str]]()
    sections += [[_fit(plan), _layout(plan), _speed(plan)], _premises(plan)]
    sections += [_comparison(plan["methods"])] if "methods" in plan else []
    sections += [_memory(plan, verbose), _time(plan, verbose)] if fits else [_memory(plan, verbose)]
    sections += [_pool(plan["pool"])] if "pool" in plan else []
    if verbose:
        sections += [_stages(plan), _layouts(plan), _rates(plan)] if fits else [_stages(plan)]
    if plan["advice"]:
        sections.append(["Advice:", *(f"  - {line}" for line in plan["advice"])])
    if fits:
        sections.append(["To run it:", f"  {plan['command']}"])
    return "\n\n".join("\n".join(section) for section in sections)
