import re
import sys

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import pinion
import pinion.ddp
from support import EXAMPLES, run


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


def test_the_mean_is_pinions_and_a_lost_worker_fails_the_backward_pass(start, model):
    first, second = start(workers=2).workers
    model.register_comm_hook(pinion.ddp.State(first, "model"), pinion.ddp.hook)
    handle = second.start_push_pull({"model 0": torch.full((4,), 3.0)}, mean=True)
    model(torch.ones(4)).backward()
    handle.wait()
    assert model.module.weight.grad.tolist() == [[2] * 4]
    second.close()
    with pytest.raises(Exception, match="worker 1"):
        model(torch.ones(4)).backward()
