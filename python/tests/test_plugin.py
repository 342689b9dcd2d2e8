import subprocess

import numpy as np
import pytest

import pinion
from support import EXAMPLES, ramp


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    """Give a folder with the example provider's plugin."""
    folder = tmp_path_factory.mktemp("plugins")
    subprocess.run(["go", "build", "-o", folder, "./cmd/pinion-provider-unix"], cwd=EXAMPLES.parents[1] / "examples/provider", check=True)
    return folder


def test_a_plugin_carries_a_round(start, plugins):
    job = start(workers=2, provider="unix", plugin_dir=plugins)
    tensors = [pinion.empty(700_000), np.empty(700_000, np.float32)]
    for rank, tensor in enumerate(tensors):
        np.asarray(tensor)[:] = ramp(700_000, rank + 1)
    for handle in [worker.start_push_pull({"w": tensor}) for worker, tensor in zip(job.workers, tensors, strict=True)]:
        handle.wait()
    for worker, tensor in zip(job.workers, tensors, strict=True):
        assert worker.stats()["providers"] == ["unix"]
        np.testing.assert_array_equal(tensor, ramp(700_000, 3))


def test_a_failed_plugin_raises_its_last_words(start, plugins, tmp_path):
    job = start(provider="unix", plugin_dir=plugins)
    broken = tmp_path / "pinion-provider-unix"
    broken.write_text("#!/bin/sh\necho no driver >&2; exit 3\n")
    broken.chmod(0o700)
    with (
        pytest.raises(pinion.Error, match='exited with status 3; its last words were "no driver"'),
        pinion.Client(job.address, provider="unix", plugin_dir=tmp_path, timeout=60) as client,
    ):
        client.push({"w": ramp(3)})
