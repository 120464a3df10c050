import json
import os
from unittest import mock

import numpy as np

from hpcopt.cluster import doctor
from hpcopt.comm.group import Group
from tests.support.launch import hpcopt


def test_under_a_launcher(tmp_path):
    done = hpcopt(2, "doctor", "--dir", tmp_path, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["ok"] and [rank["rank"] for rank in report["ranks"]] == [0, 1]
    assert {finding["check"] for finding in report["findings"]} >= {
        "versions",
        "gpu",
        "allreduce",
        "rma",
        "write",
    }
    assert not list(tmp_path.iterdir())


def test_alone_with_a_folder_that_is_not_there(tmp_path):
    done = hpcopt(0, "doctor", "--dir", tmp_path / "none")
    assert done.returncode == 1
    assert "problem  write" in done.stdout and "Give --dir a folder" in done.stdout
    assert done.stdout.endswith("1 problem found.\n")


def problems(world, folder, check):
    versions = doctor.versions() | {"numpy": str(world.rank)}
    with mock.patch.object(doctor, "versions", lambda: versions):
        checks = doctor.Doctor(world, folder).checks()
    add = Group.sum
    with mock.patch.object(Group, "sum", lambda group, x: add(group, x) + np.float32(group.rank == 1)):
        return [(found.text, found.remedy) for found in checks[check]() if found.level == "problem"]


def test_a_wrong_sum_on_one_rank_and_differing_versions_are_problems(cluster, tmp_path):
    for check, text in [("allreduce", "is wrong"), ("versions", "has numpy 1")]:
        [(found, remedy)] = cluster.run(2, problems, tmp_path, check)[0]
        assert text in found and remedy


def launcher_problems(world, folder):
    with mock.patch.object(doctor, "launched_as", lambda: (0, 1)):
        return problems(world, folder, "launcher")


def test_another_mpis_launcher_on_the_path_is_a_problem(cluster, tmp_path):
    counts = []
    for version in ("mpirun (Open MPI) 4.1.4", "HYDRA build details:"):
        (tmp_path / "mpirun").write_text(f"#!/bin/sh\necho '{version}'\n")
        (tmp_path / "mpirun").chmod(0o755)
        env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        counts.append(len(cluster.run(1, launcher_problems, tmp_path, env=env)[0]))
    assert sorted(counts) == [0, 1]
