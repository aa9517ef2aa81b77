"""The metrics endpoint as an HTTP server, and the addresses on which it answers."""

import contextlib
import email.utils
import http.client
import re
import socket
import time

import pytest

import tensorferry
from harness import PATIENCE, eventually
from hosts import Host, require_iproute2, start_isolated
from ports import free_port

HOST = "Host: a\r\n"
GET = "GET /metrics HTTP/1.1\r\n"
REQUESTS = {
    "plain": (f"{GET}{HOST}\r\n", 200),
    "query": (f"GET /metrics?a=/b&c[]=d HTTP/1.1\r\n{HOST}\r\n", 200),
    "escaped path": (f"GET /%6detrics HTTP/1.1\r\n{HOST}\r\n", 200),
    "absolute form": (f"GET HTTP://[::1]:80/metrics?a HTTP/1.1\r\n{HOST}\r\n", 200),
    "1.0 without host": ("GET /metrics HTTP/1.0\r\n\r\n", 200),
    "later minor version": (f"GET /metrics HTTP/1.2\r\n{HOST}\r\n", 200),
    "empty line first": (f"\r\n{GET}{HOST}\r\n", 200),
    "bare line feeds": ("GET /metrics HTTP/1.1\nhOsT:\ta:1 \n\n", 200),
    "empty host": (f"{GET}Host:\r\n\r\n", 200),
    "equal lengths": (f"{GET}{HOST}Content-Length: 1, 1\r\n\r\nx", 200),
    "chunked": (f"{GET}{HOST}Transfer-Encoding: Chunked\r\n\r\n0\r\n\r\n", 200),
    "if it exists": (f"{GET}{HOST}If-Match: *\r\n\r\n", 200),
    "unless it exists": (f"{GET}{HOST}If-None-Match: *\r\n\r\n", 304),
    "no host": (f"{GET}\r\n", 400),
    "two hosts": (f"{GET}{HOST}{HOST}\r\n", 400),
    "bad host": (f"{GET}Host: a b\r\n\r\n", 400),
    "bad port": (f"{GET}Host: a:b\r\n\r\n", 400),
    "open bracket": (f"{GET}Host: [::1\r\n\r\n", 400),
    "space before colon": (f"{GET}{HOST}A : b\r\n\r\n", 400),
    "folded line": (f"{GET}{HOST}A: b\r\n c: d\r\n\r\n", 400),
    "bare return": (f"{GET}{HOST}A: b\rc\r\n\r\n", 400),
    "nul": (f"{GET}{HOST}A: \0\r\n\r\n", 400),
    "no version": ("GET /metrics\r\n", 400),
    "bad version": (f"GET /metrics http/1.1\r\n{HOST}\r\n", 400),
    "no target": (f"GET  HTTP/1.1\r\n{HOST}\r\n", 400),
    "relative target": (f"GET metrics HTTP/1.1\r\n{HOST}\r\n", 400),
    "bad escape": (f"GET /metrics%6 HTTP/1.1\r\n{HOST}\r\n", 400),
    "user in url": (f"GET http://u@a/metrics HTTP/1.1\r\n{HOST}\r\n", 400),
    "url without host": (f"GET http:///metrics HTTP/1.1\r\n{HOST}\r\n", 400),
    "bad length": (f"{GET}{HOST}Content-Length: -1\r\n\r\n", 400),
    "two lengths": (f"{GET}{HOST}Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
    "not chunked": (f"{GET}{HOST}Transfer-Encoding: gzip\r\n\r\n", 400),
    "cut short": (f"{GET}{HOST}", 400),
    "other path": (f"GET /metrics/a HTTP/1.1\r\n{HOST}\r\n", 404),
    "url without path": (f"GET http://a HTTP/1.1\r\n{HOST}\r\n", 404),
    "post": (f"POST /metrics HTTP/1.1\r\n{HOST}Content-Length: 500000\r\n\r\n{'x' * 500_000}", 405),
    "options": (f"OPTIONS * HTTP/1.1\r\n{HOST}\r\n", 405),
    "if it matches": (f'{GET}{HOST}If-Match: "a"\r\n\r\n', 412),
    "long target": (f"GET /{'a' * 20_000} HTTP/1.1\r\n{HOST}\r\n", 414),
    "https": (f"GET https://a/metrics HTTP/1.1\r\n{HOST}\r\n", 421),
    "long header": (f"{GET}{HOST}A: {'a' * 20_000}\r\n\r\n", 431),
    "unknown method": (f"get /metrics HTTP/1.1\r\n{HOST}\r\n", 501),
    "unknown coding": (f"{GET}{HOST}Transfer-Encoding: gzip, chunked\r\n\r\n", 501),
    "http 2": ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505),
}


@pytest.fixture(scope="module")
def port():
    with tensorferry.Agent("a", metrics_port=(number := free_port()), paths="local"):
        yield number


