import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

import pinion
import pinion.nn
from support import EXAMPLES, KVSERVER, finish, reserved_port, started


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
