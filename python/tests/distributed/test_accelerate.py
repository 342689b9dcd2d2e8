"""Only the second environment of tools/setup has transformers and accelerate."""

import os
import sys

import torch
import torch.distributed as dist

import pinion
from ranks import on_ranks, same_as_gloo
from support import EXAMPLES, KVSERVER, run


@on_ranks(2)
def test_a_transformers_model():
    os.environ.update(HF_HUB_OFFLINE="1", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from transformers import GPT2Config, GPT2LMHeadModel

    def train():
        backend, accelerator = dist.get_backend(), Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2))
        batches = torch.utils.data.DataLoader(torch.randint(64, (32, 16)), batch_size=4, shuffle=True)
        model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), batches)
        assert dist.get_backend(model.process_group) == backend
        losses = []
        for ids in batches:
            with accelerator.accumulate(model):
                loss = model(ids, labels=ids).loss
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(accelerator.gather(loss.detach()))
        AcceleratorState._reset_state(reset_partial_state=True)
        return losses, model.state_dict()

    same_as_gloo(train, rtol=0, atol=0)


def test_generators_follow_a_trainer_through_a_kill():
    lines = run([sys.executable, EXAMPLES / "rollout.py"], HF_HUB_OFFLINE=1).splitlines()
    assert lines[-2:] == [f"generator {number} has version 30: [3, 4, 5, 6, 7, 8]" for number in range(2)]


def test_a_models_folder_is_published_and_loads_again(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from transformers import GPT2Config, GPT2LMHeadModel

    config, address = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2), start(servers=2).address
    model, other = GPT2LMHeadModel(config), GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path / "in", max_shard_size="40KB")
    run([KVSERVER, "publish", "--name", "m", tmp_path / "in"], PINION_SCHEDULER=address)
    run([KVSERVER, "fetch", "--name", "m", "-o", f"{tmp_path}/out/"], PINION_SCHEDULER=address)
    torch.testing.assert_close(GPT2LMHeadModel.from_pretrained(tmp_path / "out").state_dict(), model.state_dict(), rtol=0, atol=0)
    with pinion.Client(address) as client:
        client.fetch("m", other.state_dict())
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        other = GPT2LMHeadModel(config)
        client.publish("m", other.state_dict(), metadata={"step": 2})
    run([KVSERVER, "fetch", "--name", "m", "-o", tmp_path / "out"], PINION_SCHEDULER=address)
    torch.testing.assert_close(GPT2LMHeadModel.from_pretrained(tmp_path / "out").state_dict(), other.state_dict(), rtol=0, atol=0)
