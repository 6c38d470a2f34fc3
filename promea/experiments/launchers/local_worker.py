"""A process that does one job after another for the sweep that started it, and never outlives it."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from tqdm import tqdm

SHUTDOWN_TIMEOUT_SECONDS = 20


def serve_jobs(connection: Connection) -> None:
    # Ctrl-C reaches the sweep too, which then stops its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # tqdm's default lock is a named semaphore, which a process that ends by a signal would leak.
    tqdm.set_lock(threading.RLock())
    from promea.experiments.sweeps.execution import execute_job

    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            connection.send(execute_job(connection.recv()))


def _exit_with_parent() -> None:
    """Standard input ends when the sweep closes it, or dies. Training answers SIGTERM with a checkpoint."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    serve_jobs(Connection(int(sys.argv[1])))
