"""Limits of cgroups, from a tree of files laid out as the kernel shows them."""

import psutil
import pytest

from tilepipe.planner.machine import machine_cores, machine_memory

MB = 10**6
NO_LIMIT_V1 = 9223372036854771712


@pytest.fixture
def process(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64))

    def lay_out(memberships, mounts, files):
        lines = ["22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw", "23 22 0:9 / /mnt/a\\040b rw - tmpfs  rw"]
        for root, folder, kind, options in mounts:
            lines.append(f"30 22 0:26 {root} {tmp_path / folder} rw,nosuid shared:4 - {kind} cgroup {options}")
        for name, text in {"cgroup": memberships, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return lay_out


@pytest.mark.parametrize("name", ["memory.max", "memory.high"])
@pytest.mark.parametrize("tightest", ["v2", "v2/slurm", "v2/slurm/job:7", "v2/slurm/job:7/step"])
def test_the_least_limit_of_any_ancestor_counts(process, tightest, name):
    files = {"v2/slurm/memory.max": 900 * MB, "v2/slurm/cpu.max": "900000 100000", "v2/other/memory.max": MB}
    files |= {"v2/slurm/job:7/step/memory.max": "max", "v2/slurm/job:7/step/cpu.max": "max 100000", "v2/memory.low": MB}
    files |= {f"{tightest}/{name}": 200 * MB, f"{tightest}/cpu.max": "125000 50000"}
    folder = process("0::/slurm/job:7/step", [("/", "v2", "cgroup2", "rw")], files)
    assert (machine_memory(folder), machine_cores(folder)) == (200 * MB, 3)


def test_version_1_has_a_tree_for_each_controller(process):
    mounts = [("/", "m", "cgroup", "rw,memory"), ("/", "c", "cgroup", "rw,cpu,cpuacct"), ("/", "u", "cgroup2", "rw")]
    files = {"m/job/memory.limit_in_bytes": 300 * MB, "m/job/step/memory.limit_in_bytes": NO_LIMIT_V1}
    files |= {"c/user/cpu.cfs_quota_us": 400000, "c/user/task/cpu.cfs_quota_us": -1, "m/user/memory.limit_in_bytes": MB}
    files |= {"c/user/cpu.cfs_period_us": 100000, "c/user/task/cpu.cfs_period_us": 100000}
    folder = process("5:cpuset:/\n4:memory:/job/step\n3:cpu,cpuacct:/user/task\n0::/", mounts, files)
    assert (machine_memory(folder), machine_cores(folder)) == (300 * MB, 4)


@pytest.mark.parametrize(("own", "limit"), [("/docker/ab", 500), ("/docker/ab/inner", 400), ("/elsewhere", 500)])
def test_a_container_sees_only_its_part_of_the_tree(process, own, limit):
    files = {"m/memory.limit_in_bytes": 500 * MB, "m/inner/memory.limit_in_bytes": 400 * MB}
    assert machine_memory(process(f"4:memory:{own}", [("/docker/ab", "m", "cgroup", "rw,memory")], files)) == limit * MB


def test_without_cgroups_the_machine_is_the_limit(process, tmp_path):
    assert (machine_memory(tmp_path), machine_cores(tmp_path)) == (psutil.virtual_memory().total, 64)
