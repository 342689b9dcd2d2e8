import array
import gc
import types
import weakref

import numpy as np
import pytest
import torch

import pinion
from support import ramp

NUMPY_TYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMPY_TYPES += ["float16", "float32", "float64", "bool", "complex64", "complex128"]
TORCH_TYPES = [*NUMPY_TYPES, "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


class Foreign:
    """Has DLPack and nothing else."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class Old(Foreign):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


class OldTorch(torch.Tensor):
    __dlpack_c_exchange_api__ = None


WRAPPERS = {
    "numpy": lambda a: a,
    "torch": torch.from_numpy,
    "parameter": lambda a: torch.nn.Parameter(torch.from_numpy(a)),
    "torch without the C table": lambda a: torch.from_numpy(a).as_subclass(OldTorch),
    "memoryview": memoryview,
    "dlpack": Foreign,
    "unversioned dlpack": Old,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("make", [np.empty, pinion.empty], ids=["ordinary", "pool"])
def test_memory_is_used_where_it_lies(start, wrap, make):
    job = start(workers=2)
    arrays = [make((300, 200), np.float32) for _ in job.workers]
    arrays[0][:], arrays[1][:] = 0, ramp((300, 200), 2)
    first = job.workers[0].start_push_pull({"x": wrap(arrays[0])})
    arrays[0][:] = ramp((300, 200))  # The round cannot have begun, so a copy would lack this.
    job.workers[1].push_pull({"x": wrap(arrays[1])})
    first.wait()
    for result in arrays:
        np.testing.assert_array_equal(result, ramp((300, 200), 3))


@pytest.mark.parametrize("name", NUMPY_TYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_numpy_types(worker, name, shape):
    sent, received = ramp(shape).astype(name) if shape else np.ones((), name), pinion.empty(shape, name)
    worker.push({"x": sent}, set=True)
    worker.pull({"x": received})
    assert worker.stored() == [("x", name, shape)]
    np.testing.assert_array_equal(received, sent, strict=True)


@pytest.mark.parametrize("name", TORCH_TYPES)
@pytest.mark.parametrize("old", [False, True], ids=["today's", "without the type in DLPack"])
def test_torch_types(worker, name, old, monkeypatch):
    dtype = getattr(torch, name)
    sent, received = torch.from_numpy(ramp((5, 7))).to(dtype), pinion.empty((5, 7), dtype)
    if old and name.startswith("float8"):
        lend = torch.utils.dlpack.to_dlpack

        def refuse(tensor):
            if tensor.dtype is dtype:
                raise BufferError("not supported by dlpack")
            return lend(tensor)

        monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", refuse)
        sent = sent.as_subclass(OldTorch)
    worker.push({"x": sent}, set=True)
    worker.pull({"x": received})
    assert worker.stored() == [("x", name, (5, 7))]
    assert received.dtype is dtype
    assert torch.equal(received.view(torch.uint8), sent.view(torch.uint8))


def test_odd_sources_arrive_by_value(worker):
    base, complexes = ramp((6, 4)), torch.tensor([1 + 2j, 3 - 4j])
    sources = {
        "transposed": (base.T, base.T),
        "every other": (torch.from_numpy(base)[::2], base[::2]),
        "reversed": (base[::-1], base[::-1]),
        "expanded": (torch.ones(1).expand(5), np.ones(5, np.float32)),
        "big-endian": (base.astype(">f4"), base),
        "conjugated": (complexes.conj(), np.array([1 - 2j, 3 + 4j], np.complex64)),
        "negated": (complexes[:1].conj().imag, np.array([-2], np.float32)),
        "with a gradient": (torch.ones(3, requires_grad=True).expand(2, 3), np.ones((2, 3), np.float32)),
        "scalar": (np.float64(2.5), np.array(2.5)),
        "bytes": (b"abc", np.frombuffer(b"abc", np.uint8)),
        "array": (array.array("q", [1, 2]), np.array([1, 2])),
    }
    worker.push({key: source for key, (source, _) in sources.items()}, set=True)
    for key, (_, expected) in sources.items():
        received = np.zeros(expected.shape, expected.dtype)
        worker.pull({key: received})
        np.testing.assert_array_equal(received, expected, key)


def read_only():
    frozen = ramp((4, 4))
    frozen.flags.writeable = False
    return frozen


@pytest.mark.parametrize(
    ("destination", "message"),
    [
        (read_only().T, "is a destination, and it is read-only"),
        (Foreign(ramp((4, 4)).T), "is strided"),
        (read_only(), "is a destination, and it is read-only"),
        (Foreign(read_only()), "is a destination, and it is read-only"),
        (b"0123", "is a destination, and it is read-only"),
        (np.zeros(4, np.longdouble), "has the type float128"),
        (np.array(["a"]), "has the type str"),
        (np.array([None]), "has the type object"),
        (torch.zeros(4, 4).to_sparse(), "is not a dense tensor"),
        (torch.zeros(4, 4, device="meta"), "is not a dense tensor"),
    ],
)
def test_wrong_destinations_are_refused(worker, destination, message):
    for call in (worker.pull, worker.push_pull, lambda tensors: worker.exchange([], tensors)):
        with pytest.raises(pinion.InvalidError, match=f"tensor 'w' {message}") as caught:
            call({"fine": ramp(4), "w": destination})
        assert caught.value.remedy


def test_wrong_arguments(worker):
    for tensors in (ramp(4), torch.zeros(2, 2), [ramp(4)], {1: ramp(4)}, {"x": [1.0]}, {"x": None}, "x", 5):
        with pytest.raises(TypeError):
            worker.push(tensors)
    for timeout in (-1, float("nan")):
        with pytest.raises(pinion.InvalidError, match="timeout"):
            worker.push({"x": ramp(4)}, timeout=timeout)
    for shape in (-1, (1 << 40, 1 << 40), (1,) * 65, (1,) * 300):
        with pytest.raises(pinion.InvalidError):
            pinion.empty(shape)
    with pytest.raises(pinion.LimitError):
        pinion.empty(1 << 45)
    with pytest.raises(pinion.InvalidError, match="NumPy has no type bfloat16"):
        np.asarray(pinion.alloc(4, "bfloat16"))
    assert worker.stored() == []


def test_any_collection_of_tensors(worker):
    worker.push(types.MappingProxyType({"a": ramp(2)}))
    worker.push((key, ramp(2)) for key in ("b", 'naïve "key"\n'))
    assert sorted(info.key for info in worker.stored()) == ["a", "b", 'naïve "key"\n']


def test_pool_memory_lasts_as_long_as_its_last_view(worker):
    def in_use():
        return worker.stats()["pool_bytes_in_use"]

    gc.collect()
    before = in_use()
    tensor = pinion.alloc((1024, 1024))
    views = [tensor.numpy(), tensor.torch(), np.from_dlpack(tensor), np.asarray(tensor), memoryview(tensor), tensor.__dlpack__()]
    assert views[1].data_ptr() == tensor.address
    del tensor
    views[0][3, 5] = 7
    assert [view[3, 5] for view in views[:-1]] == [7] * 5
    while views:
        assert in_use() == before + (4 << 20)
        views.pop()
    assert in_use() == before


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_tensor_in_flight_stays_alive(start, wrap):
    first, second = start(workers=2).workers
    source, result = ramp(100_000), ramp(100_000)
    alive = weakref.ref(source)
    first.start_push_pull({"x": wrap(source)})
    del source
    gc.collect()
    assert alive() is not None
    second.push_pull({"x": result})
    np.testing.assert_array_equal(result, ramp(100_000, 2))
    first.close()
    assert alive() is None


def test_copy():
    target = pinion.alloc(6, "float32")
    pinion.copy(target, ramp((2, 3)))
    np.testing.assert_array_equal(target, ramp(6))
    with pytest.raises(pinion.InvalidError):
        pinion.copy(target, ramp(5))
