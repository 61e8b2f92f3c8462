"""Clients of nodes that run as `kvferry store serve`."""

import importlib
import json
import signal
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from store_rig import COMMAND, KIB, MIB, end, eventually, freeze, python, value_of

import kvferry
from kvferry import State


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_ranges_of_a_key_that_is_only_on_a_remote_ssd(start_node, open_store, tmp_path, transport):
    value = value_of("kv", 20 * MIB)
    with kvferry.Store("model", directory=tmp_path, disk=64 * MIB) as earlier:
        earlier.put("kv", value)
    node = start_node("--directory", tmp_path, "--disk=64M")
    store = open_store(nodes=[node.address], transport=transport)
    with store.session(["kv"]) as session:
        assert (session.tiers, session.remote) == ({"kv": "disk"}, {"kv": True})
        for layer in range(0, len(value), 5 * MIB):
            k, v = bytearray(100_001), bytearray(MIB)
            assert session.read({"kv": [(layer + 3, k), (layer + 4 * MIB, v)]}) == {
                "kv": len(k + v)
            }
            assert k == value[layer + 3 :][: len(k)]
            assert v == value[layer + 4 * MIB :][: len(v)]
    assert store.stats(node.address)["memory_used"] == 0
    engine = store.engine.stats()
    assert [link["transport"] for link in engine["links"] if link["transport"]][:1] == [transport]
    assert engine["bytes_received"] >= 4 * len(k + v)


def test_more_readers_of_the_disk_than_stages_all_finish(open_store, tmp_path):
    node = open_store(memory=0, directory=tmp_path, disk=64 * MIB, listen="127.0.0.1:0")
    store = open_store(nodes=node.address, threads=24)
    value = value_of("k", MIB)
    store.put("k", value)
    targets = [bytearray(MIB) for _ in range(48)]
    jobs = [store.start_get(["k"], [target]) for target in targets]
    assert [job.wait() for job in jobs] == [[MIB]] * 48
    assert targets == [value] * 48


def test_a_node_wants_its_key(open_store):
    node = open_store(memory=MIB, listen="127.0.0.1:0", key=b"the right key, long enough")
    with pytest.raises(kvferry.AuthError, match=node.address):
        open_store(nodes=node.address, key=b"the wrong key, long enough")
    open_store(nodes=node.address, key=b"the right key, long enough").put("k", b"v")
    assert node.get("k") == b"v"


