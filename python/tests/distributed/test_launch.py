"""The ways to start and end a job, each in new interpreters."""

import contextlib
import os
import re
import sys
import textwrap

import torch.distributed as dist

from ranks import MINUTE, on_ranks, rank
from support import EXAMPLES, finish, reserved_port, run, script, started

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
TORCHRUN.append("--rdzv-endpoint=127.0.0.1:0")


def test_importing_torch_loads_nothing_and_changes_nothing():
    source = """
        import sys, torch.distributed as dist
        assert "pinion" not in sys.modules
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.group.WORLD.name(), dist.is_backend_available("pinion"))
        dist.destroy_process_group()
        import pinion.distributed
        print("libpinion" in open("/proc/self/maps").read())
    """
    assert run(script(source), GLOO_SOCKET_IFNAME="lo") == "gloo True\nFalse\n"


def test_the_example_under_torchrun():
    out = run([*TORCHRUN, EXAMPLES / "train.py"], OMP_NUM_THREADS=1)
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", out))
    assert last < first / 10


def test_torchrun_restarts_a_job_on_the_same_store(tmp_path):
    source = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("pinion")
        total = torch.ones(1)
        dist.all_reduce(total)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(1)
        dist.destroy_process_group()
        dist.init_process_group("pinion")
        dist.all_reduce(total, async_op=True).get_future().then(lambda _: os.write(1, b"%d\\n" % total.item()))
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    assert run([*TORCHRUN, "--max-restarts=1", tmp_path / "job.py"], OMP_NUM_THREADS=1) == "4\n4\n"


def test_spawned_ranks_need_no_setting_and_no_token(tmp_path):
    """The ranks may listen on every address here, so they get a network of their own."""
    source = """
        import os, sys
        import pinion.distributed
        import torch, torch.distributed as dist

        def main(rank, folder):
            os.environ["HOME"] = os.environ["XDG_CONFIG_HOME"] = f"{folder}/home/{rank}"
            dist.init_process_group("pinion", f"file://{folder}/store", rank=rank, world_size=2)
            total = torch.ones(1)
            dist.all_reduce(total)
            os.write(1, b"%d\\n" % total.item())

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, (sys.argv[1],), 2)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    assert run([*alone, sys.executable, tmp_path / "job.py", tmp_path], PINION_TOKEN="", TORCH_DEVICE_BACKEND_AUTOLOAD=0) == "2\n2\n"
    assert not (tmp_path / "home").exists()


def test_under_slurm_a_program_ends_with_calls_under_way():
    source = """
        import os, torch, torch.distributed as dist
        rank = int(os.environ["SLURM_PROCID"])
        dist.init_process_group("pinion", rank=rank, world_size=int(os.environ["SLURM_NTASKS"]))
        tensor = torch.full((500_000,), rank + 1)
        if rank == 0:
            dist.broadcast(tensor, 0, async_op=True)
            dist.isend(tensor[:1] + 4, 1)
        else:
            dist.recv(first := tensor[:1].clone(), 0)
            dist.broadcast(tensor, 0)
            print(first.item(), tensor.max().item(), dist.group.WORLD.stats()["providers"])
    """
    with reserved_port() as port, contextlib.ExitStack() as stack:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "PINION_LISTEN": "127.0.0.1:0", "PINION_PROVIDER": "tcp"}
        job |= {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "localhost"}
        processes = [stack.enter_context(started(script(source), **job, SLURM_PROCID=i, SLURM_LOCALID=i)) for i in range(2)]
        assert [finish(process)[0] for process in processes] == ["", "5 1 ['tcp']\n"]


@on_ranks(3)
def test_a_store_with_stale_keys():
    store = dist.FileStore(f"{os.environ['STORES']}/kept", 3)
    own = dist.PrefixStore("cpu/", dist.PrefixStore("0/", store))
    if rank() == 0:  # A job was killed while it was starting.
        own.set("pinion/invitation", f"{own.add('pinion/tickets', 5)} stale")
        store.set("ready", "")
    store.wait(["ready"])
    for _ in range(5):
        dist.init_process_group("pinion", store=store, rank=rank(), world_size=3, timeout=MINUTE)
        dist.destroy_process_group()
    assert own.add("pinion/tickets", 0) == 5 + 5 * 2
    assert own.get("pinion/invitation") == b"0"
