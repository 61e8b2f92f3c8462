import os
import subprocess
from pathlib import Path

import abi
import pytest


@pytest.mark.parametrize("name", abi.HEADERS)
def test_the_recorded_abi_still_holds(name):
    library = Path(os.environ["KVFERRY_BUILD"], "lib/export", name + ".so")
    if name == "libkvferry-store" and not library.exists():
        pytest.skip("the store is not built")
    report = abi.breaks(library, abi.INCLUDE / abi.HEADERS[name], abi.HERE / name)
    assert not report, report


HEADER = """
#define KVF_MAX_PAGES 16
#define KVF_MAX_NOTICE 64
enum { KVF_MORE = 1, KVF_LAST = 2 };
typedef struct kvf_engine kvf_engine;
typedef struct kvf_config {
    unsigned struct_size; unsigned flags; long size; double time;
} kvf_config;
typedef struct kvf_range { long begin; long end; } kvf_range;
"""
SOURCE = """
#include "kvferry.h"
struct kvf_engine { int secret; };
int kvf_open(const kvf_config *config, kvf_engine **engine) { return !config + !engine; }
int kvf_read(const kvf_range *range, int count) { return !range + count; }
void kvf_close(void) {}
void kvf_private_hook(int value) {}
"""


def build(folder, *edits):
    texts = {"include/kvferry.h": HEADER, "library.c": SOURCE}
    (folder / "include").mkdir(parents=True)
    for old, new in edits:
        assert old in HEADER + SOURCE
        texts = {name: text.replace(old, new) for name, text in texts.items()}
    for name, text in texts.items():
        (folder / name).write_text(text)
    command = ["cc", "-g", "-shared", "-fPIC", "-Iinclude", "library.c", "-o", "library.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "library.so", folder / "include/kvferry.h"


def report_on(folder, *edits):
    abi.record(*build(folder / "old"), folder / "baseline")
    return abi.breaks(*build(folder / "new", *edits), folder / "baseline")


NEW_FIELD = ("double time;", "double time; long more;")


@pytest.mark.parametrize(
    "edit",
    [
        NEW_FIELD,
        ("void kvf_close(void) {}", "void kvf_close(void) {} void kvf_new(void) {}"),
        ("KVF_LAST = 2", "KVF_LAST = 2, KVF_NEW = 4"),
        ("KVF_MAX_PAGES 16", "KVF_MAX_PAGES 32"),
        ("int secret;", "long other; int secret;"),
        ("kvf_private_hook(int", "kvf_private_other(long"),
    ],
)
def test_a_compatible_change_passes(tmp_path, edit):
    assert report_on(tmp_path, edit) == ""


@pytest.mark.parametrize(
    ("edits", "culprit"),
    [
        ([("void kvf_close(void) {}", "")], "kvf_close"),
        ([("int count", "long count")], "kvf_read"),
        ([("long size;", "long more; long size;")], "kvf_config"),
        ([("long size; double time;", "long size;")], "kvf_config"),
        ([NEW_FIELD, ("long size;", "int size;")], "kvf_config"),
        ([("long end;", "long end; long more;")], "kvf_range"),
        ([("KVF_LAST = 2", "KVF_LAST = 4")], "KVF_LAST was 2, and is 4"),
        ([("KVF_MORE = 1, ", "")], "KVF_MORE was 1, and is gone"),
        ([("KVF_MAX_PAGES 16", "KVF_MAX_PAGES 8")], "KVF_MAX_PAGES"),
        ([("KVF_MAX_NOTICE 64", "KVF_MAX_NOTICE 128")], "KVF_MAX_NOTICE"),
    ],
)
def test_a_break_is_caught(tmp_path, edits, culprit):
    assert culprit in report_on(tmp_path, *edits)
