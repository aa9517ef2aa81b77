"""Reaching a host that has several interfaces, a bridge, no default route, IPv6 or a forwarded port."""

import os
import re
import signal
import socket
import threading

import numpy as np
import pytest

import tensorferry
import tensorferry.moe
from buffers import MIB, noise
from doctor_harness import NO_GPU, doctor_on
from harness import PATIENCE, raises, require_ucx
from hosts import Network, run
from tensorferry.moe._store import AnyStore

pytestmark = pytest.mark.usefixtures("forked_peers")

TCP = {"paths": "tcp", "log": "error"}


def dead_end(name, address):
    """An interface behind which nothing answers."""
    return (
        f"link add {name} type veth peer name {name}-end",
        f"address add {address} dev {name}" + " nodad" * (":" in address),
        f"link set {name}-end up",
        f"link set {name} up",
    )


BRIDGE = ("link add docker0 type bridge", "address add 172.17.0.1/16 dev docker0", "link set docker0 up")
NO_IPV4, NO_IPV6 = ("-4 address flush dev wire",), ("-6 address flush dev wire scope global",)


def management(number):
    """A default route whose gateway drops everything."""
    gateway = f"10.{number}.0.1"
    return (
        *dead_end("mgmt", f"10.{number}.0.5/24"),
        f"neighbour add {gateway} lladdr 02:00:00:00:00:01 dev mgmt",
        f"route add default via {gateway}",
    )


LAYOUTS = {
    "a bridge and no default route": lambda number: BRIDGE,
    "a management network with the default route": management,
    "IPv6 and a bridge": lambda number: (*NO_IPV4, *BRIDGE),
    "IPv6 and a management network": lambda number: (*NO_IPV4, *management(number)),
    "a caller without IPv4": lambda number: NO_IPV4 if number == 1 else (),
    "a caller without IPv6": lambda number: NO_IPV6 if number == 1 else (),
    "an owner without IPv4": lambda number: NO_IPV4 if number == 2 else (),
}


@pytest.fixture
def hosts(cleanup, tmp_path):
    def make(layout=lambda number: ()):
        near, far = Network(cleanup, tmp_path, 2).hosts
        for number, host in enumerate((near, far), 1):
            host.call("ip", *layout(number))
        return near, far

    return make


def set_variables(_, variables):
    os.environ.update(variables)


def cover(host, path, text, folder):
    """Shows this host alone another text at `path`."""
    file = folder / f"{host.process.pid}-{os.path.basename(path)}"
    file.write_text(text)
    host.call("apply", _mount, file, path)


def _mount(_, file, path):
    run(f"mount --bind {file} {path}")


def advertised(host, capfd, **options):
    capfd.readouterr()
    host.call("start", "far", {"paths": "tcp", "log": "info", **options})
    return re.findall(r"([^ ]+):\d+", re.search("advertises (.*)", capfd.readouterr().err)[1])


# UCX's own TCP has one family for each interface, so it needs hosts that agree on it.
@pytest.mark.parametrize(
    ("layout", "path"), [(layout, "tcp") for layout in LAYOUTS] + [(layout, "ucx") for layout in list(LAYOUTS)[:4]]
)
def test_a_host_is_reached_with_no_setting(hosts, layout, path):
    if path == "ucx":
        require_ucx()
    near, far = hosts(LAYOUTS[layout])
    near.call("start", "near", {"paths": path, "log": "error"})
    taken = near.call("move", far.call("start", "far", {}, 1), "read", "read")
    assert taken == (path, "tcp/wire" if path == "ucx" else "")
    assert np.array_equal(near.call("contents"), noise(1, MIB))
    assert far.call("messages", 1) == [b"read"]


