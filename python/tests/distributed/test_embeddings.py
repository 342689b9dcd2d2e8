import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pinion
import pinion.nn
from ranks import init, on_ranks, rank
from support import EXAMPLES, KVSERVER, finish, reserved_port, started


@pytest.fixture
def address(start):
    return start(servers=2).address


@pytest.mark.parametrize("backend", ["pinion", "gloo"])
@on_ranks(3)
def test_a_synchronous_step_is_that_of_one_process_on_the_whole_batch(address, backend):
    init(backend)
    os.environ["PINION_TOKEN"] = "test"
    client, every = pinion.Client(address), torch.arange(50)

    def model(key, sync):
        torch.manual_seed(0)
        bag = pinion.nn.EmbeddingBag(client, pinion.Table(key, 5, "normal"), pinion.Adam(0.1, eps=1e-3), sync=sync)
        return torch.nn.Sequential(bag, torch.nn.Linear(5, 1))

    shared, whole = model("shared", True), model(f"whole {rank()}", False)
    parallel = DistributedDataParallel(shared)
    for ids in torch.randint(50, (10, 12, 3)):
        parallel(ids[rank() :: 3]).square().mean().backward()
        whole(ids).square().mean().backward()
        for each in (shared, whole):
            each[0].step()
            torch.optim.SGD(each.parameters(), 0.1).step()
            each.zero_grad()
    bag, before = shared[0], client.pull_rows(whole[0].table, every)
    torch.testing.assert_close(client.pull_rows(bag.table, every), before, atol=1e-4, rtol=1e-4)

    bag.optimizer, before = pinion.SGD(3), client.pull_rows(bag.table, every)
    if rank() == 2:  # The others have no gradient.
        bag(every[:1, None]).sum().backward()
    bag.step()
    torch.testing.assert_close(client.pull_rows(bag.table, every), before - (every == 0)[:, None].float())

    dist.barrier()
    bag.optimizer = pinion.Adagrad()
    bag(every[:1, None]).sum().backward()
    with pytest.raises(pinion.MismatchError, match="optimiser adam"):
        bag.step(save={"step": 1})
    assert pinion.nn.load(client, "step") is None


def test_the_dlrm_example_reaches_pytorchs_loss_though_all_is_killed(tmp_path):
    steps = 40
    with reserved_port() as port:
        address = f"127.0.0.1:{port}"
        serve = [KVSERVER, "serve", "--listen", address, "--data", tmp_path]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
        train = [*torchrun, EXAMPLES / "dlrm.py", "--steps", str(steps)]

        def reach(step):
            with pinion.Client(address) as client:
                while (pinion.nn.load(client, "trainer") or {"step": 0})["step"] < step:
                    assert job.poll() is None, job.stderr.read()
                    time.sleep(0.05)

        with started(serve) as server, started(train, PINION_SCHEDULER=address) as job:
            reach(5)
            server.kill()
            server.wait()
            with started(serve):  # The job outlives that.
                reach(15)
                for child in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split():
                    os.kill(int(child), signal.SIGKILL)
        with started(serve), started(train, PINION_SCHEDULER=address) as job:
            report = finish(job)[0]
    first, ours, theirs = map(float, re.findall(r"\d[\d.]*", report))
    assert 15 <= first < steps
    assert ours == pytest.approx(theirs, abs=2e-4)
    assert ours < 0.62
