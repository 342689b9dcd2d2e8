"""Signals, forks, exits, and machines without a usable driver."""

import os
import signal

import pytest

import pinion
from support import BIN, finish, ramp, run, script, started


def test_only_the_monitor_thread_of_go_has_timer_slack():
    """Reading another thread's slack takes a capability. The monitor is the second thread that the library starts."""
    source = """
        import os, pinion
        before = set(os.listdir("/proc/self/task"))
        with pinion.Scheduler():
            threads = [os.getpid(), *sorted(map(int, set(os.listdir("/proc/self/task")) - before))]
            print([i for i, thread in enumerate(threads) if int(open(f"/proc/{thread}/timerslack_ns").read()) > 1_000_000])
    """
    assert run(["unshare", "--map-root-user", *script(source)]) == "[2]\n"
    assert run(["unshare", "--map-root-user", "taskset", "-c", str(min(os.sched_getaffinity(0))), *script(source)]) == "[]\n"


def test_ctrl_c_ends_every_wait():
    source = """
        import os, signal, threading, pinion
        signal.signal(signal.SIGINT, signal.default_int_handler)
        empty = pinion.Scheduler(workers=2)
        scheduler = pinion.Scheduler(workers=2)
        server = pinion.Responder(scheduler.address)
        kept = []
        other = threading.Thread(target=lambda: kept.append(pinion.Worker(scheduler.address)))
        other.start()
        worker = pinion.Worker(scheduler.address)
        other.join()
        x = pinion.alloc(100_000)
        for wait in (
            lambda: pinion.Worker(empty.address),
            empty.await_start,
            scheduler.await_end,
            server.next_batch,
            worker.barrier,
            lambda: worker.push_pull({"x": x}),
            lambda: worker.start_push_pull({"y": x}).wait(),
            lambda: worker.exchange([x], [x]),
        ):
            try:
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        worker.push({"still works": x})
    """
    assert run(script(source)).split() == ["interrupted"] * 8


def test_a_handler_that_returns_cancels_nothing(start):
    first, second = start(workers=2).workers
    value, handles = ramp(4), []
    previous = signal.signal(signal.SIGALRM, lambda *_: handles.append(second.start_push_pull({"x": ramp(4)})))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    first.push_pull({"x": value}, timeout=60)
    signal.signal(signal.SIGALRM, previous)
    handles[0].wait()
    assert value.tolist() == [0, 2, 4, 6]


def test_forks(start):
    source = """
        import os, sys, warnings, pinion
        warnings.simplefilter("ignore")

        def in_child(*calls):
            if os.fork():
                assert os.wait()[1] == 0
                return
            for call in calls:
                try:
                    call()
                    print("works")
                except pinion.ForkedError as error:
                    print("refused" if "spawn" in error.remedy else error)
            sys.exit()

        in_child(lambda: pinion.Client(sys.argv[1]).stored())
        with pinion.Client(sys.argv[1]) as client:
            x = pinion.alloc(1000)
            handle = client.start_push({"x": x}, set=True)
            in_child(client.stored, handle.done, handle.wait, lambda: client.pull({"x": x}), lambda: pinion.alloc(1), pinion.Scheduler)
            handle.wait()
            client.pull({"x": x})
    """
    assert run(script(source, start().address)).split() == ["works"] + ["refused"] * 6


def test_children_of_one_parent_are_different_clients(start):
    """Each loads the library after the fork, with the same random bytes from the kernel."""
    source = """
        import os, sys, pinion
        for child in range(6):
            if os.fork() == 0:
                with pinion.Client(sys.argv[1]) as client:
                    x = pinion.alloc(1)
                    memoryview(x)[0] = 1
                    for _ in range(200):
                        client.push({"total": x})
                sys.exit()
        assert [os.wait()[1] for child in range(6)] == [0] * 6
        with pinion.Client(sys.argv[1]) as client:
            x = pinion.alloc(1)
            client.pull({"total": x})
            print(memoryview(x)[0])
    """
    assert run(script(source, start().address)) == "1200.0\n"


@pytest.mark.parametrize(("ending", "error"), [("pass", pinion.PeerLeftError), ("os.kill(os.getpid(), 9)", pinion.PeerLostError)])
def test_a_program_that_ends_without_closing(ending, error):
    source = f"""
        import os, sys, pinion
        worker = pinion.Worker(sys.argv[1])
        worker.barrier()
        worker.start_push({{"x": pinion.alloc(1 << 20)}}).wait()
        {ending}
    """
    with (
        pinion.Scheduler(workers=2) as scheduler,
        pinion.Server(scheduler.address),
        started(script(source, scheduler.address)) as process,
        pinion.Worker(scheduler.address) as worker,
    ):
        worker.barrier()
        with pytest.raises(error):
            worker.push_pull({"y": ramp(4)})
        if error is pinion.PeerLeftError:
            assert finish(process) == ("", "")


@pytest.mark.parametrize(("folders", "cause"), [("none", "CUDA"), ("gpu", "CUDA_ERROR_NO_DEVICE"), ("old-cuda:gpu", "lacks")])
def test_only_gpu_memory_is_unavailable_without_a_driver(start, folders, cause):
    source = """
        import sys, pinion, fserver_lib
        assert not {"numpy", "torch"} & set(sys.modules)
        with pinion.Client(sys.argv[1]) as client:
            client.push({"x": pinion.alloc(100_000)})
            print(*client.stats()["providers"])
        try:
            pinion.alloc(4, gpu=0)
        except pinion.UnavailableError as error:
            print(error)
    """
    path = ":".join(str(BIN / folder) for folder in folders.split(":"))
    output = run(script(source, start().address), LD_LIBRARY_PATH=path, CUDA_VISIBLE_DEVICES="-1", LD_BIND_NOW=1)
    providers, error = output.split("\n", 1)
    assert providers == "shm"
    assert cause in error
