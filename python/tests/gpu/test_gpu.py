"""GPU memory through the driver alone, so that these run on the stand-ins as on real GPUs."""

import ctypes
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fserver_lib
import pinion
from pinion import _arrays, _native
from support import ramp

SHAPE = (1, 8192)
cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    assert getattr(cuda, name)(*arguments) == 0, name


class Foreign:
    """A tensor of another library, which records the stream that it was asked for."""

    def __init__(self, tensor):
        self.tensor, self.streams = tensor, []

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, stream=None, max_version=None):
        self.streams.append(stream)
        return self.tensor.__dlpack__(max_version=max_version)


def on_gpu(values):
    tensor = pinion.alloc(values.shape, values.dtype.name, gpu=0)
    pinion.copy(tensor, values)
    return tensor


def on_host(tensor, shape=SHAPE, dtype=np.float32):
    values = np.empty(shape, dtype)
    pinion.copy(values, tensor)
    return values


PLACES = {"host": np.array, "gpu": on_gpu, "dlpack": lambda values: Foreign(on_gpu(values))}


def make(name, *arguments):
    made = ctypes.c_void_p()
    call(name, ctypes.byref(made), *arguments)
    return made


def enter_context():
    call("cuInit", 0)
    call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", 0))


@pytest.fixture(scope="module")
def _context():
    enter_context()
    yield
    make("cuCtxPopCurrent_v2")


class Stream:
    """A stream, with the little of PyTorch's that Pinion uses."""

    def __init__(self, handle=None):
        self.cuda_stream = make("cuStreamCreate", 1).value if handle is None else handle
        self.handle = ctypes.c_void_p(self.cuda_stream)

    def record_event(self):
        event = make("cuEventCreate", 2)
        call("cuEventRecord", event, self.handle)
        return type("Event", (), {"synchronize": lambda _: call("cuEventSynchronize", event)})()

    def hold(self, flag, count):
        _native.queue_flag(0, self.cuda_stream, 1, flag.address, count.address)

    def copy(self, dst, src):
        call("cuMemcpyAsync", ctypes.c_uint64(dst.address), ctypes.c_uint64(src.address), ctypes.c_size_t(src.nbytes), self.handle)

    def capture(self, work):
        graph = ctypes.c_void_p()
        call("cuStreamBeginCapture_v2", self.handle, 2)
        work()
        call("cuStreamEndCapture", self.handle, ctypes.byref(graph))
        ready = make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        return lambda: (call("cuGraphLaunch", ready, self.handle), call("cuStreamSynchronize", self.handle))


@pytest.fixture
def flags(_context):
    """Give two int64 in page-locked memory, and each as the GPU sees it."""
    page = pinion.empty(1 << 18, np.int64)
    page[:] = 0
    call("cuMemHostRegister_v2", ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(4096), 2)
    yield page[:2], [fserver_lib.map_pinned_tensor(page[i : i + 1], 0) for i in range(2)]
    page[:2] = 1 << 60
    call("cuStreamSynchronize", None)
    call("cuMemHostUnregister", ctypes.c_void_p(page.ctypes.data))


@pytest.mark.parametrize("server_gpu", [None, 0])
def test_three_tensors_and_their_sum_in_every_mix(start, provider, server_gpu):
    _, (worker,), (server,) = start(provider=provider, gpu=server_gpu)
    for scale, (*sources, reply, result) in enumerate(itertools.product(PLACES.values(), repeat=5)):
        pulled = result(np.zeros(SHAPE, np.float32))
        handle = worker.start_exchange([place(ramp(SHAPE, scale + i)) for i, place in enumerate(sources)], [pulled])
        (request,) = server.next_batch()
        assert [tensor.gpu for tensor in request.tensors] == [server_gpu] * 3
        request.respond([reply(sum(map(on_host, request.tensors)))])
        handle.wait()
        np.testing.assert_array_equal(on_host(pulled), ramp(SHAPE, 3 * scale + 3))


