"""Only the second environment of tools/setup has transformers and accelerate."""

import os

import torch
import torch.distributed as dist

from ranks import on_ranks, same_as_gloo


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
