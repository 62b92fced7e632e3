from unittest.mock import Mock

from app.pool.workers.outbox import Outbox


def test_tenants_take_turns_at_a_full_socket():
    transport = Mock(is_closing=lambda: False)
    outbox = Outbox(transport)
    transport.write.side_effect = lambda _: outbox.pause()
    for data in (b"a1", b"a2", b"a3", b"b1"):
        outbox.put(chr(data[0]), data)
    for _ in range(3):
        outbox.resume()
    assert [call.args[0] for call in transport.write.mock_calls] == [b"a1", b"a2", b"b1", b"a3"]
