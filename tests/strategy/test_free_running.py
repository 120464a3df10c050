import json
import time
from unittest import mock

import numpy as np
import pytest

from hpcopt import Optimizer
from hpcopt.comm.window import Window
from tests.strategy.free_running import race, sleep_through
from tests.support.launch import hpcopt, python

OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_osc": "^sm,ucx",
}
ONE_THREAD = {"MPI4PY_RC_THREAD_LEVEL": "funneled"}


@pytest.mark.parametrize(("replicas", "bound"), [(4, 0), (4, 2), (6, 12)])
def test_the_centre_is_the_start_plus_the_applied_pushes(cluster, replicas, bound):
    totals = cluster.run(replicas, race, 40, bound, env={"HPCOPT_CHUNK_ELEMENTS": "700"})[0]
    assert [replica["pushes"] + replica["dropped"] for replica in totals["replicas"]] == [40] * replicas


def test_the_others_advance_while_a_windows_owner_sleeps(cluster, tmp_path):
    cluster.run(3, sleep_through, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("env", "owner", "said"),
    [
        (OVER_TCP, "sleeps", "with threads"),
        (ONE_THREAD, "sleeps", "without threads"),
        (OVER_TCP | ONE_THREAD, "polls", "without threads"),
        ({"MPI4PY_RC_THREAD_LEVEL": "serialized"}, "sleeps", "without threads"),
    ],
    ids=["tcp", "one thread", "tcp and one thread", "the user's calls hold no lock"],
)
def test_other_set_ups_of_mpi(tmp_path, env, owner, said):
    done = python(2, "-m", "mpi4py", "-m", "tests.strategy.free_running", tmp_path, owner, env=env)
    assert (done.returncode, done.stdout) == (0, f"passed {said}\n"), done.stderr


@pytest.mark.long
@pytest.mark.parametrize("layout", ["tp", "pp"])
def test_a_command_needs_only_serialized_since_rank_and_thread_take_turns(train, layout):
    values = train.settings(strategy="async", save_every="4", eval_every=5, **{layout: 2})
    run_file = train.folder / "run.toml"
    run_file.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items()))
    done = python(4, "-m", "tests.strategy.turns", "train", "--config", run_file)
    assert done.returncode == 0, done.stderr


@pytest.mark.long
def test_at_that_level_a_busy_rank_is_served_over_tcp(tmp_path):
    done = hpcopt(2, "doctor", "--dir", tmp_path, "--json", env=OVER_TCP)
    assert [found["level"] for found in json.loads(done.stdout)["findings"] if found["check"] == "rma"] == [
        "ok"
    ]


def _with_a_slow_pull(world, values):
    """Rank 0's reads are made at the last moment, long after rank 1 could have taken its push."""
    late, flush = [], Window.flush

    def flushing(window):
        for read in [read for read in late if read[0] is window]:
            Window.get(*read)
        flush(window)
        late[:] = [
            read for read in late if read[0] is not window
        ]  # Only now, since the progress thread looks.

    slow = {"fetch": lambda *read: late.append(read), "has_fetched": lambda _: not late, "flush": flushing}
    x, plain = np.zeros(512), {"optimizer": "sgd", "momentum": 0, "weight_decay": 0, "learning_rate": 1}
    with (
        mock.patch.multiple(Window, **slow),
        mock.patch("hpcopt.strategy.background_async.atomic_accesses_block", return_value=True),
        Optimizer([x], world.comm, strategy="async", overlap=1, **plain, **values) as optimizer,
    ):
        for gradient in (-1.0, 0.0):
            if world.rank == 0:
                optimizer.step([np.full_like(x, gradient)])
            world.barrier()
            optimizer.poll()
            time.sleep(0.05)
            world.barrier()
        return x


@pytest.mark.parametrize("values", [{"compress": "int8"}, {}], ids=["packed", "posted"])
def test_a_push_that_overtakes_its_pull_counts_once(cluster, values):
    np.testing.assert_allclose(cluster.run(2, _with_a_slow_pull, values)[0], 0.5, rtol=1e-2)
