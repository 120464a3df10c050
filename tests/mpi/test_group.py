import time

import numpy as np
import pytest

from hpcopt.comm.mailbox import Mailbox
from hpcopt.comm.ranks import Ranks
from hpcopt.errors import InputError
from hpcopt.layout.grid import Grid


def test_objects_are_broadcast_and_gathered(group):
    assert group.bcast({"from": group.rank}) == {"from": 0}
    assert group.allgather("x" * group.rank) == ["x" * rank for rank in range(group.size)]


def test_numbers_are_summed_as_fp64_whatever_each_rank_passes(world):
    assert world.sum([1, 0] if world.rank else [0.5, 2**-40]).tolist() == [3.5, 2**-40]


def test_an_array_keeps_its_type_and_its_values(group):
    values = np.array([2**60 + 1, group.rank], np.int64)
    total = group.sum(values)
    assert total.tolist() == [group.size * (2**60 + 1), sum(range(group.size))]
    assert values.tolist() == [2**60 + 1, group.rank]


def test_the_largest_of_each_number(world):
    assert world.max([world.rank, -world.rank, 2**60 + world.rank]) == [3, 0, 2**60 + 3]


def test_a_split_orders_ranks_by_key_and_keeps_the_clock(world):
    half = world.split(world.rank % 2, key=-world.rank)
    before = world.clock.seconds
    assert half.allgather(world.rank) == [[2, 0], [3, 1]][world.rank % 2]
    assert world.clock.seconds > before
    half.free()


@pytest.mark.parametrize("failing", [[0], [2], [1, 3]], ids=str)
def test_the_first_failing_ranks_error_reaches_every_rank(world, failing):
    with pytest.raises(InputError, match=f"only on {failing[0]}") as caught, world.agreed():
        if world.rank in failing:
            raise InputError(f"only on {world.rank}")
    assert caught.value.shared


def test_work_is_done_once_and_all_get_its_result_or_its_error(world):
    done = []

    def work():
        done.append(world.rank)
        return "result"

    def fail():
        raise InputError("no result")

    assert world.once(work) == "result"
    assert world.allgather(done) == [[0], [], [], []]
    with pytest.raises(InputError, match="no result"):
        world.once(fail)


def test_tp_groups_stay_within_a_node_however_ranks_were_placed(world):
    node = world.split(world.rank % 2)
    ranks = Ranks.arrange(world, node, Grid.over(4, 2, 1))
    assert ranks.world.rank == [0, 2, 1, 3][world.rank]
    assert ranks.tp.allgather(world.rank % 2) == [world.rank % 2] * 2
    ranks.free()
    node.free()


def test_a_layer_is_not_split_across_nodes(world):
    node = world.split(int(world.rank == 3))
    with pytest.raises(InputError, match="--tp 2 would split a layer across nodes"):
        Ranks.arrange(world, node, Grid.over(4, 2, 1))
    node.free()


def test_mail_is_posted_without_waiting_and_arrives_in_each_senders_order(world):
    mailbox, large = (
        Mailbox(world, tag=5),
        bytes(1 << 20),
    )  # Too large for MPI to send before it is asked for.
    for number in range(3):
        mailbox.post(0, (world.rank, number, large))
    world.barrier()
    if world.rank == 0:
        taken = [mailbox.take() for _ in range(12)]
        assert sorted(taken, key=lambda message: message[0]) == [
            (r, n, large) for r in range(4) for n in range(3)
        ]
    mailbox.flush()
    assert not mailbox.has_mail()


def test_mail_is_seen_only_by_its_rank_and_under_its_tag(world):
    mailbox, other = Mailbox(world, tag=5), Mailbox(world, tag=6)
    if world.rank == 1:
        mailbox.post(2, "hello")
        mailbox.flush()
    while world.rank == 2 and not mailbox.has_mail():
        time.sleep(0.001)
    world.barrier()
    assert not other.has_mail()
    assert mailbox.has_mail() == (world.rank == 2)
    if world.rank == 2:
        assert mailbox.take() == "hello" and not mailbox.has_mail()
