import pytest

import fserver_lib
import pinion
from fserver_lib._variables import read
from support import launch, reserved_port, script, started

JOB = {"DMLC_PS_ROOT_URI": "10.0.0.1", "DMLC_PS_ROOT_PORT": "8123", "DMLC_NUM_WORKER": "2", "DMLC_NUM_SERVER": "1"}


def test_every_call_on_cpu_tensors():
    source = """
        import os, torch
        import fserver_lib as f

        def part(rank, i):
            return torch.arange(8192.0).view(1, -1) * (10 * rank + i)

        rank, notify = int(os.environ["DMLC_NODE_RANK"]), f.SimpleNotify()
        f.init()
        notify.init()
        if os.environ["DMLC_ROLE"] == "worker":
            f.barrier(False, True)
            f.barrier(True, False)
            pushed, pulled, began = [part(rank, i) for i in range(3)], [torch.zeros(1, 8192) for _ in range(2)], f.get_nanosecond()
            handler = f.push_pull(pushed, [0, 1, 2**64 - 1], pulled, [7, 8])
            f.wait(handler, timeout_ms=60000)
            f.wait(handler)
            assert torch.equal(pulled[0], sum(pushed)) and torch.equal(pulled[1], 2 * sum(pushed))
            assert f.get_all_handlers(handler) == list(range(handler, handler + 4))
            for each in f.get_all_handlers(handler):
                trace = f.fetch_trace(each)
                assert len(trace) == 8 and began <= min(trace) and max(trace) <= f.get_nanosecond()

            f.barrier(True, True)
            rows, pulled = torch.full((rank + 1, 4), rank + 1, dtype=torch.bfloat16), torch.zeros(2, 3, 4, dtype=torch.bfloat16)
            notify.stream_wait_event(f.push_pull([rows], [5], list(pulled), [0, 1], need_event=False))
            notify.wait_event_done()
            assert pulled[:, :, 0].tolist() == [[1, 1, 0] if rank else [1, 0, 0]] * 2
            for _ in range(2):
                f.wait(f.push_pull([rows], [5], [], []), 60000)
        else:
            batch = f.get_batch()
            assert len(batch) == 2
            for worker, (handler, tensors, keys) in enumerate(batch):
                assert keys == [0, 1, 2**64 - 1] and torch.equal(tensors[1], part(worker, 1))
                f.respond([(rank + 1) * sum(tensors)], handler)

            landing = torch.zeros(2, 3, 4, dtype=torch.bfloat16)
            f.register_recv_buffer(landing, [0, 1], [5, 5])
            f.barrier(True, True)
            notify.block_now_stream_and_get_batch()
            batch = notify.get_future_batch_data()
            assert landing[:, :, 0].tolist() == [[1, 0, 0], [2, 2, 0]]
            f.respond_vec(torch.ones(9, 4, dtype=torch.bfloat16), [each[1][0] for each in batch], [each[0] for each in batch])
            f.get_batch(), f.get_batch()
        f.stop()
        print("done")
    """
    places = [{"DMLC_ROLE": role, "DMLC_NODE_RANK": rank} for role in ("worker", "server") for rank in (1, 0)]
    usual = {"DMLC_ENABLE_RDMA": "ibverbs", "DMLC_INTERFACE": "auto", "DMLC_NODE_HOST": "127.0.0.1", "STEPMESH_GPU": 0}
    results = launch(source, places, 2, 2, **usual, STEPMESH_BAKCEND="CPU", STEPMESH_BIND_CPU_CORE=1, BYTEPS_RDMA_RX_DEPTH=128)
    assert [out for out, _ in results] == ["done\n"] * 4 + [""]
    for _, log in results:
        (note,) = log.splitlines()
        assert "ignores 'BYTEPS_RDMA_RX_DEPTH', 'STEPMESH_BIND_CPU_CORE'" in note


def test_groups_pair_by_gpu_without_torch():
    source = """
        import os, sys
        sys.modules["torch"] = None
        import numpy as np, fserver_lib as f
        gpu = int(os.environ["STEPMESH_GPU"])
        f.init()
        f.barrier(True, True, instance_barrier=False)
        if os.environ["DMLC_ROLE"] == "worker":
            pulled = np.zeros(1, np.int64)
            f.wait(f.push_pull([np.array([gpu])], [0], [pulled], [0]), 60000)
            print(pulled[0])
        else:
            ((handler, (tensor,), _),) = f.get_batch()
            f.respond([10 * tensor + gpu], handler)
        f.stop()
    """
    places = [{"DMLC_ROLE": "worker", "STEPMESH_GPU": gpu} for gpu in (0, 1)]
    places += [{"DMLC_ROLE": "server", "STEPMESH_GPU": gpu, "DMLC_RANK_OFFSET": -4} for gpu in (4, 5)]
    assert [out for out, _ in launch(source, places, DMLC_GROUP_SIZE=2, DMLC_ENABLE_RDMA=0)[:2]] == ["4\n", "15\n"]


def test_only_the_last_small_batch_is_kept():
    source = """
        import os, sys, weakref
        sys.modules["torch"] = None
        import numpy as np, fserver_lib as f
        f.init()
        seen = []
        for size in (8, 8, 8, 2 << 20, 8):
            if os.environ["DMLC_ROLE"] == "worker":
                f.wait(f.push_pull([np.ones(size, np.uint8)], [0], [np.zeros(1)], [0]), 60000)
            else:
                ((handler, (tensor,), _),) = f.get_batch()
                print(sum(earlier() is not None for earlier in seen), end=" ")
                seen.append(weakref.ref(tensor))
                f.respond([np.ones(1)], handler)
        tensor = None
        f.stop()
        assert all(earlier() is None for earlier in seen)
    """
    results = launch(source, [{"DMLC_ROLE": role} for role in ("server", "worker")], PINION_DEBUG_POOL="true")
    assert results[0] == ("0 1 1 1 0 ", "")


