"""The serving side: schedulers, servers and responders."""

from . import _native
from ._arrays import After, Array
from ._client import Info, Tensors
from ._errors import Error
from ._handle import Handle
from ._native import Tensor
from ._node import Member, Node, Setting


class Service(Node):
    """A node that listens. It serves on threads of its own until it is closed, even if it is dropped."""

    _KEPT = True

    @property
    def address(self) -> str:
        """The HOST:PORT at which it listens."""
        return self._address


class Scheduler(Service):
    """A job's scheduler, as `kvserver scheduler` runs it."""

    _ROLE = 5

    def __init__(self, listen: str | None = None, *, workers: int | None = None, servers: int | None = None, **settings: Setting) -> None:
        """Listen at HOST:PORT. The default is a free port on loopback. A count that is not given is its launcher's, or 1."""
        super().__init__(None, timeout=None, listen=listen, workers=workers, servers=servers, **settings)

    def await_start(self, timeout: float | None = None) -> None:
        """Wait until the job has come together."""
        _native.await_start(self._node, timeout)

    def await_end(self, timeout: float | None = None) -> None:
        """Wait until the job has come together, and no worker or server of it is left."""
        _native.await_end(self._node, timeout)


class Server(Service):
    """A server that stores and sums, as `kvserver server` runs it.

    With `data=FOLDER` it logs each write before it acknowledges it. `durability="checkpoint"` gives that up
    for speed, and keeps only checkpoints. Without `data`, what it holds is lost with it.
    """

    _ROLE = 4


class Request:
    """One worker's part of a batch. Respond to it or refuse it; dropping it refuses it.

    `tensors` are what the worker sent, under `keys`, and they may be kept. If the request has
    failed, as when its worker cancelled it, `error` says why, and there are no tensors.
    """

    __slots__ = ("_request", "_wanted", "error", "keys", "tensors", "worker")

    def __init__(
        self,
        request: object,
        worker: int,
        keys: list[str],
        tensors: list[Tensor],
        wanted: list[tuple[str, int, tuple[int, ...]]],
        error: Error | None,
    ) -> None:
        self._request = request
        self._wanted = wanted
        self.worker = worker
        self.keys = keys
        self.tensors = tensors
        self.error = error

    @property
    def wanted(self) -> list[Info]:
        """The tensors that the worker waits for."""
        return [Info(key, _native.DTYPES[dtype][0], shape) for key, dtype, shape in self._wanted]

    def respond(self, replies: Tensors = (), *, after: After = None, timeout: float | None = None) -> None:
        """Write a reply into each tensor that is wanted, in order. Replies that do not fit leave the request open."""
        if self.error is not None:
            raise self.error
        _native.respond(self._request, replies, after, timeout, False)

    def start_respond(self, replies: Tensors = (), *, after: After = None) -> Handle:
        if self.error is not None:
            raise self.error
        return Handle(_native.respond(self._request, replies, after, None, True))

    def refuse(self, why: object) -> None:
        """Make the worker's exchange fail with this reason."""
        if self.error is None:
            _native.refuse(self._request, str(why).replace("\0", r"\x00"))


class Responder(Service, Member):
    """A server on which the caller's code answers exchanges. With `gpu=N`, what the workers send lands there."""

    _ROLE = 3

    def __init__(self, scheduler: str | None = None, *, timeout: float | None = None, **settings: Setting) -> None:
        self._targets: dict[tuple[int, str], Tensor] = {}
        super().__init__(scheduler, timeout=timeout, **settings)

    def next_batch(self, timeout: float | None = None) -> list[Request]:
        """Wait for each worker's next request, and give them in rank order. A timeout loses nothing.

        Once a worker has gone, it raises a `PeerError`, and then serves the next generation.
        """
        return [Request(*parts) for parts in _native.next_batch(self._node, self._workers, self._targets, timeout)]

    def fix_addresses(self) -> None:
        """Have each worker's key land at the same address whenever it has the same size, as a CUDA graph needs.

        A key's next tensor waits until the request with its last has ended, and then overwrites that, even if it was kept.
        """
        _native.fix_addresses(self._node)

    def receive_into(self, worker: int, key: str, memory: Array | None) -> None:
        """Have what a worker sends under a key land at the start of `memory`, or with None in the pool again.

        While one request has the memory, the worker's next that needs it waits.
        """
        target = None if memory is None else _native.view(key, memory, 0, 1)
        _native.receive_into(self._node, worker, key, target)
        if target is None:
            self._targets.pop((worker, key), None)
        else:
            self._targets[worker, key] = target
