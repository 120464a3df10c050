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

    @classmethod
    def arrange(cls, launched: Group, node: Group, grid: Grid) -> "Ranks":
        with launched.agreed():
            if node.size % grid.tp:
                raise InputError(
                    f"--tp {grid.tp} would split a layer across nodes, since a node has {node.size} of the "
                    f"ranks. Start a multiple of {grid.tp} ranks on each node, or use --pp between nodes."
                )
        world = launched.split(0, key=node.bcast(launched.rank))
        at = grid.position(world.rank)
        line = at.replica * grid.tp + at.shard
        between = 0 if at.stage == grid.pp - 1 else at.stage
        return cls(
            world=world,
            position=at,
            tp=world.split(at.replica * grid.pp + at.stage),
            pipeline=world.split(line),
            ends=world.split(line * grid.pp + between),
            replica=world.split(at.replica),
            dp=world.split(at.stage * grid.tp + at.shard),
        )

    @property
    def leads(self) -> bool:
        """Whether this rank decides for its replica."""
        return self.replica.rank == 0

    def free(self) -> None:
        for group in (self.tp, self.pipeline, self.ends, self.replica, self.dp, self.world):
            group.free()
