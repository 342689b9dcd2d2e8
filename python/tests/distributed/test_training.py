"""Scripts that name no backend train to the weights that they reach on Gloo."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import ddp_options
from ranks import on_ranks, rank, same_as_gloo


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8), nn.Linear(8, 7))


def weights(model):
    return {name: value.full_tensor() if isinstance(value, DTensor) else value.clone() for name, value in model.state_dict().items()}


def train(model, seed, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(seed)
    for _ in range(4):
        model(torch.randn(6, 8)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@on_ranks(3)
def test_ddp_with_each_option():
    same_as_gloo(lambda: {name: ddp_options.train(name, None) for name in ddp_options.OPTIONS})


@on_ranks(2)
def test_ddp_with_hooks_and_a_sharded_optimizer(provider):
    def everything():
        results = []
        for state, hook in [
            (None, default_hooks.fp16_compress_hook),
            (powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1), powerSGD_hook.powerSGD_hook),
        ]:
            model = DistributedDataParallel(network())
            model.register_comm_hook(state, hook)
            results.append(train(model, rank()))
        model = DistributedDataParallel(network())
        return results, train(model, rank(), ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))

    same_as_gloo(everything, rtol=0, atol=0)


@on_ranks(2)
def test_compiled_code():
    def calls(tensor):
        dist.broadcast(tensor, 1)
        dist.all_reduce(tensor, async_op=True).wait()
        dist.barrier()
        return tensor + 1

    def everything():
        torch.compiler.reset()
        model = torch.compile(DistributedDataParallel(network()), backend="aot_eager")
        return train(model, rank()), torch.compile(calls, backend="eager")(torch.randn(3))

    same_as_gloo(everything, rtol=0, atol=0)


def sharded(mesh, **options):
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    model.set_allocate_memory_from_process_group_for_comm(True)
    return model


@on_ranks(4)
def test_fsdp2_and_tensor_parallelism():
    def everything():
        flat, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
        both = parallelize_module(network(), square["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return {
            "sharded": train(sharded(flat), rank()),
            "mixed": train(sharded(flat, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)), rank()),
            "hybrid": train(sharded(square), rank()),
            "tensor parallel": train(fully_shard(both, mesh=square["data"]), rank() // 2),
        }

    same_as_gloo(everything)


@on_ranks(2)
def test_pipeline_parallelism():
    def everything():
        part = network()[2 * rank() : 2 * rank() + 2]
        schedule = Schedule1F1B(PipelineStage(part, rank(), 2, torch.device("cpu")), 4, nn.functional.mse_loss)
        optimizer = torch.optim.SGD(part.parameters(), 0.1)
        for _ in range(3):
            if rank():
                schedule.step(target=torch.randn(8, 7))
            else:
                schedule.step(torch.randn(8, 8))
            optimizer.step()
            optimizer.zero_grad()
        return weights(part)

    same_as_gloo(everything, rtol=0, atol=0)


@pytest.mark.parametrize("later", [False, True])
@on_ranks(2)
def test_distributed_checkpoints(tmp_path, later):
    def everything():
        mesh, folder = init_device_mesh("cpu", (2,)), tmp_path / dist.get_backend()
        model, other = sharded(mesh), sharded(mesh)
        saved = train(model, rank())
        if later:
            saving = dcp.async_save(get_model_state_dict(model), checkpoint_id=folder, process_group=dist.new_group())
            train(model, rank())
            saving.result()
        else:
            dcp.save(get_model_state_dict(model), checkpoint_id=folder)
        dcp.load(get_model_state_dict(other), checkpoint_id=folder)
        torch.testing.assert_close(weights(other), saved, rtol=0, atol=0)
        return saved

    same_as_gloo(everything, rtol=0, atol=0)
