"""A run of the C API whose state is a count, without PyTorch. A test's script imports it."""

import ctypes
import os
import sys
import time
from ctypes import byref, c_char_p, c_double, c_float, c_int32, c_uint32, c_uint64, c_void_p

OK, REGROUPED, STOPPED, DISMISSED, BROKEN, BAD_INPUT = 0, 1, 2, 3, -1, -2
FLOAT32 = 5
library = ctypes.CDLL(os.environ["SGANG_LIBRARY"])
library.sgang_error.restype = c_char_p
Callback = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p)


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("count", c_uint64), ("type", c_int32), ("on_gpu", c_int32))


def buffer_of(values):
    return byref(Buffer(ctypes.addressof(values), len(values), FLOAT32, 0))


def check(status):
    if status < BROKEN:
        sys.exit(library.sgang_error().decode())
    return status


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


group = c_void_p()
check(library.sgang_open(-1, byref(group)))


def rank():
    return library.sgang_rank(group)


class Counter:
    """Each step adds 1 to values[0]."""

    def __init__(self, keys=(), size=1, on_load=lambda self: 0):
        self.values, self.saves, self.loads = (c_float * size)(), 0, []
        self.run, self.sum = c_void_p(), c_void_p()

        def save(_, state):
            self.saves += 1
            shape = byref(c_uint64(size))
            return library.sgang_state_put(
                c_void_p(state), b"weights/count", shape, 1, buffer_of(self.values)
            )

        def load(_, state):
            address, count = c_void_p(), c_uint64()
            library.sgang_state_get(c_void_p(state), b"weights/count", byref(address), byref(count))
            self.values[0] = c_float.from_address(address.value).value
            self.loads.append(self.get("source"))
            return on_load(self) or 0

        self.callbacks = Callback(save), Callback(load)
        check(library.sgang_run_open(group, *self.callbacks, None, byref(self.run)))
        check(library.sgang_sum_open(group, 0, -1, c_double(1), None, byref(self.sum)))
        for key, value in dict(keys).items():
            check(library.sgang_run_set(self.run, key.encode(), str(value).encode()))

    def call(self, name, *arguments):
        return getattr(library, "sgang_" + name)(self.run, *arguments)

    def join(self):
        check(self.call("run_join"))
        return self

    def get(self, key):
        value = c_char_p()
        check(self.call("run_get", key.encode(), byref(value)))
        return value.value.decode()

    def progress(self):
        """The step and the offset."""
        words = (c_uint64 * 4)()
        self.call("run_progress", words)
        return words[0], words[2]

    def begin(self):
        while (status := check(self.call("step_begin"))) == REGROUPED:
            pass
        if status != OK:
            self.close()
            sys.exit({STOPPED: 75, DISMISSED: 0, BROKEN: 1}[status])

    def reduce(self):
        """The number of ranks, or None if one was lost."""
        one = (c_float * 1)(1)
        self.in_flight = one
        library.sgang_sum_begin(self.sum, byref(c_uint32()), byref(c_uint32()))
        library.sgang_sum_add(self.sum, buffer_of(one))
        library.sgang_sum_next(self.sum)
        return one[0] if check(self.call("step_reduce", self.sum, None)) == OK else None

    def update(self):
        """A step up to its commit."""
        self.begin()
        while not self.reduce():
            self.begin()
        self.values[0] += 1

    def commit(self, loss=1.0):
        check(self.call("step_commit", c_uint64(10), c_double(loss), c_double(0)))

    def steps(self, count, loss=1.0):
        for _ in range(count):
            self.update()
            self.commit(loss)

    def pause(self, in_step=False):
        check(self.call("run_pause", in_step, c_uint64(10)))

    def saved(self):
        """The names of the published checkpoints, less their incarnations and generations."""
        folder = self.get("checkpoint.dir")
        found = []
        for name in sorted(os.listdir(folder)):
            if os.path.exists(f"{folder}/{name}/manifest.json"):
                step, _, _, *phase = name.split(".")
                found.append(".".join([str(int(step[5:])), *phase]))
        return found

    def finish(self):
        while check(self.call("run_finish")) == REGROUPED:
            pass

    def close(self):
        self.call("run_close")
        self.run = None