def test_what_is_advertised(hosts, capfd):
    _, far = hosts(lambda number: (*BRIDGE, *management(number), *dead_end("local", "169.254.7.7/16")))
    wire, mgmt, bridge = ["10.9.0.2", "[fd09::2]"], ["10.2.0.5"], ["172.17.0.1"]
    for devices, options, expected in (
        ("all", {}, mgmt + wire + bridge),
        ("wire", {}, wire),
        ("mlx5_7:1,wire,mgmt", {}, wire + mgmt),
        ("mlx5_7:1", {}, mgmt + wire + bridge),
        ("^mgmt", {}, wire + bridge),
        ("absent", {}, mgmt + wire + bridge),
        ("wire", {"bind": "mgmt"}, mgmt),
        ("all", {"bind": "wire"}, wire),
        ("all", {"bind": "0.0.0.0"}, mgmt + wire[:1] + bridge),
        ("all", {"bind": "lo"}, []),
        ("mgmt", {"advertise": "wire, 192.0.2.1:9,[2001:db8::1]"}, [*wire, "192.0.2.1", "[2001:db8::1]"]),
    ):
        far.call("apply", set_variables, {"UCX_NET_DEVICES": devices})
        assert advertised(far, capfd, **options) == expected, (devices, options)


def test_the_doctor_shows_what_an_agent_advertises(hosts, capfd):
    _, far = hosts(lambda number: (*BRIDGE, *management(number)))
    for variables in ({}, {"UCX_NET_DEVICES": "wire"}, {"TENSORFERRY_ADVERTISE": "192.0.2.1"}):
        far.call("apply", set_variables, variables)
        visit = doctor_on(far, "--json", TENSORFERRY_PATHS="tcp", **NO_GPU)
        assert visit.about("addresses") == f"ok: other hosts try {', '.join(advertised(far, capfd))} -> "


def test_another_agent_at_an_advertised_address_is_passed_over(hosts):
    near, far = hosts(lambda number: dead_end("other", "192.0.2.1/24") if number == 1 else ())
    near.call("start", "near", {**TCP, "port": 7000}, 2)
    metadata = far.call("start", "far", {"port": 7000, "advertise": "192.0.2.1,10.9.0.1,10.9.0.2"}, 1)
    assert near.call("move", metadata) == ("tcp", "")
    assert np.array_equal(near.call("contents"), noise(1, MIB))


def forward(_, port, target):
    """As a NAT does: whoever calls the port reaches the target."""
    listener = socket.create_server(("10.9.0.2", port))

    def pump(source, sink):
        while data := source.recv(65536):
            sink.sendall(data)

    def accept():
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", target))
        threading.Thread(target=pump, args=ends, daemon=True).start()
        pump(*ends[::-1])

    threading.Thread(target=accept, daemon=True).start()


def test_a_forwarded_port_can_be_advertised(hosts):
    near, far = hosts()
    near.call("start", "near", TCP)
    metadata = far.call("start", "far", {"bind": "127.0.0.1", "port": 7000, "advertise": "10.9.0.2:8000"}, 1)
    far.call("apply", forward, 8000, 7000)
    assert near.call("move", metadata) == ("tcp", "")
    assert np.array_equal(near.call("contents"), noise(1, MIB))
    with raises("SYSTEM", "cannot listen on 192.0.2.1.*TENSORFERRY_ADVERTISE"):
        far.call("start", "far", {"bind": "192.0.2.1"})


@pytest.mark.parametrize(
    ("layout", "code", "tried"),
    [
        (lambda number: BRIDGE, "PEER_LOST", r"172.17.0.1:7000 \(an address of this host too\)"),
        (management, "TIMEOUT", "10.2.0.5:7000"),
    ],
    ids=["bridge", "silence"],
)
def test_a_failure_names_the_addresses_and_the_setting(hosts, layout, code, tried):
    near, far = hosts(layout)
    near.call("ip", *NO_IPV6)
    far.call("ip", *NO_IPV4)
    near.call("start", "near", {**TCP, "timeout": 1})
    with raises(code, tried) as caught:
        near.call("move", far.call("start", "far", {"port": 7000}))
    assert "[fd09::2]:7000" in str(caught.value)
    assert "set TENSORFERRY_ADVERTISE or TENSORFERRY_BIND there" in str(caught.value)


