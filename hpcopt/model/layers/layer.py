"""A decoder layer: sublayers that each read the residual stream and add to it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hpcopt.backend.ops import Array
from hpcopt.integers import ceil_div
from hpcopt.layout.spans import Span, share
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tensor, Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.layers.attention import Attention
from hpcopt.model.layers.norm import Norm
from hpcopt.model.layers.sublayer import Sublayer
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Needs
from hpcopt.model.weights import OpenParamGroup, carve


def _in_tiles(ctx: Context, sublayer: Sublayer) -> bool:
    """Then a record holds one tile, and backward fills it again."""
    return sublayer.tokenwise and ctx.tile_rows is not None


def _tiles(
    ctx: Context, sublayer: Sublayer, batch: MicroBatch, saved: Saved
) -> Iterator[tuple[slice, MicroBatch, Saved]]:
    if not (sublayer.tokenwise and ctx.tile_rows):
        yield slice(None), batch, saved
        return
    count = ceil_div(max(batch.size, batch.most_tokens if sublayer.routed else 0), ctx.tile_rows)
    for index in range(count):
        rows = share(batch.size, count, index)
        kept = {name: x if name in sublayer.keeps_whole else x[: rows.size] for name, x in saved.items()}
        yield rows.slice, batch.tile(index, rows.slice), kept


def _forward(
    ctx: Context, sublayer: Sublayer, unit: OpenParamGroup, x: Array, saved: Saved, batch: MicroBatch
) -> None:
    for rows, tile, kept in _tiles(ctx, sublayer, batch, saved):
        sublayer.forward_inner(ctx, unit, tile, x[rows], kept)
        sublayer.forward_output(ctx, unit, tile, kept, x[rows])


def _backward(
    ctx: Context,
    sublayer: Sublayer,
    unit: OpenParamGroup,
    x: Array,
    d_out: Array,
    saved: Saved,
    batch: MicroBatch,
) -> None:
    for rows, tile, kept in _tiles(ctx, sublayer, batch, saved):
        if _in_tiles(ctx, sublayer):
            sublayer.forward_inner(ctx, unit, tile, x[rows], kept)
        sublayer.backward(ctx, unit, tile, x[rows], d_out[rows], kept)


def _run(ctx: Context, sublayer: Sublayer, batch: MicroBatch, work: Callable[[MicroBatch], None]) -> None:
    if sublayer.routed:
        ctx.on_host(work)
    else:
        work(batch)


@dataclass(frozen=True)
class Branch:
    """x + after(sublayer(before(x))), or without `after`, x + scale * sublayer(before(x))."""

    before: Norm | None
    sublayer: Sublayer
    after: Norm | None = None
    scale: float = 1.0
    joins: Norm | None = None
    """Then it reads what the branch before it read, and the sum of their results passes through this norm."""

    def __post_init__(self) -> None:
        assert self.scale == 1 if self.after else not self.joins

    @property
    def norms(self) -> list[Norm]:
        return [norm for norm in (self.before, self.after, self.joins) if norm]

    @property
    def changes_output(self) -> bool:
        """Then the gradient of the sublayer's output is not that of the residuals, and needs a buffer."""
        return bool(self.after) or self.scale != 1

    def needs(self, shard: Shard, tuning: Tuning) -> Needs:
        needs, (residuals, rstd) = self.sublayer.needs(shard, tuning), Norm.kept(shard)
        tokenwise, whole = self.sublayer.tokenwise, self.sublayer.keeps_whole
        own = {
            name: kept._replace(tokenwise=tokenwise, whole=name in whole) for name, kept in needs.kept.items()
        }
        output = {"output": residuals, "output_rstd": rstd} if self.after else {}
        output |= {"joined": residuals, "joined_rstd": rstd} if self.joins else {}
        return replace(needs, kept={"input": residuals, "input_rstd": rstd} | own | output)

    def enter(
        self,
        ctx: Context,
        unit: OpenParamGroup,
        batch: MicroBatch,
        x: Array,
        delta: Array | None,
        saved: Saved,
    ) -> Array:
        """Keeps x + delta, and returns all rows of the sublayer's input."""
        kept = saved["input"]
        if self.joins and delta is not None:
            ctx.ops.combine(saved["joined"], 1.0, delta)
            delta = None
        if self.before:
            self.before.forward(ctx, unit, batch, x, delta, kept, saved["input_rstd"])
        else:
            ctx.ops.combine(kept, 1.0, x, float(delta is not None), delta)
            ctx.ops.combine(ctx.stream.own(batch), 1.0, kept)
        return ctx.stream.gather(batch)

    def leave(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved) -> Array:
        """Returns what the branch adds to the rank's own rows."""
        out = ctx.stream.reduce(batch)
        if self.after:
            self.after.forward(ctx, unit, batch, out, None, saved["output"], saved["output_rstd"])
        elif self.scale != 1:
            ctx.ops.combine(out, self.scale, out)
        if self.joins:
            self.joins.forward(ctx, unit, batch, saved["joined"], out, saved["joined"], saved["joined_rstd"])
        return out

    def join_backward(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved) -> Array:
        """Returns the gradient of both branches' results."""
        assert self.joins
        d_residuals = ctx.stream.own_gradient(batch)
        ctx.ops.fill_zero(d_sum := carve(ctx.arrays["model.d_joined"], *d_residuals.shape))
        self.joins.backward(ctx, unit, d_residuals, saved["joined"], saved["joined_rstd"], d_sum)
        return d_sum

    def leave_backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved, d_result: Array
    ) -> Array:
        """Returns all rows of the gradient of the sublayer's output, given the own rows of the branch's."""
        if not self.changes_output:
            return ctx.stream.whole_gradient(batch)
        d_out = carve(ctx.arrays["model.d_branch"], *ctx.stream.whole(batch).shape)
        d_own = d_out[batch.own_rows.slice]
        if self.after:
            ctx.ops.fill_zero(d_own)
            self.after.backward(ctx, unit, d_result, saved["output"], saved["output_rstd"], d_own)
        else:
            ctx.ops.combine(d_own, self.scale, d_result)
        return ctx.stream.gathered(d_out)

    def enter_backward(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved) -> None:
        """Takes the partial gradient of the sublayer's input from the stream, and adds to the residuals'."""
        d_x, d_residuals = ctx.stream.reduce(batch), ctx.stream.own_gradient(batch)
        if self.before:
            self.before.backward(ctx, unit, d_x, saved["input"], saved["input_rstd"], d_residuals)
        else:
            ctx.ops.combine(d_residuals, 1.0, d_residuals, 1.0, d_x)


