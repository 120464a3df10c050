"""A run as pure data, and one rank's part of it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import cast

from hpcopt.config.settings import Settings
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP32, PRECISIONS, DType, Place
from hpcopt.layout.grid import Grid, Position
from hpcopt.layout.holders import Holders
from hpcopt.layout.sharding import tensor_table
from hpcopt.layout.spans import Span, chunk_elements, cut, intersect, share
from hpcopt.layout.spec import ModelSpec, Shard
from hpcopt.layout.state import StateSpec
from hpcopt.layout.tensors import COPY_GROUPS, ROLES, CopyGroup, FusedParam, Role, TensorTable, Tuning
from hpcopt.layout.zero import ZeroSplit, band_rows, bucket_limit


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    settings: Settings
    """With the defaults filled in, and a device that is not `auto`."""
    grid: Grid

    @property
    def dtype(self) -> DType:
        return PRECISIONS[self.settings.precision]

    @property
    def low_precision(self) -> bool:
        return self.dtype != FP32

    @property
    def router_loss_weight(self) -> float:
        if (weight := self.settings.router_loss_weight) is not None:
            return weight
        return self.spec.mixture.loss_weight if self.spec.mixture and self.settings.from_scratch else 0.0

    @property
    def steers_routers(self) -> bool:
        """Whether the biases that steer sigmoid routers follow the experts' load. A loaded model's stay."""
        mixture, settings = self.spec.mixture, self.settings
        return bool(mixture and mixture.sigmoid) and settings.from_scratch and settings.method == "full"

    @property
    def has_router_losses(self) -> bool:
        return bool(self.router_loss_weight or self.settings.router_z_loss)

    @property
    def routed_ahead(self) -> int:
        """The micro-batches that run forward twice in a step, for the routers' losses."""
        return self.micro_batches - (self.grid.pp == 1) if self.has_router_losses else 0

    @property
    def offload_place(self) -> Place:
        return "host" if self.settings.device == "cuda" and self.settings.offload_dir is None else "file"

    @property
    def grad_sync_size(self) -> int:
        """The holders of a shard that sum one gradient: those of some neighbouring replicas."""
        return self.settings.grad_sync_size(self.grid.dp) * self.grid.cp

    @property
    def holders(self) -> Holders:
        return Holders(self.grad_sync_size, self.grid.ep, self.grid.cp)

    @property
    def matrix_ranks(self) -> int:
        """Those, of all shards. Where an optimizer needs whole matrices, they share out those of their stage."""
        return self.grad_sync_size * self.grid.tp

    @property
    def group_ranks(self) -> int:
        """The holders of a shard that divide a strategy's exchange among them."""
        return self.grad_sync_size if self.settings.has_centre else 1

    @property
    def has_shares(self) -> bool:
        """Whether the ranks in lockstep divide any state among them."""
        return self.settings.zero or self.group_ranks > 1

    @property
    def zero3(self) -> bool:
        """Whether they divide the weights too, and gather them for each use."""
        return self.settings.zero_stage == 3 and self.grad_sync_size > 1

    @property
    def band_rows(self) -> int | None:
        """The rows of a token table that are gathered at once."""
        return band_rows(self.spec, self.grid.tp) if self.zero3 else None

    @property
    def exchange_size(self) -> int:
        """The holders of a shard that exchange the same part of it."""
        return self.grid.dp_cp_size // self.group_ranks

    @property
    def sync_groups(self) -> int:
        """What the strategy sees: sync groups, or without them the replicas."""
        return self.grid.dp // self.settings.group_size

    @property
    def batch_tokens(self) -> int:
        """Of a micro-batch."""
        return self.settings.micro_batch_size * self.settings.sequence_tokens

    @property
    def micro_tokens(self) -> int:
        """The rows that one rank holds of them."""
        return ceil_div(self.settings.micro_batch_size * self.settings.computed_tokens, self.grid.cp)

    @property
    def micro_batches(self) -> int:
        """The most that a replica runs in a step."""
        sequences = share(self.settings.global_batch_size, self.grid.dp, 0).size
        return ceil_div(sequences, self.settings.micro_batch_size)

    @cached_property
    def whole_table(self) -> TensorTable:
        return tensor_table(self.spec, Tuning.of(self.settings))

    @cached_property
    def teacher(self) -> "Job | None":
        """A model that runs forward beside this one: --teacher, or for --kl-beta this one as it began."""
        settings = self.settings
        if settings.kl_beta:
            return replace(self, settings=settings.restating(kl_beta=0.0))
        if (spec := settings.facts.teacher) is None:
            return None
        whole = settings.knowing(teacher=None, token_ids=()).restating(method="full")
        return Job(cast(ModelSpec, spec), whole, self.grid)

    def parts(self) -> list["RankSpec"]:
        """Those of the first replica. All holders of a shard declare the same buffers."""
        grid = self.grid
        return [
            RankSpec(self, Position(0, stage, shard)) for stage in range(grid.pp) for shard in range(grid.tp)
        ]


