import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pinion
from pinion.distributed import Reader, Writer
from ranks import init, on_ranks, rank


@pytest.fixture
def address(start):
    return start(servers=2).address


def connect(address):
    os.environ["PINION_TOKEN"] = "test"
    return pinion.Client(address)


def model(seed):
    torch.manual_seed(seed)
    made = nn.Sequential(nn.Linear(101, 700), nn.Tanh(), nn.Linear(700, 2), nn.BatchNorm1d(2))
    return made.to(torch.bfloat16)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def whole(state):
    return {key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in state.items()}


@on_ranks(5)
def test_fsdp_on_three_ranks_publishes_to_tensor_parallel_on_two_and_to_a_plain_reader(address, provider):
    init()
    client, trainers, engines = connect(address), dist.new_group([0, 1, 2]), dist.new_group([3, 4])
    if rank() < 3:
        sharded = fully_shard(model(0), mesh=DeviceMesh.from_group(trainers, "cpu"))
    else:
        sharded = parallelize_module(model(9), DeviceMesh.from_group(engines, "cpu"), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for step in (1, 2):
        want = [None]
        if rank() < 3:
            if step == 2:
                sharded[0].weight.data.to_local().view(-1)[::50] += 1
            state, writer = sharded.state_dict() | {"step": step}, Writer(client, "policy", metadata={"step": step})
            if step == 1:
                dcp.save(state, storage_writer=writer, process_group=trainers)
            else:
                dcp.async_save(state, storage_writer=writer, process_group=trainers).result()
            assert writer.version == step
            want = [whole(sharded.state_dict())]
        else:
            state, reader = sharded.state_dict() | {"step": 0}, Reader(client, "policy", after=step - 1, timeout=60)
            dcp.load(state, storage_reader=reader, process_group=engines)
            assert (reader.version, reader.version.metadata, state["step"]) == (step, {"step": step}, step)
            share = reader.version.moved_bytes / reader.version.bytes
            assert share < 0.05 if provider == "tcp" and step == 2 else 0.49 < share < 0.52
        dist.broadcast_object_list(want)
        if rank() >= 3:
            assert_same(whole(sharded.state_dict()), want[0])
        if rank() == 4:
            plain, wide = model(9), model(9).float()
            assert client.fetch("policy", plain.state_dict()) == step
            assert_same(plain.state_dict(), want[0])
            dcp.load(wide.state_dict(), storage_reader=Reader(client, "policy"), no_dist=True)
            assert_same(wide.state_dict(), plain.float().state_dict())
        dist.barrier()


@on_ranks(2)
def test_ranks_load_the_same_version_if_one_comes_between_their_looks(address):
    init()
    client, state = connect(address), {"w": torch.zeros(3)}

    class Late(Reader):
        def read_metadata(self):
            if rank() == 0:
                client.publish("m", {"w": torch.full([3], 1.0)})
                found = super().read_metadata()
            dist.barrier()
            if rank() == 1:
                client.publish("m", {"w": torch.full([3], 2.0)})
                found = super().read_metadata()
            return found

    dcp.load(state, storage_reader=Late(client, "m"))
    assert state["w"].tolist() == [2, 2, 2]
    with pytest.raises(dcp.CheckpointException, match='unknown name "n"'):
        dcp.load(state, storage_reader=Reader(client, "n"))


@on_ranks(3, killed=2)
def test_nothing_appears_if_a_rank_dies(address):
    init()
    client, sharded = connect(address), fully_shard(model(0))
    with pytest.raises(pinion.InvalidError, match="DTensor"):
        client.publish("policy", sharded.state_dict())

    class Dying(Writer):
        def write_data(self, plan, planner):
            if rank() == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().write_data(plan, planner)

    with pytest.raises((RuntimeError, dcp.CheckpointException)):
        dcp.save(sharded.state_dict(), storage_writer=Dying(client, "policy", timeout=1))
    assert client.versions() == []
