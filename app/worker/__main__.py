"""`python -P -m app.worker FD`: serve one model over an inherited socket."""

import gc
import logging
import os
import signal
import socket
import sys

from app.core.children import die_with_parent
from app.core.errors import CorralError, OutOfMemoryError
from app.core.events import Loaded, LoadFailed, LoadProgress
from app.core.jobs import Command, Load
from app.llama import cards
from app.worker.loop import Channel, FrontGoneError, WorkerLoop
from app.worker.worker import Worker


def serve(channel: Channel) -> None:
    commands: list[Command] = []
    while not commands:
        commands = channel.receive(wait=True)
    if not isinstance(commands[0], Load):
        return
    reported = 0.0

    def report(fraction: float) -> None:
        nonlocal reported
        if fraction - reported >= 0.02:
            reported = fraction
            channel.send(LoadProgress(fraction))

    def announce_pass() -> None:
        channel.send(LoadProgress(1.0, warming_up=True))

    cards.show_only(commands[0].spec.options.devices)
    try:
        worker = Worker(commands[0].spec, report, announce_pass)
    except (CorralError, OSError) as error:
        channel.send(LoadFailed(str(error), isinstance(error, OutOfMemoryError)))
        return
    # What exists now lives as long as the process, and need not be scanned between steps.
    gc.freeze()
    channel.send(Loaded(worker.info))
    preprocessor = worker.preprocessor(channel.wake)
    WorkerLoop(channel, preprocessor, worker.engine, worker.limit_threads).run()
    worker.shut_down()


def main() -> None:
    die_with_parent()
    # A terminal or a supervisor may signal the whole group, but the front decides when we stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A step gives up the GIL many times, and each time may wait this long for the preprocessor.
    sys.setswitchinterval(0.001)
    logging.basicConfig(format="%(message)s")
    status = 0
    try:
        serve(Channel(socket.socket(fileno=int(sys.argv[1]))))
    except FrontGoneError:
        pass
    except Exception:
        logging.exception("The worker failed")
        status = 1
    # An orderly exit would wait for threads that may be in the middle of encoding an image.
    os._exit(status)


if __name__ == "__main__":
    main()
