"""The groups that a rank belongs to."""

from dataclasses import dataclass, replace

from hpcopt.comm.group import Group
from hpcopt.errors import InputError
from hpcopt.layout.grid import Grid, Position
from hpcopt.layout.spec import kv_holders


@dataclass(frozen=True)
class Ranks:
    world: Group
    """Numbered node by node, whatever order the launcher used."""
    position: Position
    tp: Group
    kv: Group
    """Those of `tp` that hold the same KV head."""
    cp: Group
    """The ranks that hold the other tokens of a micro-batch."""
    pipeline: Group
    ends: Group
    """The first and last stage; a stage between them is alone in it."""
    replica: Group
    """The ranks that hold the model once, and work on the same tokens."""
    dp: Group
    """The ranks that hold the same shard: `cp` of every replica."""
    member: Group
    """All ranks of this rank's sync group, which without --sync-group is its replica."""
    group: Group
    """Those of `dp` within the sync group. Under `sync` each rank is alone in it."""
    peers: Group
    """Those of `dp` that have the same place in their sync groups."""
    matrices: Group
    """The ranks of this stage that sum one gradient, over all shards."""
    ep: Group
    """The ranks that split this shard's experts, and trade tokens."""
    experts: Group
    """Those that hold the same experts, and sum one gradient of them."""

    @classmethod
    def arrange(
        cls,
        launched: Group,
        node: Group,
        grid: Grid,
        group_ranks: int = 1,
        kv_heads: int | None = None,
        grad_sync_size: int = 1,
    ) -> "Ranks":
        """`group_ranks` is the size of `group`. Without `kv_heads`, no KV head is copied."""
        with launched.agreed():
            if node.size % grid.tp:
                raise InputError(
                    f"--tp {grid.tp} would split a layer across nodes, since a node has {node.size} of the "
                    f"ranks. Start a multiple of {grid.tp} ranks on each node, or use --pp between nodes."
                )
        world = launched.split(0, key=node.bcast(launched.rank))
        at = grid.position(world.rank)
        holder = grid.holder(at)
        line = holder * grid.tp + at.shard
        shard, (group, place) = at.stage * grid.tp + at.shard, divmod(holder, group_ranks)
        tp = world.split(world.rank // grid.tp)
        between = 0 if at.stage == grid.pp - 1 else at.stage
        return cls(
            world=world,
            position=at,
            tp=tp,
            kv=tp.split(kv_holders(kv_heads or grid.tp, grid.tp, at.shard)[1].start),
            cp=world.split(shard * grid.dp + at.replica),
            pipeline=world.split(line),
            ends=world.split(line * grid.pp + between),
            replica=world.split(holder),
            dp=world.split(shard),
            member=world.split(holder // max(group_ranks, grid.cp)),
            group=world.split(shard * grid.dp_cp_size + group),
            peers=world.split(shard * group_ranks + place),
            matrices=world.split(holder // grad_sync_size * grid.pp + at.stage),
            ep=world.split(grid.rank(replace(at, replica=at.replica - at.replica % grid.ep))),
            experts=world.split(
                (shard * grid.dp_cp_size + holder // grad_sync_size) * grid.ep + at.replica % grid.ep
            ),
        )

    @property
    def leads(self) -> bool:
        """Whether this rank decides for its replica."""
        return self.world.rank in self.leaders

    @property
    def leaders(self) -> range:
        return range(0, self.world.size, self.replica.size * self.cp.size)

    def free(self) -> None:
        for group in reversed(vars(self).values()):
            if isinstance(group, Group):
                group.free()
