"""From the variables of StepMesh's launch scripts to Pinion's settings."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass

from pinion import InvalidError

_PREFIXES = ("BYTEPS_", "DMLC_", "PS_", "STEPMESH_")
_READ = {
    "DMLC_ENABLE_RDMA",
    "DMLC_GROUP_SIZE",
    "DMLC_INSTANCE_ID",
    "DMLC_INTERFACE",
    "DMLC_NODE_HOST",
    "DMLC_NODE_RANK",
    "DMLC_NUM_SERVER",
    "DMLC_NUM_WORKER",
    "DMLC_PORT",
    "DMLC_PS_ROOT_PORT",
    "DMLC_PS_ROOT_URI",
    "DMLC_RANK_OFFSET",
    "DMLC_ROLE",
    "PS_VERBOSE",
    "STEPMESH_BACKEND",
    "STEPMESH_BAKCEND",  # as StepMesh spells it
    "STEPMESH_GPU",
}


@dataclass(frozen=True)
class Launch:
    """What the variables ask of this process."""

    role: str
    address: str  # the scheduler's, or where it listens
    gpu: int | None  # to use if there is one
    settings: dict[str, str | int]
    unneeded: list[str]


def _number(variables: Mapping[str, str], name: str, default: int | None = None) -> int:
    if name not in variables and default is not None:
        return default
    try:
        return int(_required(variables, name))
    except InvalidError:
        raise
    except ValueError:
        raise InvalidError(f"{name} is {variables[name]!r}, which is not a whole number") from None


def _required(variables: Mapping[str, str], name: str) -> str:
    if name not in variables:
        raise InvalidError(f"{name} is not set", "export it in the launch script, the same for every role")
    return variables[name]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _rank(variables: Mapping[str, str], groups: int) -> int | None:
    if not variables.keys() & {"DMLC_NODE_RANK", "DMLC_RANK_OFFSET", "DMLC_INSTANCE_ID", "STEPMESH_GPU"}:
        return None
    place = _number(variables, "STEPMESH_GPU", 0) + _number(variables, "DMLC_RANK_OFFSET", 0)
    if groups > 1:
        place = _number(variables, "DMLC_INSTANCE_ID", place)
    rank = groups * _number(variables, "DMLC_NODE_RANK", 0) + place
    if rank < 0:
        raise InvalidError(f"the variables give the rank {rank}", "raise DMLC_RANK_OFFSET")
    return rank


def read(environment: Mapping[str, str]) -> Launch:
    variables = {name: value.strip() for name, value in environment.items() if value.strip()}
    role = variables.get("DMLC_ROLE", "server")
    if role not in ("scheduler", "server", "worker"):
        raise InvalidError(f"DMLC_ROLE is {role!r}", "set it to scheduler, server or worker")
    host, port = _required(variables, "DMLC_PS_ROOT_URI").strip("[]"), _number(variables, "DMLC_PS_ROOT_PORT")
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    groups = _number(variables, "DMLC_GROUP_SIZE", 1)

    # Scripts that let each process find its own address may export one host's to all.
    automatic = variables.get("DMLC_INTERFACE", "").lower() == "auto"

    settings: dict[str, str | int] = {}
    if role == "scheduler":
        address = address if _is_loopback(host) else f":{port}"
        settings.update(workers=_number(variables, "DMLC_NUM_WORKER"), servers=_number(variables, "DMLC_NUM_SERVER"), groups=groups)
    else:
        if (rank := _rank(variables, groups)) is not None:
            settings["rank"] = rank
        if "DMLC_INTERFACE" in variables and not automatic:
            settings["interface"] = variables["DMLC_INTERFACE"]
        if variables.get("DMLC_ENABLE_RDMA") in ("0", "zmq"):
            settings["provider"] = "shm,tcp"
    if role == "server":
        if "DMLC_NODE_HOST" in variables and not automatic:
            settings["advertise"] = variables["DMLC_NODE_HOST"]
        if "DMLC_PORT" in variables:
            settings["listen"] = f":{_number(variables, 'DMLC_PORT')}"
    if verbosity := _number(variables, "PS_VERBOSE", 0):
        settings["log_level"] = "debug" if verbosity > 1 else "info"

    on_cpu = variables.get("STEPMESH_BACKEND", variables.get("STEPMESH_BAKCEND", "")).upper() == "CPU"
    return Launch(
        role,
        address,
        None if on_cpu or role == "scheduler" else _number(variables, "STEPMESH_GPU", 0),
        {name: value for name, value in settings.items() if f"PINION_{name.upper()}" not in variables},
        sorted(name for name in variables if name.startswith(_PREFIXES) and name not in _READ),
    )