def test_push_pull_between_host_and_gpu(start, provider):
    first, second = start(workers=2, provider=provider).workers
    tensors = Foreign(on_gpu(ramp(700_000))), ramp(700_000, 2)
    handle = first.start_push_pull({"x": tensors[0]})
    second.push_pull({"x": tensors[1]})
    handle.wait()
    assert tensors[0].streams == [1]
    for tensor in tensors:
        np.testing.assert_array_equal(on_host(tensor, 700_000), ramp(700_000, 3))


def test_the_host_never_touches_gpu_memory():
    tensor = pinion.alloc(4, gpu=0)
    for touch, error in ((memoryview, BufferError), (np.asarray, pinion.InvalidError), (pinion.Tensor.numpy, pinion.InvalidError)):
        with pytest.raises(error, match="GPU 0"):
            touch(tensor)
    with pytest.raises(pinion.Error, match="GPU 99"):
        pinion.alloc(4, gpu=99)


@pytest.mark.parametrize("after", [None, 0, "event"])
def test_a_send_waits_for_the_stream(start, flags, after):
    worker, other = start(workers=2).workers
    host, (go, written) = flags
    count, tensor, values = on_gpu(np.zeros(1, np.int64)), on_gpu(ramp(SHAPE, 0)), on_gpu(ramp(SHAPE))
    fserver_lib.seq_add_one(count)
    fserver_lib.wait_flag(go, count)
    call("cuMemcpyAsync", ctypes.c_uint64(tensor.address), ctypes.c_uint64(values.address), ctypes.c_size_t(tensor.nbytes), None)
    fserver_lib.write_flag(written, count)
    if after == "event":
        event = ctypes.c_void_p()
        call("cuEventCreate", ctypes.byref(event), 2)
        call("cuEventRecord", event, None)
        after = type("Event", (), {"cuda_event": event.value})

    handle = worker.start_push({"late": tensor}, set=True, after=after)
    other.push({"early": tensor}, set=True, after=False)
    assert not handle.done()
    assert host.tolist() == [0, 0]
    host[0] = 1
    handle.wait()
    assert host.tolist() == [1, 1]
    results = {key: ramp(SHAPE, 9) for key in ("early", "late")}
    worker.pull(results)
    assert not results["early"].any()
    np.testing.assert_array_equal(results["late"], ramp(SHAPE))


@pytest.mark.parametrize("busy", ["the first of two", "the default", "the thread's own"])
def test_memory_is_not_used_again_while_any_stream_that_had_it_runs(worker, flags, busy):
    host, (go, one) = flags
    host[1] = 1
    tensors = [pinion.alloc(77_777, gpu=0)]
    address, stream = tensors[0].address, {"the first of two": Stream(), "the default": Stream(0), "the thread's own": Stream(2)}[busy]
    lent = [Stream().cuda_stream, stream.cuda_stream or None]
    for handle in lent if busy == "the default" else reversed(lent):
        tensors[0].__dlpack__(stream=handle)
    stream.hold(go, one)
    freeing = threading.Thread(target=tensors.clear)
    freeing.start()
    freeing.join()
    giving_up = threading.Timer(1, host.fill, [1])  # The allocation may wait for the stream.
    giving_up.start()
    assert pinion.alloc(77_777, gpu=0).address != address
    giving_up.cancel()
    host[0] = 1
    call("cuStreamSynchronize", stream.handle)
    time.sleep(0.1)


@pytest.mark.usefixtures("_context")
def test_a_graph_keeps_the_memory_that_was_freed_during_its_capture(worker):
    stream, result, tensors = Stream(), on_gpu(ramp(SHAPE, 0)), [on_gpu(ramp(SHAPE, 5))]

    def work():
        tensors[0].__dlpack__(stream=stream.cuda_stream)
        stream.copy(result, tensors.pop())

    replay = stream.capture(work)
    other = on_gpu(ramp(SHAPE, 9))
    replay()
    np.testing.assert_array_equal(on_host(result), ramp(SHAPE, 5))
    del other


