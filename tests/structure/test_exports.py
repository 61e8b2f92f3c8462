"""What the libraries show to a program that links them."""

import os
import re
import subprocess
from pathlib import Path

import pytest

INCLUDE = Path(__file__).resolve().parents[2] / "include"
HEADERS = {"kvferry": "kvferry.h", "kvferry-store": "kvferry_store.h"}


def library(name, suffix):
    path = Path(os.environ["KVFERRY_BUILD"], "lib/export", f"lib{name}{suffix}")
    if name == "kvferry-store" and not path.exists():
        pytest.skip("the store is not built")
    return path


def output(*command):
    return subprocess.check_output(command, text=True)


def exported(path):
    table = "--dynamic" if path.suffix == ".so" else "--extern-only"
    listing = output("nm", table, "--defined-only", "--with-symbol-versions", path)
    return set(re.findall(r"^\w+ [^A] (\S+)$", listing, re.M))


@pytest.mark.parametrize("suffix", [".so", ".a"])
@pytest.mark.parametrize("name", HEADERS)
def test_a_library_exports_its_header_and_nothing_else(name, suffix):
    header = (INCLUDE / HEADERS[name]).read_text()
    declared = set(re.findall(r"^KVF_API [^(]*?(kvf_\w+)\(", header, re.M))
    symbols = {symbol.split("@")[0] for symbol in exported(library(name, suffix))}
    assert {symbol for symbol in symbols if not symbol.startswith("kvf_private_")} == declared


@pytest.mark.parametrize("name", HEADERS)
def test_a_shared_library_has_a_soname_and_symbol_versions(name):
    path = library(name, ".so")
    assert f"[lib{name}.so.0]" in output("readelf", "--dynamic", path)
    symbols = exported(path)
    assert symbols
    for symbol in symbols:
        assert "@@KVFERRY_" in symbol
        assert symbol.endswith("PRIVATE") == symbol.startswith("kvf_private_")


def test_transfers_need_nothing_of_the_store_a_nic_or_a_gpu():
    dynamic = output("readelf", "--dynamic", library("kvferry", ".so"))
    needed = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z]+)", dynamic))
    assert "c" in needed
    assert needed <= {"c", "m", "dl", "pthread", "ld", "sodium", "xxhash"}


@pytest.mark.parametrize("name", HEADERS)
def test_no_library_asks_for_an_executable_stack(name):
    assert re.search(r"GNU_STACK.* RW ", output("readelf", "-lW", library(name, ".so")))


@pytest.mark.parametrize("language", ["cc -xc -std=c99", "c++ -xc++ -std=c++11"])
@pytest.mark.parametrize("name", HEADERS)
def test_a_header_stands_alone_in_c_and_in_cxx(name, language, tmp_path):
    function = {"kvferry": "kvf_engine_close", "kvferry-store": "kvf_store_close"}[name]
    source = tmp_path / "user"
    source.write_text(f"#include <{HEADERS[name]}>\nint main(void) {{ {function}(NULL); }}\n")
    folder = library(name, ".so").parent
    warnings = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    linking = [f"-L{folder}", f"-Wl,-rpath,{folder}", f"-l{name}", "-o", tmp_path / "program"]
    output(*language.split(), *warnings, f"-I{INCLUDE}", source, *linking)
    output(tmp_path / "program")
