import asyncio
import socket
from contextlib import ExitStack

import uvloop

from app.cli.connection import Acceptor


def test_waiting_connections_are_accepted_in_a_few_iterations():
    accepted = []

    class Closing(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport.close())

    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as clients:
            acceptor = Acceptor(listener, Closing, None)
            for _ in range(100):
                clients.enter_context(socket.create_connection(listener.getsockname()))
            for _ in range(20):
                await asyncio.sleep(0)
            acceptor.close()

    uvloop.run(main())
    assert len(accepted) == 100
