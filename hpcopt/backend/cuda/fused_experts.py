"""Routing and the experts' elementwise operations on the shipped kernels."""

from hpcopt.backend.cuda.launch import VECTOR, WARP, Kernels, row_threads
from hpcopt.backend.cuda.libraries import address
from hpcopt.backend.ops import Array, Gating, Glu, Routing
from hpcopt.integers import ceil_div

SORT_THREADS = 256


def _weighing(gating: Gating) -> tuple[int, int, float]:
    return int(gating.renormalise), int(gating.sigmoid), float(gating.scale)


def _shaping(glu: Glu) -> tuple[float, ...]:
    return *map(float, glu[:4]), int(glu.squashes_weights)


class FusedExperts:
    def __init__(self, kernels: Kernels) -> None:
        self._launch, self._dtype = kernels.launch, kernels.dtype

    def _on_scores(self, name: str, blocks: int, threads: int, routing: Routing, *rest: float) -> None:
        scores = map(address, (routing.scores, routing.log_totals, routing.picks))
        sizes = routing.scores.shape[1], *scores, routing.picks.shape[1]
        self._launch(name, self._dtype, blocks, threads, (), *sizes, *rest)

    def route(self, routing: Routing, gating: Gating, bias: Array | None, sums: Array) -> None:
        (tokens, experts), groups = routing.scores.shape, (gating.groups, gating.kept_groups)
        self._on_scores("pick_experts", tokens, WARP, routing, int(gating.sigmoid), *groups, address(bias))
        results = routing.places, routing.tokens, routing.experts, routing.weights, routing.starts, sums
        rest = tokens, *_weighing(gating), *map(address, results)
        self._on_scores("sort_picks", experts, SORT_THREADS, routing, *rest)

    def route_backward(
        self, d_weights: Array, first_row: int, routing: Routing, gating: Gating, d_sums: Array
    ) -> None:
        own = address(d_weights), int(first_row), len(d_weights)
        rest = address(routing.places), *own, *_weighing(gating), address(d_sums)
        self._on_scores("route_backward", len(routing.picks), WARP, routing, *rest)

    def _by_row(self, name: str, like: Array, arrays: tuple[Array, Array], *rest: float) -> None:
        rows, width = like.shape
        self._launch(name, like.dtype, rows, row_threads(width), tuple(map(address, arrays)), width, *rest)

    def sum_picks(self, x: Array, places: Array, first_row: int, out: Array, accumulate: bool) -> None:
        rest = places.shape[1], int(first_row), len(x), int(accumulate)
        self._by_row("sum_picks", out, (x, out), address(places), *rest)

    def weighted_swiglu(self, gate_up: Array, weights: Array, out: Array, glu: Glu) -> None:
        self._by_row("weighted_swiglu", out, (gate_up, out), address(weights), *_shaping(glu))

    def weighted_swiglu_backward(self, d_out: Array, gate_up: Array, weights: Array, glu: Glu) -> None:
        self._by_row("weighted_swiglu_backward", d_out, (d_out, gate_up), address(weights), *_shaping(glu))

    def add_expert_bias(
        self, x: Array, experts: Array, first: int, biases: Array, weights: Array | None
    ) -> None:
        self._by_row("add_expert_bias", x, (x, biases), address(experts), int(first), address(weights))

    def expert_bias_backward(
        self, d_out: Array, experts: Array, first: int, d_biases: Array, weights: Array | None
    ) -> None:
        (held, width), arrays = d_biases.shape, (address(d_out), address(d_biases))
        grid, rest = (held, ceil_div(width, WARP * VECTOR)), (address(experts), int(first), address(weights))
        self._launch("expert_bias_backward", d_out.dtype, grid, 2 * WARP, arrays, width, *rest, len(d_out))

    def expert_bias_dots(
        self, d_out: Array, experts: Array, first: int, biases: Array, d_weights: Array
    ) -> None:
        self._by_row(
            "expert_bias_dots", d_out, (d_out, biases), address(experts), int(first), address(d_weights)
        )
