import contextlib
import re
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import pinion
import pinion.ddp
from ddp_options import OPTIONS
from support import EXAMPLES, KVSERVER, finish, reserved_port, run, started


def test_weights_match_gloo(tmp_path):
    logs, weights = {}, {}
    for backend in ("pinion", "gloo"):
        command = [sys.executable, EXAMPLES / "digits.py", "--epochs", "5", "--backend", backend, "--save", tmp_path / backend]
        logs[backend] = run(command, GLOO_SOCKET_IFNAME="lo")
        weights[backend] = torch.load(tmp_path / backend)
    assert "gradients went over shm" in logs["pinion"]
    assert float(re.findall(r"([\d.]+)%", logs["pinion"])[-1]) > 85
    torch.testing.assert_close(weights["pinion"], weights["gloo"], rtol=0, atol=0)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "rendezvous").as_uri(), rank=0, world_size=1)
    yield DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    torch.distributed.destroy_process_group()


def test_a_group_of_other_workers_is_refused(start, model):
    first, second = start(workers=2).workers
    model.register_comm_hook(pinion.ddp.State(first, "model"), pinion.ddp.hook)
    handle = second.start_push_pull({"model workers": torch.ones(1, dtype=torch.int64)})
    with pytest.raises(pinion.InvalidError, match="has 1 ranks, and 2 workers"):
        model(torch.ones(4)).backward()
    handle.wait()


@pytest.mark.usefixtures("model")
def test_the_timeout_holds_when_the_last_bucket_is_skipped(start):
    first, _ = start(workers=2).workers
    network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    network.forward = network[1].forward
    model = DistributedDataParallel(network, bucket_cap_mb=0.001, find_unused_parameters=True, skip_all_reduce_unused_params=True)
    state = pinion.ddp.State(first, timeout=0.2)
    state._met = 0  # The other worker takes part in nothing, not even in being counted.
    model.register_comm_hook(state, pinion.ddp.hook)
    with pytest.raises(pinion.TimeoutError, match=r'"ddp 0" for worker 1'):
        model(torch.ones(64)).sum().backward()


def test_every_option_gives_gloos_weights(tmp_path):
    with pinion.Scheduler(workers=3) as scheduler, pinion.Server(scheduler.address), contextlib.ExitStack() as stack:
        command = [sys.executable, Path(__file__).with_name("ddp_options.py"), scheduler.address, (tmp_path / "store").as_uri()]
        for process in [stack.enter_context(started([*command, str(rank), "3"], GLOO_SOCKET_IFNAME="lo")) for rank in range(3)]:
            assert finish(process)[0].splitlines() == list(OPTIONS)


def test_training_outlives_a_server_and_a_worker(tmp_path):
    def train(folder, disturb):
        with reserved_port() as port, contextlib.ExitStack() as stack:
            serve = [KVSERVER, "serve", "--listen", f"127.0.0.1:{port}", "--workers", "2"]
            example = [sys.executable, EXAMPLES / "elastic.py", "--scheduler", f"127.0.0.1:{port}", "--folder", folder, "--steps", "120"]
            commands = [serve, [*example, "--rank", "0"], [*example, "--rank", "1"]]
            processes = [stack.enter_context(started(command, GLOO_SOCKET_IFNAME="lo")) for command in commands]
            log = []
            for line in processes[1].stdout:
                log.append(line)
                if (victim := disturb.pop(line.strip(), None)) is not None:
                    time.sleep(0.01)
                    processes[victim].kill()
                    processes[victim].wait()
                    processes[victim] = stack.enter_context(started(commands[victim], GLOO_SOCKET_IFNAME="lo"))
            for process in processes[1:]:
                finish(process)
        return [torch.load(folder / f"weights{rank}.pt") for rank in range(2)], [line for line in log if "regrouping:" in line]

    expected, _ = train(tmp_path / "calm", {})
    weights, regroupings = train(tmp_path / "disturbed", {"step 10": 0, "step 30": 0, "step 50": 2})
    assert len(regroupings) == 1, regroupings  # Only the loss of the worker shows.
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
