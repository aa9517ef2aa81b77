"""Moves DRAM and files with the released NIXL classes of SGLang, LMCache and Dynamo, without the engines around them.

It is not part of `make test`. In an environment with TensorFerry, torch, msgspec, pydantic and pyzmq:

    pip install --no-deps --target build/engines sglang==1.0.1 lmcache==0.5.7.post1 ai-dynamo-runtime==1.6.1
    tensorferry run -- python tests/engines/drive_transfer_classes.py build/engines
"""

import asyncio
import importlib.util
import socket
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import nixl
import numpy as np
import torch

PAGE, PAGES = 4096, 64


def load(name, **instead):
    """Runs one released module, without its package's __init__. `instead` has what to give it for other modules."""
    sys.modules.update(instead)
    path = Path(sys.argv[1], *name.split("."))
    spec = importlib.util.spec_from_file_location(name, path / "__init__.py" if path.is_dir() else f"{path}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def pools():
    return [torch.randint(256, (PAGES, PAGE), dtype=torch.uint8) for _ in range(2)]


def sglang():
    base = load("sglang.srt.disaggregation.transport.base")
    around = {
        "sglang.srt.runtime_context": mock.Mock(get_device=lambda: SimpleNamespace(device="cpu")),
        "sglang.srt.utils.aiter": mock.Mock(),
        "sglang.srt.utils.common": mock.Mock(run_with_deadline=lambda call, **limits: call()),
    }
    module = load("sglang.srt.disaggregation.nixl.transport", **around)
    options = {"backend": "UCX", "backend_params": {}, "gpu_id": 0, "init_timeout_s": 10}
    prefill, decode = (module.NixlTransport.create(num_threads=threads, **options) for threads in (8, 0))
    source, target = pools()
    prefill.register("kv", source.data_ptr(), source.nbytes, -1)
    decode.register("kv", target.data_ptr(), target.nbytes, -1)
    remote = prefill.import_registration(
        agent_name=decode.agent_name,
        metadata=decode.agent_metadata,
        bases={"kv": target.data_ptr()},
        devices={"kv": -1},
    )
    for side in (None, remote):
        prefill.prepare(side, "pages", [module.StridedRun(key="kv", offset=0, length=PAGE, stride=PAGE, count=PAGES)])

    def finish(handle):
        deadline = time.monotonic() + 30
        while prefill.status(handle).status is base.Status.PENDING and time.monotonic() < deadline:
            time.sleep(0.001)
        assert prefill.status(handle).status is base.Status.DONE, prefill.status(handle)

    for mine, theirs in (([5, 1], [2, 9]), ([7, 8], [60, 3])):
        indices = {"src_indices": np.array(mine, np.int32), "dst_indices": np.array(theirs, np.int32)}
        finish(*prefill.write_prepared(src_layout="pages", remote=remote, dst_layout="pages", **indices))
        assert torch.equal(source[mine], target[theirs])
        prefill.unload(remote)  # As after a lost connection.
        assert not prefill.is_loaded(remote)
        prefill.reload(remote)
    finish(prefill.write(remote, "kv", "kv", np.array([[0, 20 * PAGE, PAGE]], np.uint64)))
    assert torch.equal(source[0], target[20]) and prefill.supports_strided_runs
    prefill.close(), decode.close()


def sglang_hicache():
    package = "sglang.srt.mem_cache.storage.nixl"
    module = load(f"{package}.nixl_registry", **{f"{package}.nixl_utils": mock.Mock()})
    agent = nixl.nixl_agent("hicache", nixl.nixl_agent_config(backends=["POSIX"]))
    registry = module.NixlRegistry(agent, "FILE", SimpleNamespace(use_direct_io=False))
    source, target = pools()
    agent.register_memory([source, target])
    with tempfile.TemporaryDirectory() as folder:
        for direction, pool in (("WRITE", source), ("READ", target)):
            pages = [(page.data_ptr(), PAGE) for page in pool]
            with registry.storage(pages, [f"{folder}/{page}" for page in range(PAGES)], direction) as files:
                handle = agent.initialize_xfer(direction, agent.get_xfer_descs(list(pool)), files, "hicache")
                agent.transfer(handle)
                while agent.check_xfer_state(handle) == "PROC":
                    time.sleep(0.001)
                agent.release_xfer_handle(handle)
        with registry.storage(pages[:1], [f"{folder}/absent"], "READ") as files:
            assert files is None
    assert registry.path_mode and torch.equal(source, target)


def lmcache_store():
    package = "lmcache.v1.distributed"
    names = ["lmcache.lmcache_native", "lmcache.logging", "lmcache.v1.memory_management", "lmcache.v1.platform"]
    names += [f"{package}.{name}" for name in ("api", "internal_api")]
    names += [f"{package}.l2_adapters.{name}" for name in ("base", "config", "factory", "nixl_native_l2_adapter")]
    around = {name: mock.Mock(L2AdapterInterface=object, L2AdapterConfigBase=object) for name in names}
    module = load(f"{package}.l2_adapters.nixl_store_l2_adapter", **around)
    pool = pools()[0]
    with tempfile.TemporaryDirectory() as folder:
        parameters = {"file_path": folder, "use_direct_io": "false", "file_size": str(4 * PAGE)}
        memory = SimpleNamespace(ptr=pool.data_ptr(), size=pool.nbytes, align_bytes=PAGE)
        store = module.NixlStorageAgent("cpu", "POSIX", parameters, 3, memory)
        for make, pages in ((store.get_mem_to_storage_handle, [5, 1, 9]), (store.get_storage_to_mem_handle, [2, 3, 4])):
            handle = make(pages, [11, 0, 6])
            store.post_blocking(handle)
            store.release_handle(handle)
        store.close()
    assert torch.equal(pool[[5, 1, 9]], pool[[2, 3, 4]])


def lmcache():
    import zmq

    class Page:
        def __init__(self, index):
            self.meta = SimpleNamespace(address=index)

    def get_zmq_socket(context, address, protocol, kind, verb):
        made = context.socket(kind)
        made.rcvtimeo, made.linger = 2000, 0
        getattr(made, verb)(f"{protocol}://{address}")
        return made

    around = {
        "lmcache.logging": mock.Mock(),
        "lmcache.v1.memory_management": mock.Mock(MemoryObj=Page),
        "lmcache.inprocess.v1.rpc_utils": mock.Mock(
            get_zmq_context=lambda use_asyncio: zmq.Context(), get_zmq_socket=get_zmq_socket
        ),
    }
    for name in ("transfer_utils", "abstract", "nixl_channel"):
        module = load(f"lmcache.inprocess.v1.transfer_channel.{name}", **around)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    mine, theirs = pools()
    options = {"device": "cpu", "role": "both", "buffer_size": mine.nbytes, "align_bytes": PAGE, "tp_rank": 1}
    sender = module.NixlChannel(buffer_ptr=mine.data_ptr(), peer_init_url=None, **options)
    receiver = module.NixlChannel(buffer_ptr=theirs.data_ptr(), peer_init_url=address, **options)
    sender.lazy_init_peer_connection("sender", "receiver", address)
    sender.batched_write([Page(5), Page(1)], {"receiver_id": "receiver", "remote_indexes": [2, 9]})
    sender.batched_read([Page(30)], {"sender_id": "receiver", "remote_indexes": [40]})
    assert torch.equal(mine[[5, 1, 30]], theirs[[2, 9, 40]])
    sender.close()
    receiver.running = False  # Its close() waits for a socket that it leaves open.
    for thread in receiver.running_threads:
        thread.join()


def dynamo():
    connect = load("dynamo.nixl_connect")

    async def exchange():
        passive, active = connect.Connector(), connect.Connector()
        mine, theirs = pools()
        for _ in range(3):  # Each operation registers the same addresses anew.
            theirs.random_()
            with await passive.create_readable(connect.Descriptor(theirs)) as readable:
                with await active.begin_read(readable.metadata(), connect.Descriptor(mine)) as read:
                    await read.wait_for_completion()
                await readable.wait_for_completion()
            assert torch.equal(mine, theirs)
            mine.random_()
            with await passive.create_writable(connect.Descriptor(theirs)) as writable:
                with await active.begin_write(connect.Descriptor(mine), writable.metadata()) as write:
                    await write.wait_for_completion()
                await writable.wait_for_completion()
            assert torch.equal(mine, theirs)

    asyncio.run(asyncio.wait_for(exchange(), 60))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    print(f"nixl is {nixl.__file__}")
    for engine in (sglang, sglang_hicache, lmcache, lmcache_store, dynamo):
        engine()
        print(f"{engine.__name__}: the bytes arrived")