@pytest.fixture
def ffn(_context, monkeypatch):
    """Make this process an fserver_lib server on GPU 0, and give a worker and this thread's stream. Others have the default one."""
    current = threading.local()
    current.stream = Stream()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: getattr(current, "stream", Stream(0)))
    monkeypatch.setattr(_arrays, "to_torch", lambda tensor: (tensor.__dlpack__(stream=torch.cuda.current_stream(0).cuda_stream), tensor)[1])
    with pinion.Scheduler(workers=1, servers=1) as scheduler, ThreadPoolExecutor() as threads:
        host, port = scheduler.address.split(":")
        for name, value in {"PS_ROOT_URI": host, "PS_ROOT_PORT": port, "NUM_WORKER": "1", "NUM_SERVER": "1", "ROLE": "server"}.items():
            monkeypatch.setenv("DMLC_" + name, value)
        monkeypatch.setenv("STEPMESH_GPU", "0")
        joined = threads.submit(fserver_lib.init)
        with pinion.Worker(scheduler.address) as worker:
            worker.barrier(both_roles=True)
            joined.result()
            yield worker, current.stream
            stopped = threads.submit(fserver_lib.stop)
            worker.barrier(both_roles=True)
            stopped.result()


def test_a_graph_that_was_captured_on_the_first_batch_sees_each_later_one(ffn):
    (worker, stream), result, replay, batches = ffn, on_gpu(ramp(SHAPE, 0)), None, []
    for handle in [worker.start_exchange({"7": ramp(SHAPE, scale)}, {"8": ramp(1)}) for scale in range(1, 4)]:
        batches.extend(fserver_lib.get_batch())
        replay = replay or stream.capture(lambda: stream.copy(result, batches[0][1][0]))
        replay()
        np.testing.assert_array_equal(on_host(result), ramp(SHAPE, len(batches)))
        fserver_lib.respond([ramp(1)], batches[-1][0])
        handle.wait()


@pytest.mark.parametrize("wanted", [{}, {"8": ramp(1)}], ids=["no reply", "a reply from the host"])
def test_the_next_push_waits_for_the_kernels_that_read_the_last(ffn, flags, wanted):
    (worker, stream), (host, (go, one)) = ffn, flags
    host[1] = 1
    result, notify = on_gpu(ramp(SHAPE, 0)), fserver_lib.SimpleNotify()
    fserver_lib.register_recv_buffer(on_gpu(ramp(SHAPE, 0)), [0], [7])
    handles = [worker.start_exchange({"7": ramp(SHAPE, scale)}, wanted) for scale in (1, 2)]
    notify.block_now_stream_and_get_batch()
    ((handler, (tensor,), _),) = notify.get_future_batch_data()
    stream.hold(go, one)
    stream.copy(result, tensor)
    threading.Timer(0.3, host.fill, [1]).start()
    if wanted:
        fserver_lib.respond([ramp(1)], handler)
    notify.block_now_stream_and_get_batch()
    ((handler, _, _),) = notify.get_future_batch_data()
    call("cuStreamSynchronize", stream.handle)
    fserver_lib.respond([ramp(1)] * len(wanted), handler)
    for handle in handles:
        handle.wait()
    np.testing.assert_array_equal(on_host(result), ramp(SHAPE))


def test_wrong_flags_and_streams(worker, flags):
    _, (flag, _) = flags
    with pytest.raises(pinion.InvalidError, match="page-locked"):
        fserver_lib.map_pinned_tensor(np.zeros(1, np.int64), 0)
    for seq in (np.zeros(1, np.int64), on_gpu(ramp(2))):
        with pytest.raises(pinion.InvalidError, match="seq is not an int64 tensor on a GPU"):
            fserver_lib.write_flag(flag, seq)
    with pytest.raises(TypeError, match="after="):
        worker.push({"x": on_gpu(ramp(2))}, after=True)
