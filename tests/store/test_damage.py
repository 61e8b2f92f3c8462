"""Whatever happens to the process or its files, a get gives the exact bytes or a miss."""

import random
import shutil
import struct
import time
from pathlib import Path

import pytest
from store_rig import KIB, MIB, end, python, value_of, version

import kvferry

RECORDS, VALUES = "kvferry.records", "kvferry.values"
CELL = 256
MODEL = {key: value_of(key, 40 * KIB) for key in ("a", "b", "c", "long" * 100)}


def reopen(folder, name="model", disk=MIB):
    return kvferry.Store(name, 0, folder, disk)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    """It holds MODEL, after older versions and a removal that must never come back."""
    with reopen(tmp_path / "store") as store:
        for key in "a", "b", "removed":
            store.put(key, value_of("older", 40 * KIB))
        store.flush()
        store.put_batch(MODEL, MODEL.values())
        store.remove("removed")
    return tmp_path / "store"


def misses_after(folder, name, change):
    """Opens a changed copy, and gives the keys that miss and the count of damage."""
    files = contents(folder)
    data = bytearray(files[name])
    change(data)
    copy = folder.with_name("copy")
    copy.mkdir(exist_ok=True)
    for each, bytes_ in {**files, name: data}.items():
        (copy / each).write_bytes(bytes_)
    with reopen(copy) as store:
        values = dict(zip(MODEL, store.get_batch(MODEL)))
        assert all(value in (None, MODEL[key]) for key, value in values.items())
        assert store.get("removed") is None
        assert store.exists_batch(MODEL) == [value is not None for value in values.values()]
        return [key for key, value in values.items() if value is None], store.stats()["damaged"]


def flip(offset):
    return lambda data: data.__setitem__(offset, data[offset] ^ 0x20)


def swap(first, second, size):
    def change(data):
        one, other = slice(first, first + size), slice(second, second + size)
        data[one], data[other] = data[other], data[one]

    return change


def test_a_flipped_byte_in_a_value_is_one_counted_miss(folder):
    data = (folder / VALUES).read_bytes()
    for key, value in MODEL.items():
        for at in 0, 20 * KIB, len(value) - 1:
            assert misses_after(folder, VALUES, flip(data.index(value) + at)) == ([key], 1)


def test_a_flipped_byte_in_any_cell_is_counted_and_loses_one_key_at_most(folder):
    lost = set()
    for offset in range(CELL, (folder / RECORDS).stat().st_size, 101):
        misses, damaged = misses_after(folder, RECORDS, flip(offset))
        assert len(misses) <= 1 <= damaged
        lost.update(misses)
    assert lost == set(MODEL)


@pytest.mark.parametrize("name", [RECORDS, VALUES])
def test_a_damaged_header_loses_nothing(folder, name):
    assert misses_after(folder, name, flip(3)) == ([], 1)


@pytest.mark.parametrize("name", [RECORDS, VALUES])
def test_a_truncated_file_gives_misses(folder, name):
    size = (folder / name).stat().st_size
    for kept in size - 1, size // 2 + 1, 300, 5:
        misses, damaged = misses_after(
            folder, name, lambda d, at=kept: d.__delitem__(slice(at, None))
        )
        assert misses
        assert damaged


def test_swapped_values_are_misses_and_swapped_records_are_harmless(folder):
    data = (folder / VALUES).read_bytes()
    first, second = data.index(MODEL["a"]), data.index(MODEL["b"])
    assert misses_after(folder, VALUES, swap(first, second, 40 * KIB)) == (["a", "b"], 2)
    assert misses_after(folder, VALUES, swap(first, first + 16 * KIB, 16 * KIB)) == (["a"], 1)
    last = (folder / RECORDS).stat().st_size - CELL
    for cell in range(CELL, last, CELL):
        assert misses_after(folder, RECORDS, swap(cell, last, CELL)) == ([], 0)


def test_a_ranged_read_checks_its_own_blocks_and_hands_over_no_damage(reach, folder):
    node, store = reach(memory=0, directory=folder, disk=MIB)
    with (folder / VALUES).open("r+b") as file:
        file.seek(file.read().index(MODEL["a"]) + 20 * KIB)
        file.write(b"damage")
    good, bad = bytearray(16 * KIB), bytearray(100)
    with store.session(["a", "b"]) as session:
        assert session.read({"a": [(0, good)]}) == {"a": len(good)}
        results = session.read({"a": [(20 * KIB, bad)], "b": [(0, good)]})
    assert isinstance(results["a"], kvferry.ChecksumError)
    assert (bad, good) == (bytes(100), MODEL["b"][: 16 * KIB])
    assert (store.get("a"), node.stats()["damaged"]) == (None, 1)


def test_erased_records_that_a_power_failure_brings_back_do_no_harm(folder):
    with reopen(folder) as store:
        before = (folder / RECORDS).read_bytes()
        store.put("a", b"newer")
        store.remove_batch(["b", "c"])
        store.flush()
        store.put("d", value_of("d", 200 * KIB))
    with (folder / RECORDS).open("ab") as file:
        file.write(before[CELL:])
    with reopen(folder) as store:
        assert store.get_batch(["a", "d"]) == [b"newer", value_of("d", 200 * KIB)]
        assert all(store.get(key) in (None, MODEL[key]) for key in "bc")


