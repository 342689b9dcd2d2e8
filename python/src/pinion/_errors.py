"""The exceptions, one for each kind of error in pinion.h."""

import builtins


class Error(Exception):
    """What went wrong, and the way out if one is known.

    `partial` says that the outcome of a write is unknown: it was applied wholly or not at all.
    Without it, nothing was applied. `quarantined` says that a peer may still touch the call's
    pool memory, so drop those tensors rather than use them again. `touched` says that a fetch had
    begun to fill its destination. Without it, that is unchanged. `again` says that a `together` block may succeed if it is run again.
    """

    touched = again = False

    def __init__(self, cause: str, remedy: str = "", partial: bool = False, quarantined: bool = False) -> None:
        super().__init__(f"{cause}\n{remedy}" if remedy else cause)
        self.cause = cause
        self.remedy = remedy
        self.partial = partial
        self.quarantined = quarantined


class InvalidError(Error, ValueError):
    """An argument or a setting is wrong."""


class TimeoutError(Error, builtins.TimeoutError):
    """The call's time ran out and it was cancelled, or the job did not come together."""


class MismatchError(Error, ValueError):
    """A type or a shape differs from the stored one, or from another process's."""


class UnknownKeyError(Error, LookupError):
    """The key or the version is not stored."""


class LostError(Error):
    """The key or table was on a server without `data` that has been replaced. Set it again, or delete it."""


class AbandonedError(Error):
    """Another process gave the call up."""


class PeerError(Error, ConnectionError):
    """A process that was needed has gone."""


class PeerLeftError(PeerError):
    """It closed."""


class PeerLostError(PeerError):
    """It was killed, or cut off."""


class RefusedError(Error):
    """A peer refused, which includes a wrong token or release."""


class UnavailableError(Error):
    """This machine lacks a provider or a GPU."""


class LimitError(Error):
    """The pool, memlock or a table is full."""


class GPUError(Error):
    """The GPU or its driver failed."""


class ClosedError(Error):
    """This worker or server is closed."""


class ForkedError(Error):
    """This process was forked from one that had used Pinion."""


class RollbackError(Error):
    """A server was lost, and the store went back to the checkpoint `version`, or with 0 to being empty. Later calls work.

    Only servers with `durability="checkpoint"` do that.
    """

    version = 0


class RegroupingError(Error):
    """A worker that was needed has called `regroup`."""


class CheckpointError(Error):
    """A checkpoint could not be written, or is damaged."""


_BY_KIND: dict[int, type[Error]] = {
    2: InvalidError,
    3: TimeoutError,
    5: MismatchError,
    6: UnknownKeyError,
    7: AbandonedError,
    8: PeerLeftError,
    9: PeerLostError,
    10: RefusedError,
    11: UnavailableError,
    12: LimitError,
    13: GPUError,
    14: ClosedError,
    15: ForkedError,
    16: RollbackError,
    17: RegroupingError,
    18: CheckpointError,
    19: LostError,
}


def make(
    kind: int,
    cause: str | bytes,
    remedy: str | bytes,
    partial: int = 0,
    quarantined: int = 0,
    version: int = 0,
    touched: int = 0,
    again: int = 0,
) -> Error:
    def text(given: str | bytes) -> str:
        return given if isinstance(given, str) else given.decode(errors="backslashreplace")

    error = _BY_KIND.get(kind, Error)(text(cause), text(remedy), bool(partial), bool(quarantined))
    error.touched, error.again = bool(touched), bool(again)
    if isinstance(error, RollbackError):
        error.version = version
    return error