def test_servers_that_are_given_one_port_and_another_hosts_address():
    source = """
        import sys
        sys.modules["torch"] = None
        import fserver_lib as f, fserver_lib._calls as calls
        f.init()
        print(getattr(calls._node, "address", "").rpartition(":")[2])
        f.stop()
    """
    places = [{"DMLC_ROLE": role} for role in ("server", "server", "worker")]
    with reserved_port() as port:
        results = launch(source, places, servers=2, DMLC_INTERFACE="AUTO", DMLC_NODE_HOST="no..such.invalid", DMLC_PORT=port)
    ports = {int(out) for out, _ in results[:2]}
    assert len(ports) == 2
    assert port in ports


def test_faults_are_exceptions(monkeypatch):
    with pytest.raises(pinion.ClosedError, match="init"):
        fserver_lib.get_batch()
    with pinion.Scheduler() as scheduler:
        for name, value in {**JOB, "DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": scheduler.address.split(":")[1]}.items():
            monkeypatch.setenv(name, value)
        with started(script("import sys, time; sys.modules['torch'] = None; import fserver_lib as f; f.init(); time.sleep(100)")) as server:
            monkeypatch.setenv("DMLC_ROLE", "worker")
            fserver_lib.init()
            x = pinion.empty(4)
            for wrong in (
                fserver_lib.init,
                fserver_lib.get_batch,
                lambda: fserver_lib.wait(0),
                lambda: fserver_lib.push_pull([x], [], [], []),
            ):
                with pytest.raises(pinion.InvalidError):
                    wrong()
            with pytest.raises(pinion.TimeoutError):
                fserver_lib.wait(fserver_lib.push_pull([x], [0], [x], [0]), 10)
            # Exchanges that nobody waits for are forgotten, and the failure above is not raised again.
            handlers = [fserver_lib.push_pull([b"x"], [0], [], []) for _ in range(4100)]
            fserver_lib.wait(handlers[-1], 60000)
            fserver_lib.wait(fserver_lib.push_pull([b"x"], [0], [], []), 60000)
            fserver_lib.wait(handlers[0])
            with pytest.raises(pinion.InvalidError, match="forgotten"):
                fserver_lib.fetch_trace(handlers[0])
            for handler in handlers:
                fserver_lib.wait(handler)
            server.kill()
            with pytest.raises(pinion.PeerLostError):
                fserver_lib.stop()


@pytest.mark.parametrize(
    ("variables", "address", "settings"),
    [
        ({}, "10.0.0.1:8123", {}),
        ({"DMLC_ROLE": "scheduler", "DMLC_GROUP_SIZE": "8"}, ":8123", {"workers": 2, "servers": 1, "groups": 8}),
        ({"DMLC_ROLE": "scheduler", "DMLC_PS_ROOT_URI": "::1"}, "[::1]:8123", {"workers": 2, "servers": 1, "groups": 1}),
        ({"DMLC_GROUP_SIZE": "8", "DMLC_NODE_RANK": "2", "STEPMESH_GPU": "5", "DMLC_RANK_OFFSET": "-4"}, "10.0.0.1:8123", {"rank": 17}),
        ({"DMLC_GROUP_SIZE": "8", "DMLC_NODE_RANK": "1", "STEPMESH_GPU": "5", "DMLC_INSTANCE_ID": "2"}, "10.0.0.1:8123", {"rank": 10}),
        ({"DMLC_NODE_HOST": "10.0.0.2 ", "DMLC_PORT": "9000"}, "10.0.0.1:8123", {"advertise": "10.0.0.2", "listen": ":9000"}),
        ({"DMLC_NODE_HOST": "10.0.0.1", "DMLC_INTERFACE": "auto"}, "10.0.0.1:8123", {}),
        ({"DMLC_NODE_HOST": "10.0.0.1", "DMLC_INTERFACE": "AUTO"}, "10.0.0.1:8123", {}),
        ({"DMLC_NODE_HOST": "10.0.0.2", "DMLC_INTERFACE": "eth0"}, "10.0.0.1:8123", {"advertise": "10.0.0.2", "interface": "eth0"}),
        (
            {"DMLC_ROLE": "worker", "DMLC_INTERFACE": "bond0", "PS_VERBOSE": "1"},
            "10.0.0.1:8123",
            {"interface": "bond0", "log_level": "info"},
        ),
        ({"DMLC_ENABLE_RDMA": "zmq", "DMLC_INTERFACE": ""}, "10.0.0.1:8123", {"provider": "shm,tcp"}),
        ({"DMLC_ENABLE_RDMA": "0", "PINION_PROVIDER": "tcp"}, "10.0.0.1:8123", {}),
    ],
)
def test_variables(variables, address, settings):
    launch = read(JOB | variables)
    assert (launch.address, launch.settings, launch.unneeded) == (address, settings, [])


@pytest.mark.parametrize(
    ("name", "value"), [("DMLC_ROLE", "joint"), ("DMLC_PS_ROOT_URI", ""), ("DMLC_PS_ROOT_PORT", "http"), ("DMLC_RANK_OFFSET", "-1")]
)
def test_a_wrong_variable_is_named(name, value):
    with pytest.raises(pinion.InvalidError, match=name):
        read(JOB | {name: value})
