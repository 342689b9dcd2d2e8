"""Tensors and clients under rebinding, autograd, forks, copies and the program's end."""

import copy
import gc
import itertools
import pickle
import time

import numpy as np
import pytest
import torch

import pinion
from support import finish, ramp, run, script, started
from test_arrays import OldTorch


@pytest.mark.parametrize("kind", [torch.Tensor, OldTorch])
@pytest.mark.parametrize("rebind", [lambda p: setattr(p, "data", p.data.half()), lambda p: p.set_()], ids=["data", "set_"])
def test_a_call_keeps_the_storage_that_it_began_with(start, kind, rebind):
    first, second = start(workers=2).workers
    tensor, out = torch.ones(10 << 20).as_subclass(kind), torch.empty(10 << 20)
    handle = first.start_push_pull({"x": tensor}, {"x": out})
    rebind(tensor)
    gc.collect()
    second.push_pull({"x": torch.ones(10 << 20)})
    handle.wait()
    assert out.unique().tolist() == [2]


@pytest.mark.parametrize("view", [lambda p: p, lambda p: p.T, lambda p: p[0, :1], lambda p: p.detach()])
@pytest.mark.parametrize("call", ["pull", "push_pull"])
def test_autograd_sees_that_a_destination_has_changed(worker, view, call):
    weight = torch.full((2, 2), 2.0, requires_grad=True)
    worker.push({"w": view(weight)})
    loss = (weight * weight).sum()
    worker.push({"w": view(weight)})
    loss.backward(retain_graph=True)
    getattr(worker, call)({"w": view(weight)})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("size", [1, 4])
def test_autograd_sees_a_change_after_the_forward_pass_by_a_call_from_before(start, size):
    first, second = start(workers=2).workers
    weight = torch.ones(size, requires_grad=True)
    handle = first.start_push_pull({"w": weight})
    loss = (weight * weight).sum()
    second.push_pull({"w": torch.ones(size)})
    handle.wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_strided_destination_is_filled_when_its_call_is_done_and_where_it_lay(worker):
    worker.push({"w": ramp((3, 2))})
    weight = torch.nn.Parameter(torch.zeros(2, 3).T)
    old, handle = weight.data, worker.start_pull({"w": weight})
    weight.data = torch.ones(3, 2)
    while not handle.done():
        time.sleep(0.001)
    assert (old.tolist(), weight.tolist()) == (ramp((3, 2)).tolist(), [[1, 1]] * 3)
    handle.wait()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[3:], lambda x: x[::2], lambda x: x.copy()])
def test_a_failed_call_leaves_its_input_whole_or_refused(start, view):
    workers, square, whole = start(workers=2).workers, ramp((300, 300)), np.ones(1000, np.int32)
    calls = [({"t": square.T, "i": whole}, {"t": square, "i": whole}), ({"t": ramp((300, 300)), "i": whole.copy()}, None)]
    handles = []
    for rank, (sources, out) in enumerate(calls):
        differs = {"differs": ramp(1 + rank)}
        handles.append(workers[rank].start_push_pull(sources | differs, out and out | differs))
    for handle in handles:
        with pytest.raises(pinion.MismatchError, match='"i" has been overwritten'):
            handle.wait()
    np.testing.assert_array_equal(square, ramp((300, 300)))
    with pytest.raises(pinion.InvalidError, match="compute the input again"):
        workers[0].push_pull({"i": view(whole)})


def test_an_inference_tensor_is_a_destination(worker):
    with torch.inference_mode():
        tensors = {"plain": torch.zeros(2, 3), "strided": torch.zeros(3, 2).T}
    worker.push(dict.fromkeys(tensors, ramp((2, 3))))
    worker.pull(tensors)
    np.testing.assert_array_equal(list(tensors.values()), [ramp((2, 3))] * 2)


