import os
import re
import signal
import subprocess
import sys

from support import EXAMPLES, KVSERVER, finish, reserved_port


def test_the_tutorial_works_as_written(tmp_path):
    page = (EXAMPLES.parent.parent / "docs" / "tutorial.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    # The wheel is installed already, and PyTorch's own command is in another environment than this one.
    commands = re.sub("pip install .*", f'torchrun() {{ "{sys.executable}" -m torch.distributed.run "$@"; }}', commands)
    with reserved_port() as port, reserved_port() as store:
        variables = {**os.environ, "PATH": f"{KVSERVER.parent}:{os.environ['PATH']}", "PET_MASTER_PORT": str(store)}
        command = ["bash", "-ec", commands.replace(":7070", f":{port}") + "wait %1"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=tmp_path, env=variables, process_group=0, **pipes) as shell:
            try:
                out, _ = finish(shell)
            except BaseException:
                os.killpg(shell.pid, signal.SIGKILL)
                raise
    promised, got = (int(re.search(r"(\d+)% of the held-out", text)[1]) for text in (page, out))
    assert abs(got - promised) <= 2
    assert b'"2.weight":{"dtype":"F32","shape":[10,128]' in (tmp_path / "model.safetensors").read_bytes()
    assert (tmp_path / "data" / "checkpoint-00000001" / "manifest.json").exists()
