import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import pinion
from support import ramp, run, script


def model():
    made = nn.Sequential(nn.Embedding(3000, 64), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(64, 3000, bias=False))
    made[3].weight = made[0].weight
    return made.to(torch.bfloat16, memory_format=torch.channels_last)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_state_dict_is_published_and_fetched(start, provider):
    trainer, reader = start(workers=2, servers=2, provider=provider).workers
    ours, theirs = model(), model()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(reader.fetch, "policy", theirs.state_dict(), after=0, timeout=60)
        published = trainer.publish("policy", ours.state_dict(), metadata={"step": 10, "note": "7", "losses": [0.5]})
    version = waiting.result()
    assert_same(theirs.state_dict(), ours.state_dict())
    assert version == published == 1
    assert version.metadata == {"step": 10, "note": "7", "losses": [0.5]}
    assert version.moved_bytes == version.bytes == sum(t.nbytes for t in ours.state_dict().values()) - ours[3].weight.nbytes
    assert pickle.loads(pickle.dumps(version)).metadata == version.metadata

    ours[0].weight.data.view(-1)[::50] += 1
    trainer.publish("policy", ours.state_dict())
    version = reader.fetch("policy", theirs.state_dict(), after=version)
    assert_same(theirs.state_dict(), ours.state_dict())
    assert (version.moved_bytes < version.bytes / 20) == (provider == "tcp")

    made = reader.fetch("policy").tensors
    assert_same(made, dict(ours.state_dict()))
    assert made["0.weight"] is made["3.weight"]
    assert [(v.name, v) for v in reader.versions()] == [("policy", 1), ("policy", 2)]
    trainer.unpublish("policy")
    assert reader.versions() == []


def test_new_tensors_are_numpys_without_torch(start):
    job = start()
    job.workers[0].publish("m", {"w": ramp((2, 3)), "empty": ramp(0), "scalar": np.int64(5)})
    source = (
        "import pinion, sys; print({k: (type(v).__name__, v.tolist()) for k, v in pinion.Client(sys.argv[1]).fetch('m').tensors.items()})"
    )
    want = {"empty": ("ndarray", []), "scalar": ("ndarray", 5), "w": ("ndarray", ramp((2, 3)).tolist())}
    assert run(script(source, job.address)).strip() == str(want)


def test_ranks_publish_slices_and_a_reader_takes_others(start):
    workers, whole = start(workers=3, servers=2).workers, ramp((301, 900))

    def publish(rank):
        own = pinion.Slice(whole[:, 300 * rank : 300 * rank + 300], whole.shape, (0, 300 * rank))
        return workers[rank].publish("m", {"w": own}, rank=rank, ranks=3, tag=7)

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(publish, range(3))) == [1, 1, 1]
    got = np.zeros((100, 500), np.float32)
    assert workers[0].fetch("m", {"w": pinion.Slice(got, whole.shape, (50, 200))}).moved_bytes == got.nbytes
    assert np.array_equal(got, whole[50:150, 200:700])
    with pytest.raises(pinion.TimeoutError, match="waiting for rank 1, 2"):
        workers[0].publish("m", {"w": whole}, ranks=3, tag=8, join_timeout=0.05)


def test_bad_input_is_named_and_changes_nothing(worker):
    a, b = ramp(4), ramp(4, 2)
    worker.publish("m", {"a": a, "b": b})
    x = np.zeros(4, np.float32)
    for kind, text, call in [
        (pinion.UnknownKeyError, 'unknown name "n"', lambda: worker.fetch("n", {"a": x})),
        (pinion.UnknownKeyError, "has not been published", lambda: worker.fetch("m", version=2)),
        (pinion.MismatchError, 'lacks its key "b"', lambda: worker.fetch("m", {"a": x})),
        (pinion.MismatchError, r'"b" is float32\[4\] there', lambda: worker.fetch("m", {"a": x, "b": np.zeros(4)})),
        (pinion.TimeoutError, "after 1", lambda: worker.fetch("m", {"a": x}, after=1, timeout=0.02)),
        (pinion.InvalidError, "either", lambda: worker.fetch("m", after=0, version=1)),
        (pinion.InvalidError, "no version -1", lambda: worker.fetch("m", after=-1)),
        (pinion.InvalidError, "no version 0", lambda: worker.fetch("m", version=0)),
        (pinion.InvalidError, "gap", lambda: worker.publish("m", {"a": pinion.Slice(a, [5], [0])})),
        (pinion.InvalidError, "cannot start at", lambda: worker.publish("m", {"a": pinion.Slice(a, [5, 1], [0])})),
        (pinion.InvalidError, "can be kept", lambda: worker.publish("m", {"a": a}, keep=0)),
    ]:
        with pytest.raises(kind, match=text) as caught:
            call()
        assert not caught.value.touched
    with pytest.raises(pinion.InvalidError, match="within a transaction"), worker.together():
        worker.publish("m", {"a": a})
    assert not x.any()
    assert worker.versions() == [1]
    with pytest.raises(pinion.MismatchError, match="tied") as caught:
        worker.fetch("m", {"a": x, "b": x})
    assert caught.value.touched