@dataclass(frozen=True)
class RankSpec:
    """What one rank holds."""

    job: Job
    position: Position

    @cached_property
    def shard(self) -> Shard:
        grid, at = self.job.grid, self.position
        return Shard.of(self.job.spec, grid.tp, at.shard, grid.cp, grid.ep, at.replica % grid.ep)

    @cached_property
    def table(self) -> TensorTable:
        job, at = self.job, self.position
        place = job.grid.tp, job.grid.pp, at.stage, at.shard, job.grid.ep, at.replica % job.grid.ep
        return tensor_table(job.spec, Tuning.of(job.settings), *place)

    @property
    def teacher(self) -> "RankSpec | None":
        return RankSpec(self.job.teacher, self.position) if self.job.teacher else None

    @property
    def slots(self) -> int:
        """Micro-batches that are between their forward and their backward at once, under 1F1B."""
        return min(self.job.grid.pp - self.position.stage, self.job.micro_batches)

    def rows(self, tokens: int) -> Span:
        """The tokens of a micro-batch whose residuals this rank holds."""
        if self.job.settings.sequence_parallel:
            return share(tokens, self.job.grid.tp, self.position.shard)
        return Span(0, tokens)

    @property
    def chunk(self) -> int:
        return min(chunk_elements(), self.table.size("trained"))

    @cached_property
    def copies(self) -> dict[CopyGroup, list[Span]]:
        """What each group sums of the trained state, since its other ranks hold that too."""
        return {
            group: self.table.trained_spans(partial(FusedParam.is_summed_over, group=group))
            if group == "ends" or self.job.grid.tp > 1
            else []
            for group in COPY_GROUPS
        }

    @cached_property
    def _splits(self) -> dict[Role, ZeroSplit]:
        job, table, splits = self.job, self.table, {}
        limits = (
            bucket_limit(job.settings, job.grad_sync_size),
            bucket_limit(job.settings, job.grad_sync_size // job.grid.ep),
        )
        for role in ROLES:
            copies = list(chain(*self.copies.values())) if role == "trained" else []
            experts = table.spans(role, lambda block: block.rule == "expert") if job.grid.ep > 1 else []
            splits[role] = ZeroSplit(table, role, job.holders, limits, job.band_rows, copies, experts)
        return splits

    def split(self, role: Role = "trained") -> ZeroSplit:
        return self._splits[role]

    @cached_property
    def buckets(self) -> list[Span]:
        """The trained state, cut into the pieces that replicas exchange."""
        if self.job.has_shares or self.job.grid.ep > 1:
            return self.split().buckets
        return list(cut([Span(0, self.table.size("trained"))], self.chunk))

    @property
    def member(self) -> int:
        return self.position.replica // self.job.settings.group_size

    @property
    def holder(self) -> int:
        """Its number among the ranks that hold this shard."""
        return self.job.grid.holder(self.position)

    @cached_property
    def lockstep_share(self) -> list[Span]:
        """This rank's part of each bucket, among those that it is in lockstep with."""
        return self.split().shares(self.buckets, self.holder % self.job.grad_sync_size)

    @property
    def updated(self) -> list[Span]:
        """The trained state that this rank's optimizer updates."""
        return self.lockstep_share if self.job.settings.zero else self.buckets

    def held(self, spec: StateSpec) -> list[Span]:
        """What this rank keeps of a state that is laid out like the trained weights, in pieces of at most a chunk."""
        spans = self.lockstep_share if spec.sharded else self.buckets
        return intersect(spans, self.table.trained_spans(spec.covers)) if spec.skips_matrices else spans

    def share_of(self, role: Role) -> list[Span]:
        """What this rank keeps of a state that is sharded."""
        if role == "trained":
            return self.lockstep_share
        return self.split(role).held_by(self.holder % self.job.grad_sync_size)