@dataclass(frozen=True)
class Layer:
    prefix: str
    """Its tensors are named `<prefix>.<number>.<name>`."""
    branches: tuple[Branch, ...]
    scalar: str = ""
    """The name of a buffer that multiplies its output."""

    @property
    def sublayers(self) -> list[Sublayer]:
        return [branch.sublayer for branch in self.branches]

    @property
    def attentions(self) -> list[Attention]:
        return [sublayer for sublayer in self.sublayers if isinstance(sublayer, Attention)]

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(attention.window for attention in self.attentions)

    @property
    def cuts_short(self) -> bool:
        """Whether `recompute` may stop before the last sublayer's output. A norm after it keeps that output."""
        return not self.branches[-1].after

    def tensors(self, shard: Shard, tuning: Tuning, number: int) -> list[FusedParamSpec]:
        prefix = f"{self.prefix}.{number}."
        entries = [norm.tensors(shard, tuning, prefix) for branch in self.branches for norm in branch.norms]
        for sublayer in self.sublayers:
            entries += sublayer.tensors(shard, tuning, prefix)
        if self.scalar:
            scalar = Tensor(prefix + self.scalar, (1,), (Span(0, 1),), "ones", is_buffer=True)
            entries.append(FusedParamSpec(self.scalar, (scalar,), "replicated", tuning.base_role))
        return entries

    def _scale(self, unit: OpenParamGroup) -> float:
        return float(unit.constant(self.scalar)[0]) if self.scalar else 1.0

    def forward(
        self,
        ctx: Context,
        unit: OpenParamGroup,
        batch: MicroBatch,
        x: Array,
        delta: Array | None,
        records: Sequence[Saved],
        recompute: bool = False,
    ) -> tuple[Array, Array]:
        """Input and output are each an array and what is yet to be added to it, which the next norm does.

        `recompute` only fills the records, for a layer whose output is not needed again.
        """
        for branch, saved in zip(self.branches, records, strict=True):
            sublayer, normed = branch.sublayer, branch.enter(ctx, unit, batch, x, delta, saved)
            if recompute and self.cuts_short and saved is records[-1]:
                if not _in_tiles(ctx, sublayer):
                    inner = partial(sublayer.forward_inner, ctx, unit, x=normed, saved=saved)
                    _run(ctx, sublayer, batch, inner)
                break
            _run(ctx, sublayer, batch, partial(_forward, ctx, sublayer, unit, normed, saved))
            x, delta = saved["input"], branch.leave(ctx, unit, batch, saved)
        if (scale := self._scale(unit)) == 1 or recompute:
            return x, delta
        ctx.ops.combine(delta, scale, x, scale, delta)
        return delta, None

    def backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, records: Sequence[Saved]
    ) -> None:
        normed, d_result = ctx.stream.whole(batch), (d_residuals := ctx.stream.own_gradient(batch))
        if (scale := self._scale(unit)) != 1:
            ctx.ops.combine(d_residuals, scale, d_residuals)
        for branch, saved in zip(self.branches[::-1], records[::-1], strict=True):
            if branch.joins:
                d_result = branch.join_backward(ctx, unit, batch, saved)
            sublayer, d_out = branch.sublayer, branch.leave_backward(ctx, unit, batch, saved, d_result)
            d_result = d_result if branch.joins else d_residuals
            if _in_tiles(ctx, sublayer) or sublayer.needs_input(unit):
                branch.enter(ctx, unit, batch, saved["input"], None, saved)
            _run(ctx, sublayer, batch, partial(_backward, ctx, sublayer, unit, normed, d_out, saved))
            branch.enter_backward(ctx, unit, batch, saved)