def exchange(port, request, address="127.0.0.1"):
    with socket.create_connection((address, port), PATIENCE) as link, link.makefile("rb") as answer:
        link.sendall(request.encode())
        link.shutdown(socket.SHUT_WR)
        version, status, _ = answer.readline().split(maxsplit=2)
        assert version == b"HTTP/1.1"
        return int(status), dict(http.client.parse_headers(answer)), answer.read().decode()


@pytest.mark.parametrize("case", REQUESTS)
def test_a_request_gets_its_status_and_head_gets_the_same_without_content(port, case):
    request, expected = REQUESTS[case]
    before = int(time.time()) - 1
    status, headers, content = exchange(port, request)
    assert status == expected
    assert ('agent="a"' in content, "version=0.0.4" in headers.get("Content-Type", "")) == (status == 200,) * 2
    assert (int(headers.get("Content-Length", 0)), bool(content)) == (len(content), status != 304)
    assert (headers["Allow"], headers["Connection"]) == ("GET, HEAD", "close")
    assert headers.pop("Date") in [
        email.utils.formatdate(at, usegmt=True) for at in range(before, int(time.time()) + 2)
    ]
    if "GET " in request:
        status, of_head, content = exchange(port, request.replace("GET ", "HEAD "))
        del of_head["Date"]
        assert (status, of_head, content) == (expected, headers, "")


def test_a_request_may_come_byte_by_byte(port):
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as link, link.makefile() as answer:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in f"\r\n{GET}{HOST}\r\n":
            link.sendall(byte.encode())
            time.sleep(0.001)
        assert answer.read().startswith("HTTP/1.1 200 OK\n")


POD = ["10.9.0.1", "fd09::1"]
LOOPBACK = ["127.0.0.1", "::1"]
PORT = 19090


@pytest.fixture
def pod(cleanup):
    require_iproute2()
    host = start_isolated(cleanup, Host, None, environment={"TENSORFERRY_BIND": ""})
    addresses = f"address add {POD[0]}/24 dev wire", f"address add {POD[1]}/64 dev wire nodad"
    host.call("ip", "link add wire type veth peer name end", *addresses, "link set wire up", "link set end up")
    return host


def agents_by_address():
    found = {}
    for address in POD + LOOPBACK:
        with contextlib.suppress(OSError):
            text = exchange(PORT, f"{GET}{HOST}\r\n", address)[2]
            found[address] = "".join(sorted(set(re.findall(r'agent="(\w+)"', text))))
    return found


def served_with(host, *binds):
    with contextlib.ExitStack() as stack:
        for name, bind in zip("ab", binds, strict=False):
            stack.enter_context(tensorferry.Agent(name, bind=bind, metrics_port=PORT, paths="local"))
        return agents_by_address()


def test_it_answers_on_the_bound_addresses_and_on_loopback(pod):
    for bind, expected in {
        "": POD + LOOPBACK,
        "wire": POD + LOOPBACK,
        POD[0]: [POD[0], *LOOPBACK],
        POD[1]: [POD[1], *LOOPBACK],
        "0.0.0.0": [POD[0], *LOOPBACK],
        "127.0.0.1": ["127.0.0.1"],
    }.items():
        assert pod.call("apply", served_with, bind) == dict.fromkeys(expected, "a"), bind
    pod.call("ip", "address delete ::1/128 dev lo")
    assert pod.call("apply", served_with, POD[0]) == {POD[0]: "a", "127.0.0.1": "a"}


def test_agents_with_other_addresses_share_loopback(pod):
    assert pod.call("apply", served_with, *POD) == {POD[0]: "a", POD[1]: "b", "127.0.0.1": "ab", "::1": "ab"}
    assert pod.call("apply", served_with, POD[0], "127.0.0.1") == {POD[0]: "a", "127.0.0.1": "ab", "::1": "a"}


def start_beside_another_program(host):
    lines = []
    with contextlib.ExitStack() as stack:
        with socket.create_server(("127.0.0.1", PORT)):
            stack.enter_context(tensorferry.Agent("a", bind=POD[0], metrics_port=PORT, paths="local"))
            try:
                tensorferry.Agent("b", bind="127.0.0.1", metrics_port=PORT, paths="local")
            except tensorferry.Error as error:
                lines.append(str(error))
        eventually(lambda: agents_by_address() == dict.fromkeys([POD[0], *LOOPBACK], "a"))
    return lines


def test_loopback_is_served_once_another_program_lets_go_of_it(capfd, request):
    pod = request.getfixturevalue("pod")  # Only now does it inherit the descriptor that capfd reads.
    (refusal,) = pod.call("apply", start_beside_another_program)
    assert f"cannot listen on 127.0.0.1:{PORT}" in refusal
    assert "Address already in use; the other addresses are served" in capfd.readouterr().err
