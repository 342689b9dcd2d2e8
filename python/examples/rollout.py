"""A trainer hands a small language model to two generating processes. One of them is killed half-way, and comes back.

python rollout.py        It needs transformers, and starts its own server.
"""

import multiprocessing
import subprocess
import sys
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import pinion

WORDS, STEPS, NAME = 32, 30, "policy"


def new_model() -> GPT2LMHeadModel:
    torch.set_num_threads(1)
    config = GPT2Config(vocab_size=WORDS, n_positions=8, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config)


def generate(address: str, results: Connection) -> None:
    """Continue a prompt with each version that comes."""
    model, version = new_model().eval(), 0
    with pinion.Client(address) as client:
        while version < STEPS:
            version = client.fetch(NAME, model.state_dict(), after=version, timeout=60)
            words = model.generate(torch.tensor([[3]]), attention_mask=torch.ones(1, 1), max_new_tokens=5, pad_token_id=0)
            results.send((int(version), words[0].tolist()))


def train(address: str) -> None:
    """Teach the model to count, and publish it after each step."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["__main__"])

    def start() -> tuple[BaseProcess, Connection]:
        results, sender = processes.Pipe(duplex=False)
        process = processes.Process(target=generate, args=(address, sender), daemon=True)
        process.start()
        return process, results

    def show(version: int) -> None:
        for number, (_, results) in enumerate(generators):
            words = next(words for has, words in iter(results.recv, None) if has == version)
            print(f"generator {number} has version {version}: {words}")

    generators, model = [start(), start()], new_model()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    with pinion.Client(address) as client:
        for step in range(1, STEPS + 1):
            words = (torch.randint(WORDS, (64, 1)) + torch.arange(8)) % WORDS
            model(words, labels=words).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            version = client.publish(NAME, model.state_dict(), metadata={"step": step})
            if step in (1, STEPS):
                show(version)
            if step == 1:
                print("generator 1 is killed")
                generators[1][0].kill()
            elif step == STEPS // 2:
                print("generator 1 starts again")
                generators[1] = start()
    for generator, _ in generators:
        generator.join()


if __name__ == "__main__":
    torch.manual_seed(0)
    command = [sys.executable, "-m", "pinion", "serve", "--listen", "127.0.0.1:0", "--log-level", "error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            train(server.stdout.readline().strip())
        finally:
            server.terminate()