def test_a_second_opener_is_refused_and_another_namespace_misses(folder):
    with reopen(folder), pytest.raises(kvferry.BusyError, match="another store has the directory"):
        reopen(folder, "other")
    with reopen(folder, "model+adapter") as store:
        assert store.get("a") is None
        store.put("a", b"the adapter's")
    with reopen(folder) as store:
        assert store.get("a") == MODEL["a"]


@pytest.mark.parametrize("name", [RECORDS, VALUES])
def test_a_newer_format_is_refused_untouched(folder, name):
    (folder / ({RECORDS, VALUES} - {name}).pop()).unlink()
    with (folder / name).open("r+b") as file:
        file.write(b"KVFSTORE" + struct.pack("<I", 2))
    before = contents(folder)
    with pytest.raises(kvferry.ProtocolError, match=r"format version 2, .* up to version 1"):
        reopen(folder)
    assert contents(folder) == before


def test_a_smaller_cap_evicts_what_lies_beyond_it(folder):
    with reopen(folder, disk=200 * KIB) as store:
        kept = [key for key in MODEL if store.get(key) == MODEL[key]]
        stats = store.stats()
    assert 0 < len(kept) == len(MODEL) - stats["disk_evictions"] < len(MODEL)
    assert stats["damaged"] == 0
    assert sum(map(len, contents(folder).values())) <= 200 * KIB


def test_the_recorded_sample_of_version_1_opens(tmp_path):
    """Never record it again: directories like it are on users' disks."""
    shutil.copytree(Path(__file__).with_name("sample-1"), tmp_path / "sample")

    def counting(size, step):
        return bytes(i * step % 251 for i in range(size))

    expected = {
        b"": counting(1, 1),
        b"empty": b"",
        b"\0\xff binary": counting(4097, 3),
        b"long" * 150: counting(100, 5),
        b"replaced": counting(300, 7),
        b"scattered": counting(40000, 11),
        b"removed": None,
    }
    with reopen(tmp_path / "sample", "sample") as store:
        assert store.get_batch(expected) == list(expected.values())
        assert [store.stats()[name] for name in ("keys", "damaged")] == [7, 0]
    with reopen(tmp_path / "sample", "other") as store:
        assert store.get("replaced") == counting(10, 13)


SHORT_WRITE = """
import resource, signal, sys, kvferry
from store_rig import value_of
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
store = kvferry.Store("model", 1 << 20, sys.argv[1], 16 << 20)
store.put("early", value_of("early", 50000))
store.flush()
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), resource.RLIM_INFINITY))
store.put("late", value_of("late", 300000))
for call in store.flush, store.flush, lambda: store.put("large", bytes(2 << 20)):
    try:
        call()
    except kvferry.SystemCallError as error:
        print(error, flush=True)
    else:
        sys.exit("a short write passed")
assert store.get_batch(["late", "large"]) == [value_of("late", 300000), None]
if input():
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    store.flush()
"""


@pytest.mark.parametrize(
    ("limit", "recovers"), [(200 * KIB, ""), (200_001, ""), (100 * KIB, "yes")]
)
def test_a_full_disk_is_an_error_until_a_flush_has_written_all(tmp_path, limit, recovers):
    child = python(SHORT_WRITE, tmp_path, limit)
    errors = child.communicate(recovers + "\n")[0].splitlines()
    assert child.returncode == 0
    assert len(errors) == 3
    assert all(f"cannot write {tmp_path}" in error for error in errors)
    with reopen(tmp_path, disk=16 * MIB) as store:
        late = value_of("late", 300000) if recovers else None
        assert store.get_batch(["early", "late", "large"]) == [value_of("early", 50000), late, None]
        assert store.stats()["damaged"] == 0


# Step n changes key n % 23: it removes it or puts version n. Every 16th step flushes and says so.
WRITER = """
import itertools, sys, kvferry
from store_rig import version
store = kvferry.Store("model", 200 << 10, sys.argv[1], 32 << 20)
for step in itertools.count(int(sys.argv[2])):
    value = version(step)
    store.remove(str(step % 23)) if value is None else store.put(str(step % 23), value)
    if step % 16 == 15:
        store.flush()
        print(step, flush=True)
"""


def test_all_that_was_flushed_outlasts_kill_9(tmp_path):
    chance = random.Random(11)
    for start in range(0, 6 * 2**20, 2**20):
        writer = python(WRITER, tmp_path, start)
        lines = [writer.stdout.readline() for _ in range(2)]
        time.sleep(chance.random() * 0.03)
        writer.kill()
        flushed = int((lines + writer.stdout.readlines())[-1])
        end(writer)
        with reopen(tmp_path, disk=32 * MIB) as store:
            for last in range(flushed - 22, flushed + 1):
                # The version that was flushed, or one of the 16 steps that can have followed.
                allowed = [version(step) for step in range(last, flushed + 17, 23)]
                assert store.get(str(last % 23)) in allowed