def test_a_forked_child_keeps_its_tensors():
    source = """
        import os, time, warnings, numpy as np, pinion
        from concurrent.futures import ThreadPoolExecutor
        warnings.simplefilter("ignore")
        scheduler = pinion.Scheduler()
        worker, responder = ThreadPoolExecutor().map(lambda role: role(scheduler.address), [pinion.Worker, pinion.Responder])
        table = pinion.Table("t", 4096)
        worker.push_rows(table, [1], np.ones((1, 4096), np.float32))

        def tensors(value):
            handle = worker.start_exchange([np.full(4096, value, np.float32)])
            (request,) = responder.next_batch()
            request.respond([])
            handle.wait()
            named = pinion.empty(4096)
            named[:] = value
            return worker.pull_rows(table, [value]), request.tensors[0].numpy(), named

        rows, sent, named = tensors(1)
        (edited, say_edited), (dropped, say_dropped) = os.pipe(), os.pipe()
        if not os.fork():
            rows += 1
            sent += 1
            os.write(say_edited, b".")
            os.read(dropped, 1)
            print(*(np.unique(each) for each in (rows, sent, named)), flush=True)
            os._exit(0)
        os.read(edited, 1)
        print(np.unique(rows), np.unique(sent), flush=True)
        address = named.ctypes.data
        del rows, sent, named
        others = [tensors(7) for _ in range(50)]
        os.write(say_dropped, b".")
        os.wait()
        print(address in [each.ctypes.data for each in [pinion.empty(4096) for _ in range(200)]])
    """
    assert run(script(source)).splitlines() == ["[1.] [1.]", "[2.] [2.] [1.]", "True"]


@pytest.mark.parametrize(
    "program",
    [
        "handle = push()",
        "push()",
        "push(); client.close()",
        "handle = push(); sys.exit()",
        "p = multiprocessing.get_context('fork').Process(target=push); p.start(); p.join()",
    ],
)
def test_a_write_that_was_started_is_finished_at_the_end(start, program):
    source = f"""
        import multiprocessing, sys, numpy as np, pinion

        def push():
            global client
            client = pinion.Client(sys.argv[1])
            return client.start_push({{"x": np.ones(4 << 20, np.float32)}})

        {program}
    """
    job = start(servers=2)
    with started(script(source, job.address)) as process:
        assert finish(process) == ("", "")
    job.workers[0].pull({"x": (x := np.zeros(4 << 20, np.float32))})
    assert set(x) == {1}


def test_the_end_waits_for_a_round_and_reports_a_failed_write():
    source = """
        import sys, numpy as np, pinion
        worker = pinion.Worker(sys.argv[1])
        worker.push({"stored": np.ones(1)})
        handles = worker.start_push({"stored": np.ones(2)}), worker.start_push_pull({"x": np.ones(1 << 20)})
        print(flush=True)
    """
    with (
        pinion.Scheduler(workers=2) as scheduler,
        pinion.Server(scheduler.address),
        started(script(source, scheduler.address)) as process,
        pinion.Worker(scheduler.address) as worker,
    ):
        process.stdout.readline()
        worker.push_pull({"x": (x := np.ones(1 << 20))})
        assert set(x) == {2}
        assert 'key "stored" is stored as' in process.communicate(timeout=100)[1]
        assert process.returncode == 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_closing_a_copy_leaves_the_original_open(worker, duplicate):
    with duplicate(worker) as other:
        other.push({"x": ramp(3)})
    with pytest.raises(pinion.ClosedError):
        other.stored()
    assert [info.key for info in worker.stored()] == ["x"]
    with pytest.raises(pinion.InvalidError, match="cannot be pickled"):
        pickle.dumps(worker)


def test_calls_past_the_limits_are_refused_before_they_are_read(worker):
    table = pinion.Table("t", 1 << 16)
    for ids in (range(10**8), range(10**30), torch.zeros(1, dtype=torch.int8).expand(10**12), np.broadcast_to(0, 10**12)):
        with pytest.raises(pinion.LimitError, match="more ids"):
            worker.pull_rows(table, ids)
    for tensors in (dict.fromkeys(map(str, range(200_000))), itertools.repeat(("x", None))):
        for call in (worker.push, worker.pull, worker.push_pull):
            with pytest.raises(pinion.LimitError, match="more tensors"):
                call(tensors)
