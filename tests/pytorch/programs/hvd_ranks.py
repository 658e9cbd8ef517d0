"""Starts ranks by forking, so that PyTorch is imported once for many groups."""

import atexit
import faulthandler
import os
import secrets
import socket
import sys
import tempfile
import traceback
import unittest

raises = unittest.TestCase().assertRaisesRegex
warns = unittest.TestCase().assertWarnsRegex


def _be_rank(program, variables):
    status = 1
    try:
        os.environ.update(variables)
        faulthandler.dump_traceback_later(120, exit=True)
        program()
        atexit._run_exitfuncs()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def on_ranks(size, program, **variables):
    """Returns each rank's exit status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    secret, path = tempfile.mkstemp()
    os.unlink(path)
    os.write(secret, secrets.token_hex(16).encode())
    variables |= {
        "SGANG_MEETING_FILE": f"/proc/self/fd/{secret}",
        "SGANG_WORLD_SIZE": str(size),
        "SGANG_LOCAL_SIZE": str(size),
        "SGANG_MASTER_ADDR": "127.0.0.1",
        "SGANG_MASTER_PORT": str(port),
        "UCX_NET_DEVICES": "lo",
    }
    sys.stdout.flush()
    children = []
    for rank in map(str, range(size)):
        if (child := os.fork()) == 0:
            _be_rank(program, variables | {"SGANG_RANK": rank, "SGANG_LOCAL_RANK": rank})
        children.append(child)
    os.close(secret)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
