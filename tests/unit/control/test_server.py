import asyncio
import itertools
import socket

from rtj.control.server import LifoAcceptor


def served(callers, clock):
    """Return the callers that were answered, in order, and the acceptor. All have connected before it opens."""

    async def scenario():
        answered, acceptor = [], LifoAcceptor(None, clock)

        class HangUp(asyncio.Protocol):
            def connection_made(self, transport):
                answered.append(ports.index(transport.get_extra_info("peername")[1]))
                transport.close()

        with socket.create_server(("127.0.0.1", 0), backlog=callers) as listener:
            listener.setblocking(False)
            streams = [await asyncio.open_connection(*listener.getsockname()) for _ in range(callers)]
            ports = [writer.get_extra_info("sockname")[1] for _, writer in streams]
            admitting = asyncio.create_task(acceptor.accept_forever(listener, HangUp))
            for reader, writer in streams:
                await reader.read()
                writer.close()
            admitting.cancel()
            await asyncio.wait([admitting])
        return answered, acceptor

    return asyncio.run(scenario())


def test_a_burst_of_connections_is_served_newest_first():
    answered, acceptor = served(100, lambda: 7.0)

    assert answered == list(reversed(range(100)))
    assert acceptor.open_since == 7.0


def test_connections_that_waited_too_long_are_dropped_and_their_pods_not_blamed():
    before_the_sixth_call = itertools.repeat(0.0, 2 + 5)
    answered, acceptor = served(8, lambda: next(before_the_sixth_call, 60.0))

    assert answered == [7, 6, 5]
    assert acceptor.open_since == 60.0
