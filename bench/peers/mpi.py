"""The named MPI figures on mpi4py, for two ranks. mpi.ts beside this file does the same."""
import sys
from array import array
from statistics import median

from mpi4py import MPI

WARM_UP = 30
ROUNDS = 15
OBJECT = {"id": 42, "name": "sensor", "values": [1.5, 2.5, 3.5], "ok": True}

world = MPI.COMM_WORLD
rank = world.rank
other = 1 - rank


def ping_pongs(steps):
    data, into = array("d", [rank + 1]), array("d", [0])
    send, receive = world.Send, world.Recv
    for _ in range(steps):
        if rank == 0:
            send(data, 1, 0)
        receive(into, other, 0)
        if rank == 1:
            send(data, 0, 0)
    assert into[0] == other + 1


def object_ping_pongs(steps):
    send, receive = world.send, world.recv
    for _ in range(steps):
        if rank == 0:
            send(OBJECT, 1, 0)
        received = receive(None, other, 0)
        if rank == 1:
            send(OBJECT, 0, 0)
    assert received == OBJECT


FIGURES = {"ping-pong-8": (ping_pongs, 30_000), "ping-pong-object": (object_ping_pongs, 5000)}

for name in sys.argv[1:]:
    run, steps = FIGURES[name]
    micros = []
    for _ in range(WARM_UP + ROUNDS):
        world.Barrier()
        start = MPI.Wtime()
        run(steps)
        micros.append((MPI.Wtime() - start) * 1e6 / steps)
    if rank == 0:
        print(name, median(micros[WARM_UP:]))
