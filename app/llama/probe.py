"""`python -m app.llama.probe [CARD...]`: answers the front's questions until its input ends."""

import os
import sys

from app.core.children import die_with_parent
from app.core.devices import BuildInfo, Device, is_later_card, rpc_device_name, rpc_server_of
from app.core.errors import ModelLoadError
from app.core.framing import FrameDecoder, encode
from app.core.probing import (
    Answer,
    Inspect,
    ListDevices,
    Listing,
    Project,
    Projection,
    Question,
    ReadGpus,
    Readings,
    Ready,
    Refusal,
    SizeProjector,
)
from app.llama import cards, dry_run, library
from app.llama.projector_size import projector_memory


def answer(question: Question) -> Answer:
    try:
        match question:
            case ListDevices():
                return _list_devices(question)
            case ReadGpus(names):
                library.start()
                return Readings(library.gpu_readings(names))
            case Inspect():
                library.start()
                return dry_run.inspect(question.files)
            case Project():
                library.start(question.options.rpc_servers)
                return Projection(dry_run.project(question))
            case SizeProjector(path, options):
                library.start()
                return Projection(projector_memory(path, options))
    except ModelLoadError as error:
        return Refusal(error.message)


def _list_devices(question: ListDevices) -> Listing:
    library.start(question.rpc_servers)
    if question.server is not None:
        library.device_handle(rpc_device_name(question.server))
    names = [name for name in library.device_names() if rpc_server_of(name) == question.server]
    closed = [name for name in names if is_later_card(name) and name != question.card]
    devices = library.devices([question.card] if question.card else {*names} - {*closed})
    for name in closed:
        index = names.index(name)
        devices.insert(index, Device(index, name, "", "gpu", library.backend_of(name), 0, 0))
    return Listing(BuildInfo(library.version(), library.backends()), devices)


def main() -> None:
    die_with_parent()
    cards.show_only(sys.argv[1:])
    # Some backends print to standard output, which would corrupt the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(message: Answer) -> None:
        answers.write(encode(message))
        answers.flush()

    send(Ready())
    questions: FrameDecoder[Question] = FrameDecoder(Question)
    while data := os.read(sys.stdin.fileno(), 65536):
        for question in questions.feed(data):
            send(answer(question))


if __name__ == "__main__":
    main()
