"""Addresses, and failed calls in words."""

import grpc
import pytest

from joulemesh_proto import transport
from joulemesh_proto.credentials import Secrets
from joulemesh_proto.errors import InputError
from peers.needs import free_port


@pytest.mark.parametrize(
    ("address", "parts", "whole"),
    [
        ("head-1.example", ("head-1.example", 7450), "head-1.example:7450"),
        ("127.0.0.1:0", ("127.0.0.1", 0), "127.0.0.1:0"),
        ("[::1]:65535", ("::1", 65535), "[::1]:65535"),
    ],
)
def test_addresses(address, parts, whole):
    assert transport.split_address(address) == parts
    assert transport.join_address(*parts) == whole


@pytest.mark.parametrize(
    "address", ["", ":1", "h:", "h:65536", "::1", "http://h:1", "h:1\n", "a b"]
)
def test_a_bad_address_says_how_to_write_one(address):
    with pytest.raises(InputError, match="write HOST:PORT"):
        transport.split_address(address)


def test_loopback():
    assert all(map(transport.is_loopback, ["127.0.0.1", "127.9.9.9", "::1", "localhost"]))
    assert not any(map(transport.is_loopback, ["0.0.0.0", "::", "0"]))


def test_a_closed_port_is_described_in_two_words():
    address = f"127.0.0.1:{free_port()}"
    with transport.connect(address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/any/Call")(b"", timeout=10)
    assert transport.explain(caught.value, address, Secrets()) == "connection refused"