def test_a_peer_that_has_answered_and_dies_is_lost_without_waiting_for_its_silent_addresses(hosts):
    near, far = hosts(management)
    near.call("start", "near", {**TCP, "timeout": 10 * PATIENCE})
    metadata = far.call("start", "far", {})
    near.call("move", metadata)
    far.call("close")
    for _ in range(2):
        with raises("PEER_LOST") as caught:
            near.call("move", metadata)
        assert "TENSORFERRY_ADVERTISE" not in str(caught.value)


@pytest.mark.parametrize(
    ("value", "code", "cause"),
    [
        ("0.0.0.0", "INVALID_ARGUMENT", "no peer can dial it"),
        ("192.0.2.1:0", "INVALID_ARGUMENT", "a port from 1 to 65535"),
        ("[::1]:port", "INVALID_ARGUMENT", "a port from 1 to 65535"),
        ([f"192.0.2.{n}" for n in range(33)], "LIMIT_EXCEEDED", "the limit is 32"),
    ],
)
def test_a_bad_advertise_is_refused(value, code, cause):
    with raises(code, cause):
        tensorferry.Agent(advertise=value)


def fetch(node, address):
    return node.agent.fetch_peer(listener=address, timeout=PATIENCE).name


def test_the_listener_has_both_families_and_every_address_of_a_name_is_tried(hosts, tmp_path):
    near, far = hosts(management)
    names = "::1 localhost\n127.0.0.1 localhost\n10.2.0.5 far\n10.9.0.77 far\nfd09::2 far\n10.9.0.2 far\n"
    for host in (near, far):
        cover(host, "/etc/hosts", names, tmp_path)
    near.call("start", "near", TCP)
    for port, (bind, from_near, from_far) in enumerate(
        (
            ("", ["10.9.0.2", "[fd09::2]", "far"], ["127.0.0.1", "[::1]", "localhost"]),
            ("wire", ["10.9.0.2", "[fd09::2]"], []),
            ("far", ["10.9.0.2", "[fd09::2]"], []),
            ("10.9.0.2", ["far"], []),
            ("fd09::2", ["far"], []),
            ("localhost", [], ["127.0.0.1", "[::1]"]),
            ("127.0.0.1", [], ["localhost"]),
            ("::1", [], ["localhost"]),
        ),
        7000,
    ):
        far.call("start", "far", {"bind": bind, "listener_port": port, "open_listener": True})
        for host, addresses in ((near, from_near), (far, from_far)):
            assert all(host.call("apply", fetch, f"{address}:{port}") == "far" for address in addresses)


def use_a_store_by_name(_node, bind):
    with tensorferry.moe.StoreServer(bind, token="secret") as server:
        store = AnyStore(f"secret@localhost:{server.address.rpartition(':')[2]}")
        store.set("key", b"value")
        return store.get("key")


def test_every_address_of_a_moe_stores_name_is_tried(hosts, tmp_path):
    near, _ = hosts(management)
    cover(near, "/etc/hosts", "::1 localhost\n127.0.0.1 localhost\n", tmp_path)
    near.call("start", "near", TCP)
    for bind in ("127.0.0.1", "::1"):
        assert near.call("apply", use_a_store_by_name, bind) == b"value"


def interrupt_a_lookup(node):
    with socket.socket(type=socket.SOCK_DGRAM) as name_server:
        name_server.bind(("127.0.0.1", 53))
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        main = threading.get_ident()
        threading.Thread(target=lambda: name_server.recv(512) and signal.pthread_kill(main, signal.SIGUSR1)).start()
        try:
            fetch(node, "far.test:7000")
        except KeyboardInterrupt:
            return [name for task in os.listdir("/proc/self/task") if (name := thread_name(task)) == "tf-lookup"]


def thread_name(task):
    with open(f"/proc/self/task/{task}/comm") as file:
        return file.read().strip()


def test_ctrl_c_does_not_wait_for_a_silent_name_server(hosts, tmp_path):
    near, _ = hosts()
    cover(near, "/etc/resolv.conf", "nameserver 127.0.0.1\noptions timeout:30\n", tmp_path)
    near.call("start", "near", TCP)
    assert near.call("apply", interrupt_a_lookup) == ["tf-lookup"]
