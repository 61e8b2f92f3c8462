"""Records a library's ABI, and says where a later build breaks it.

abidiff judges the functions and types. It never sees macros, nor enums that travel as plain
integers, so their values are recorded beside it. `tests/run record-abi` renews both.
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ET
from pathlib import Path

HERE = Path(__file__).resolve().parent
INCLUDE = HERE.parents[1] / "include"
HEADERS = {"libkvferry": "kvferry.h", "libkvferry-store": "kvferry_store.h"}

# Callers size their buffers by these, so unlike the other limits they may not grow.
BUFFER_SIZES = {"KVF_MAX_NAME", "KVF_MAX_NOTICE"}

HOOKS = """
[suppress_function]
name_regexp = ^kvf_private_
drop = yes
"""


def describe(library: Path, header: Path, scratch: Path) -> str:
    (scratch / "hooks").write_text(HOOKS)
    command = [
        *("abidw", "--headers-dir", header.parent, "--drop-private-types"),
        *("--exported-interfaces-only", "--suppressions", scratch / "hooks"),
        *("--no-architecture", "--no-corpus-path", "--no-comp-dir-path", "--no-elf-needed"),
        *("--no-show-locs", "--short-locs", "--type-id-style", "hash", library),
    ]
    text = subprocess.check_output(command, text=True)
    if "<function-decl" not in text:
        raise RuntimeError(f"{library} has no debug information, so its types cannot be compared")
    return re.sub(r".*<elf-symbol name='kvf_private_.*\n", "", text)


def constants(header: Path, scratch: Path) -> str:
    found = re.findall(r"#define (KVF_\w+) +[\d(]|(KVF_\w+) = ", header.read_text())
    lines = [f'printf("{a or b} %lld\\n", (long long){a or b});' for a, b in found]
    source = f'#include "{header}"\n#include <stdio.h>\nint main(void) {{ {"".join(lines)} }}'
    subprocess.run(["cc", "-xc", "-", "-o", scratch / "print"], input=source, text=True, check=True)
    return subprocess.check_output([scratch / "print"], text=True)


def record(library: Path, header: Path, baseline: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        baseline.with_suffix(".abi").write_text(describe(library, header, Path(scratch)))
        baseline.with_suffix(".constants").write_text(constants(header, Path(scratch)))


def size_tagged(corpus: ET.Element) -> list[ET.Element]:
    return [
        struct
        for struct in corpus.iter("class-decl")
        if struct.find("data-member[1]/var-decl[@name='struct_size']") is not None
    ]


def cut_to_old_sizes(new: ET.Element, old: ET.Element) -> None:
    """Hides the fields that size-tagged structs have gained at their ends.

    abidiff's own rule for those would also hide every other change to the same struct.
    """
    sizes = {struct.get("name"): int(struct.get("size-in-bits")) for struct in size_tagged(old)}
    for struct in size_tagged(new):
        size = sizes.get(struct.get("name"))
        members = struct.findall("data-member")
        added = [m for m in members if size and int(m.get("layout-offset-in-bits")) >= size]
        for member in added:
            struct.remove(member)
            struct.set("size-in-bits", str(size))


def changed_constants(old: str, new: str) -> list[str]:
    values = {name: int(value) for name, value in map(str.split, new.splitlines())}
    changes = []
    for name, value in map(str.split, old.splitlines()):
        now = values.get(name)
        may_grow = name.startswith("KVF_MAX_") and name not in BUFFER_SIZES
        if now != int(value) and not (may_grow and now is not None and now > int(value)):
            changes.append(f"{name} was {value}, and is {'gone' if now is None else now}")
    return changes


def breaks(library: Path, header: Path, baseline: Path) -> str:
    """Empty if all that was built against the baseline still works."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        new = ET.fromstring(describe(library, header, scratch))
        cut_to_old_sizes(new, ET.parse(baseline.with_suffix(".abi")).getroot())
        # abidiff knows the format by the quotes that abidw uses.
        (scratch / "new.abi").write_text(ET.tostring(new, "unicode").replace('"', "'"))
        command = ["abidiff", "--no-added-syms", baseline.with_suffix(".abi"), scratch / "new.abi"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        old_constants = baseline.with_suffix(".constants").read_text()
        found = changed_constants(old_constants, constants(header, scratch))
    if result.returncode:
        found.append(f"abidiff exited with {result.returncode}\n{result.stdout}{result.stderr}")
    return "\n".join(found)


if __name__ == "__main__":
    for library_name, header_name in HEADERS.items():
        built = Path(sys.argv[1], "lib/export", library_name + ".so")
        record(built, INCLUDE / header_name, HERE / library_name)
