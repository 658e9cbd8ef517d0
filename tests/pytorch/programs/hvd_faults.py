"""Named operations when a rank leaves, dies or stalls, alone and between the epochs of a Run."""

import functools
import os
import resource
import signal
import time
from pathlib import Path

import torch
from hvd_ranks import on_ranks, raises
from torch.utils.data import DataLoader

import sgang
import sgang.torch as hvd
from harness.supervisor import Supervisor


def lose(lost, how, call):
    hvd.init()
    if hvd.rank() == lost:
        return os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else None
    for _ in range(2):
        with raises(sgang.Broken, "lost|has left"):
            call()


def a_loss_ends_every_wait():
    calls = [lambda: hvd.allreduce(torch.ones(1), name="x"), hvd.join]
    for lost, how, call in ((0, "exits", 0), (2, "exits", 1), (0, "dies", 1), (1, "dies", 0)):
        statuses = on_ranks(3, functools.partial(lose, lost, how, calls[call]))
        assert statuses == [-9 if (rank, how) == (lost, "dies") else 0 for rank in range(3)]


def stall(late):
    hvd.init()
    handle = None if hvd.rank() == late else hvd.allreduce_async(torch.ones(1), name="slow")
    if hvd.rank() == 0:
        os.dup2(os.open("stall.log", os.O_WRONLY | os.O_TRUNC), 2)
    hvd.barrier()
    while f'"slow" has waited 1 s for rank {late}' not in Path("stall.log").read_text():
        time.sleep(0.01)
    assert hvd.synchronize(handle or hvd.allreduce_async(torch.ones(1), name="slow")).item() == 1


def stall_to_the_limit():
    hvd.init()
    with raises(sgang.Broken, r'timed out: allreduce "\d" has waited 1 s'):
        hvd.allreduce(torch.ones(1), name=str(hvd.rank()))


def stalls_are_named():
    for late in (0, 2):
        Path("stall.log").write_text("")
        assert on_ranks(3, functools.partial(stall, late), SGANG_STALL_WARNING="1") == [0] * 3
    assert on_ranks(2, stall_to_the_limit, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1") == [0] * 2


def rest():
    """With nothing under way, no thread wakes."""
    hvd.init()
    hvd.synchronize(hvd.allreduce_async(torch.ones(1)))
    for _ in range(100):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        time.sleep(0.2)
        if resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before <= 2:
            return
    raise AssertionError("a thread keeps waking")


def interrupt():
    hvd.init()
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(torch.ones(1), name="late")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with raises(KeyboardInterrupt, ""):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            hvd.synchronize(handle)
    hvd.barrier()
    handle = hvd.allreduce_async(torch.ones(1), name="late") if hvd.rank() else handle
    assert hvd.synchronize(handle).item() == 1


def train_and_evaluate(victim):
    """The victim dies in the second evaluation, and the others go on without it."""
    hvd.init()
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = sgang.Run(model, optimizer, DataLoader(torch.ones(12, 1), 6))
    seen, first = [], hvd.add_process_set([0])
    for epoch in run.epochs(4):
        for batch in run:
            # It is finished before the step's own collectives begin.
            handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum)
            optimizer.zero_grad()
            run.backward(model(batch).mean())
            optimizer.step()
            assert hvd.synchronize(handle).item() == hvd.size()
        if epoch == 1 and os.environ["SGANG_MEMBER"] == str(victim):
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            seen.append(len(hvd.allgather_object(epoch)))
        except sgang.Broken:
            seen.append("broken")
    with raises(ValueError, "not registered"):
        hvd.barrier(first)
    print("evaluated by", seen)


def a_run_goes_on():
    for victim in (1, 3):
        program = functools.partial(train_and_evaluate, victim)
        outcome = Supervisor(program, Path(f"job{victim}"), ranks=3, least=2, replace=False).run()
        assert outcome.state == "succeeded", outcome
        assert outcome.log.count("evaluated by [3, 'broken', 2, 2]") == 2, outcome


def the_timeline_is_written():
    assert on_ranks(2, hvd.init, HOROVOD_TIMELINE="timeline.json") == [0, 0]
    assert '"name":"rank-0"' in Path("timeline.json").read_text()


a_loss_ends_every_wait()
the_timeline_is_written()
stalls_are_named()
assert on_ranks(2, rest) == [0, 0]
assert on_ranks(2, interrupt) == [0, 0]
a_run_goes_on()
