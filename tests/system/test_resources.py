import math

import pytest

from hpcopt.system import resources

MEMINFO = {"proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 500 kB"}
V2, V1 = "sys/fs/cgroup/job", "sys/fs/cgroup/memory/job"


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        (MEMINFO, 512_000),
        (
            MEMINFO
            | {"proc/self/cgroup": "0::/job/step", f"{V2}/step/memory.max": "max"}
            | {f"{V2}/step/memory.current": "10", f"{V2}/memory.max": "9000", f"{V2}/memory.current": "4000"}
            | {f"{V2}/memory.stat": "anon 3000\ninactive_file 700\nactive_file 300"},
            6000,
        ),
        (
            MEMINFO
            | {"proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/job"}
            | {f"{V1}/memory.limit_in_bytes": "9000", f"{V1}/memory.usage_in_bytes": "4000"},
            5000,
        ),
    ],
    ids=["unknown", "no limit", "a limit on the parent cgroup", "cgroup v1"],
)
def test_free_bytes(files, expected, tmp_path):
    assert resources.free_bytes(tree(tmp_path, files)) == expected


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "400000 100000"}, 0.5),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "300", "cpu/job/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_the_tightest_cpu_quota_counts(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    assert resources.cpu_quota(tree(tmp_path, files)) == cores