def test_a_dead_readers_lease_ends(open_store):
    node = open_store(memory=MIB, listen="127.0.0.1:0")
    node.put("k", bytes(MIB))
    reader = python(
        "import sys, kvferry\n"
        "session = kvferry.Store('model', nodes=sys.argv[1]).session(['k'], lease=3600)\n"
        "print(session.tiers['k'], flush=True); input()",
        node.address,
    )
    try:
        assert reader.stdout.readline() == "memory\n"
        with pytest.raises(kvferry.BusyError):
            node.put("other", b"1")
    finally:
        end(reader)
    eventually(lambda: node.stats()["leases"] == 0)
    node.put("other", b"1")


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_lease_that_ended_unbeknown_to_its_reader_gives_no_other_bytes(
    open_store, stack, monkeypatch, transport
):
    """The client's clock says that the lease stands, and the read of the reused memory succeeds."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "python" / "harness")
    node = open_store(memory=MIB, listen="127.0.0.1:0")
    relay = stack.enter_context(closing(importlib.import_module("relay").Relay(node.address)))
    store = open_store(nodes=relay.address, transport=transport)
    node.put("k", value_of("k", MIB))
    buffer = bytearray(b"g" * MIB)
    with store.session(["k"], lease=3600) as session:
        relay.cut()
        eventually(lambda: node.stats()["leases"] == 0)
        node.put("other", value_of("other", MIB))
        eventually(lambda: store.exists("other"))
        result = session.read({"k": [(0, buffer)]})["k"]
    assert isinstance(result, kvferry.ExpiredError)
    assert buffer == bytes(MIB)


def test_a_frozen_node_meets_deadlines_and_aborts(start_node, open_store, stack):
    node = start_node()
    engine = stack.enter_context(kvferry.Engine(peer_timeout=600))
    store = open_store(nodes=node.address, engine=engine, threads=1)
    store.put("k", b"value")
    freeze(node.process)
    with pytest.raises(kvferry.DeadlineError):
        store.get_into("k", bytearray(5), timeout=0.1)
    running, queued = (store.start_get(["k"], [bytearray(5)]) for _ in range(2))
    with pytest.raises(TimeoutError):
        running.wait(0.1)
    assert queued.poll() == State.WAITING
    queued.close()
    running.abort()
    with pytest.raises(kvferry.AbortedError):
        running.wait()
    assert running.poll() == State.FAILED
    node.process.send_signal(signal.SIGCONT)
    assert store.get("k") == b"value"


def test_a_flush_fails_if_the_only_replica_went_before_it(start_node, open_store, tmp_path):
    arguments = ("--directory", tmp_path, "--disk=1M")
    node = start_node(*arguments)
    store = open_store(nodes=node.address)
    store.put("safe", b"flushed")
    store.flush()
    store.put("unsure", b"not flushed")
    node.close()
    with pytest.raises(kvferry.LinkError, match=node.address):
        store.get("safe")
    with pytest.raises(kvferry.LinkError, match=node.address):
        store.remove("safe")
    assert start_node(*arguments, "--listen", node.address).address
    eventually(lambda: store.exists("safe"))
    with pytest.raises(kvferry.LinkError, match="went away before"):
        store.flush()
    store.flush()
    assert store.get("safe") == b"flushed"


def test_the_best_replica_of_the_latest_put_is_read(open_store, tmp_path):
    def where(store):
        with store.session(["k"]) as session:
            return session.tiers["k"], session.remote["k"], store.get("k")

    def disk(name):
        return {"memory": 0, "directory": tmp_path / name, "disk": MIB}

    in_memory = open_store(memory=MIB, listen="127.0.0.1:0")
    on_disk = open_store(listen="127.0.0.1:0", **disk("node"))
    nodes = {"nodes": [in_memory.address, on_disk.address], "replicas": 2}
    with_memory, with_disk = open_store(memory=MIB, **nodes), open_store(**disk("own"), **nodes)
    with_memory.put("k", b"1")
    assert where(with_memory) == ("memory", False, b"1")
    with_disk.put("k", b"2")
    assert where(with_memory) == where(with_disk) == ("memory", True, b"2")
    in_memory.remove("k")
    assert where(with_disk) == ("disk", False, b"2")
    assert where(with_memory) == ("disk", True, b"2")


def test_a_damaged_replica_gives_way_to_a_sound_one(open_store, tmp_path):
    node = open_store(memory=0, directory=tmp_path / "node", disk=MIB, listen="127.0.0.1:0")
    store = open_store(memory=0, directory=tmp_path / "own", disk=MIB, nodes=node.address)
    value = value_of("k", 64 * KIB)
    store.put("k", value)
    with (tmp_path / "own" / "kvferry.values").open("r+b") as file:
        file.seek(40 * KIB)
        file.write(b"damage")
    assert store.get("k") == value
    assert [store.stats()[name] for name in ("damaged", "failovers")] == [1, 1]


def test_the_command_puts_gets_reports_and_stops_cleanly(start_node, tmp_path):
    def command(*words, **options):
        line = [*COMMAND, words[0], "--node", node.address, *words[1:]]
        return subprocess.run(line, capture_output=True, check=False, **options)

    node = start_node("--directory", tmp_path, "--disk", "1.5MiB")
    assert command("put", "model", "k", "-", input=b"\0value").stdout == b"stored 6 bytes\n"
    assert command("get", "model", "k").stdout == b"\0value"
    missed = command("get", "other", "k")
    assert (missed.returncode, missed.stdout) == (1, b"")
    assert missed.stderr == b"kvferry: 'k' is not in the namespace 'other'\n"
    assert json.loads(command("stats", "--json").stdout)[node.address]["memory_hits"] == 1
    with kvferry.Store("model", nodes=node.address) as store:
        assert "\nkvferry_store_puts_total 1\n" in store.prometheus(node.address)
        store.put("unflushed", b"kept")
    node.process.terminate()
    assert node.process.wait() == 0
    with kvferry.Store("model", directory=tmp_path, disk=MIB) as store:
        assert store.get("unflushed") == b"kept"
