"""The groups that a rank belongs to."""

from dataclasses import dataclass

from hpcopt.comm.group import Group
from hpcopt.errors import InputError
from hpcopt.layout.grid import Grid, Position


@dataclass(frozen=True)
class Ranks:
    world: Group
    """Numbered node by node, whatever order the launcher used."""
    position: Position
    tp: Group
    pipeline: Group
    ends: Group
    """The first and last stage; a stage between them is alone in it."""
    replica: Group
    dp: Group
    """The ranks that hold the same shard."""
    member: Group
    """All ranks of this rank's sync group, which without --sync-group is its replica."""
    group: Group
    """Those of `dp` within the sync group."""
    peers: Group
    """Those of `dp` that have the same place in their sync groups."""

    @classmethod
    def arrange(cls, launched: Group, node: Group, grid: Grid, group_size: int = 1) -> "Ranks":
        with launched.agreed():
            if node.size % grid.tp:
                raise InputError(
                    f"--tp {grid.tp} would split a layer across nodes, since a node has {node.size} of the "
                    f"ranks. Start a multiple of {grid.tp} ranks on each node, or use --pp between nodes."
                )
        world = launched.split(0, key=node.bcast(launched.rank))
        at = grid.position(world.rank)
        line = at.replica * grid.tp + at.shard
        shard, (member, place) = at.stage * grid.tp + at.shard, divmod(at.replica, group_size)
        between = 0 if at.stage == grid.pp - 1 else at.stage
        return cls(
            world=world,
            position=at,
            tp=world.split(at.replica * grid.pp + at.stage),
            pipeline=world.split(line),
            ends=world.split(line * grid.pp + between),
            replica=world.split(at.replica),
            dp=world.split(shard),
            member=world.split(member),
            group=world.split(shard * grid.dp + member),
            peers=world.split(shard * group_size + place),
        )

    @property
    def leads(self) -> bool:
        """Whether this rank decides for its replica."""
        return self.replica.rank == 0

    def free(self) -> None:
        for group in reversed(vars(self).values()):
            if isinstance(group, Group):
                group.free()
