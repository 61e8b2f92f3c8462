"""A transfer through plain ctypes, with no package: what a binding for any language has to do.

Usage: python ctypes_only.py [path/to/libkvferry.so]
"""

import ctypes
import sys
from ctypes import Structure, byref, c_char_p, c_double, c_size_t, c_uint32, c_uint64, c_void_p

lib = ctypes.CDLL(sys.argv[1] if len(sys.argv) > 1 else "libkvferry.so.0")
lib.kvf_last_error.restype = lib.kvf_engine_address.restype = c_char_p

PAGES, ROWS, HEADS, ELEMENTS = 8, 16, 2, 64
PAGE_SIZE = ROWS * HEADS * ELEMENTS * 2
ROOM = c_uint64(42)


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class LayoutConfig(Structure):
    _fields_ = fields(c_uint32, "struct_size rank ranks context_ranks") + fields(
        c_char_p, "model group"
    )


class Segment(Structure):
    _fields_ = (
        fields(c_uint32, "struct_size flags")
        + fields(c_char_p, "part pool format")
        + fields(c_uint64, "region offset pages page_stride row_stride head_stride element_stride")
        + fields(c_uint32, "layer rows_per_page first_head heads total_heads")
        + fields(c_uint32, "elements element_size reserved")
    )


class Span(Structure):
    _fields_ = (
        fields(c_uint32, "struct_size page_width")
        + fields(c_char_p, "pool")
        + fields(ctypes.POINTER(ctypes.c_int32), "pages")
        + fields(c_uint64, "page_count first_row row_begin row_end")
        + fields(c_uint32, "layer_begin layer_end")
    )


def check(result: int) -> None:
    if result < 0:
        sys.exit(f"kvferry: {lib.kvf_last_error().decode()}")


def open_engine(cache: bytearray) -> c_void_p:
    engine, layout, region = c_void_p(), c_void_p(), c_uint64()
    memory = (ctypes.c_char * len(cache)).from_buffer(cache)
    check(lib.kvf_engine_open(None, byref(engine)))
    check(lib.kvf_region_register(engine, memory, c_uint64(len(cache)), 0, byref(region)))

    config = LayoutConfig(ctypes.sizeof(LayoutConfig), model=b"example")
    segment = Segment(
        ctypes.sizeof(Segment),
        part=b"k",
        format=b"float16",
        region=region,
        pages=PAGES,
        rows_per_page=ROWS,
        heads=HEADS,
        total_heads=HEADS,
        elements=ELEMENTS,
        element_size=2,
        page_stride=PAGE_SIZE,
        row_stride=HEADS * ELEMENTS * 2,
        head_stride=ELEMENTS * 2,
    )
    check(lib.kvf_layout_create(byref(config), byref(layout)))
    check(lib.kvf_layout_add(layout, byref(segment)))
    check(lib.kvf_layout_register(engine, layout))
    lib.kvf_layout_destroy(layout)
    return engine


def span(*pages: int) -> Span:
    numbers = (ctypes.c_int32 * len(pages))(*pages)
    return Span(
        ctypes.sizeof(Span), pages=numbers, page_count=len(pages), row_end=len(pages) * ROWS
    )


source = bytearray(b"".join(bytes([page]) * PAGE_SIZE for page in range(PAGES)))
target = bytearray(len(source))
prefill, decode = open_engine(source), open_engine(target)

group, sending, receiving, one = c_uint64(), c_uint64(), c_uint64(), c_size_t(1)
address = c_char_p(lib.kvf_engine_address(prefill))
check(lib.kvf_connect(decode, byref(address), one, byref(group)))
check(lib.kvf_send(prefill, ROOM, byref(span(5, 3)), one, None, byref(sending)))
check(lib.kvf_recv(decode, group, ROOM, byref(span(0, 1)), one, None, byref(receiving)))
check(lib.kvf_wait(decode, receiving, c_double(-1)))
check(lib.kvf_wait(prefill, sending, c_double(-1)))
lib.kvf_engine_close(decode)
lib.kvf_engine_close(prefill)

if target != (b"\5" * PAGE_SIZE + b"\3" * PAGE_SIZE).ljust(len(target), b"\0"):
    sys.exit("The bytes are wrong.")
print("The bytes are right.")
