"""Keeps connections to a port of this host open, in the middle of a request, and renews them."""

import select
import socket
import sys


def connect():
    connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
    connection.sendall(b"GET /")
    return connection


waiting = select.poll()
held = {}
for dropped in range(10**9):
    while len(held) < 200:
        connection = connect()
        held[connection.fileno()] = connection
        waiting.register(connection, select.POLLIN)
    if dropped == 0:
        print("holding", flush=True)
    for descriptor, _ in waiting.poll():
        waiting.unregister(descriptor)
        held.pop(descriptor).close()
