"""Pinion moves tensors between the workers and servers of a job, over shared memory, RDMA and TCP.

with pinion.Worker("node0:7070") as worker:
    worker.push_pull({"dense.weight": gradient}, mean=True)
"""

from pathlib import Path

from ._arrays import alloc, copy, empty
from ._client import Client, Info, Worker
from ._errors import (
    AbandonedError,
    CheckpointError,
    ClosedError,
    Error,
    ForkedError,
    GPUError,
    InvalidError,
    LimitError,
    LostError,
    MismatchError,
    PeerError,
    PeerLeftError,
    PeerLostError,
    RefusedError,
    RegroupingError,
    RollbackError,
    TimeoutError,
    UnavailableError,
    UnknownKeyError,
)
from ._handle import Handle, Trace
from ._native import Tensor
from ._node import Stats
from ._service import Request, Responder, Scheduler, Server
from ._table import FTRL, SGD, Adagrad, Adam, AdamW, RowBatch, RowWiseAdagrad, Table
from ._versions import Slice, Version

__all__ = [
    "FTRL",
    "SGD",
    "AbandonedError",
    "Adagrad",
    "Adam",
    "AdamW",
    "CheckpointError",
    "Client",
    "ClosedError",
    "Error",
    "ForkedError",
    "GPUError",
    "Handle",
    "Info",
    "InvalidError",
    "LimitError",
    "LostError",
    "MismatchError",
    "PeerError",
    "PeerLeftError",
    "PeerLostError",
    "RefusedError",
    "RegroupingError",
    "Request",
    "Responder",
    "RollbackError",
    "RowBatch",
    "RowWiseAdagrad",
    "Scheduler",
    "Server",
    "Slice",
    "Stats",
    "Table",
    "Tensor",
    "TimeoutError",
    "Trace",
    "UnavailableError",
    "UnknownKeyError",
    "Version",
    "Worker",
    "alloc",
    "copy",
    "empty",
    "get_prefix",
]


def get_prefix() -> Path:
    """Give the folder that holds bin/kvserver, and include/pinion.h and lib/libpinion.so for programs in C."""
    return Path(__file__).parent
