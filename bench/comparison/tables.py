"""A run as Markdown. Each section replaces the text between its two marks in the docs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from .workloads import KIB, MIB

Run = dict[str, Any]
PEERS = ("NIXL", "UCX", "Mooncake")
LINKS = {"host": "same host", "alloc": "`kvf_alloc`", "tcp": "TCP"}
# By workload: against the best peer on one host, one-thread memcpy, and the best peer over TCP.
TARGETS = {"256": (50, 1, 30), "4k": (5, 1, 3), "32k": (1.5, 0.85, 1.2), "256k": (1.5, 0.85, 1.2)}
ALLOC_TARGET = 0.9
STAGING_CAPS = {"host": 2, "tcp": 8}  # MiB: the defaults


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def size_text(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size / unit:,.4g} {name}"


def rate(case: Run, name: str) -> float | None:
    """GB/s, from the median."""
    result = case["results"].get(name)
    return result and case["bytes"] / result["p50"] / 1e9


def best_peer(case: Run, link: str, statistic: str = "p50") -> float | None:
    """The least time. On one host a peer may use TCP, if that is faster."""
    names = [f"{peer} {each}" for peer in PEERS for each in {link, "tcp"}]
    results = case["results"]
    return min((results[name][statistic] for name in names if name in results), default=None)


def lead(case: Run, link: str, statistic: str = "p50") -> float | None:
    best = best_peer(case, link, statistic)
    return best and best / case["results"][f"kvferry {link}"][statistic]


def _cell(value: float | None, suffix: str = "") -> str:
    return "-" if value is None else figure(value) + suffix


def _table(head: list[str], rows: list[list[str]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(head) - text_columns)
    return "\n".join("| " + " | ".join(row) + " |" for row in [head, rule, *rows]) if rows else ""


def _same_host(run: Run) -> str:
    names = ["kvferry host", "kvferry alloc", "NIXL host", "UCX host", "memcpy 1", "memcpy 2"]
    head = ["GB/s", "Size", "Run", "kvferry", "`kvf_alloc`", "NIXL", "UCX", "`memcpy`", "2 threads"]
    rows = [
        [case["title"], size_text(case["bytes"]), size_text(case["run"])]
        + [_cell(rate(case, name)) for name in names]
        + [_cell(lead(case, "host"), "x")]
        for case in run["bulk"]
    ]
    return _table([*head, "Lead"], rows)


def _tcp(run: Run) -> str:
    names = ["kvferry", *PEERS]
    rows = [
        [case["title"]]
        + [_cell(rate(case, f"{name} tcp")) for name in names]
        + [_cell(lead(case, "tcp"), "x")]
        for case in run["bulk"]
    ]
    return _table(["GB/s", *names, "Lead"], rows)


def _each_entry(run: Run, kind: str, title: str, text: Any) -> str:
    cases = [case for case in run[kind] if kind == "small" or case["key"] in TARGETS]
    names = [f"{name} {link}" for link in LINKS for name in ("kvferry", *PEERS)]
    rows = [
        [f"{name.split()[0]}, {LINKS[name.split()[1]]}"]
        + [text(case["results"][name]) if name in case["results"] else "-" for case in cases]
        for name in names
        if any(name in case["results"] for case in cases)
    ]
    return _table([title, *(case["title"] for case in cases)], rows)


def _bulk_verdicts(run: Run) -> Iterator[tuple[str, float, float | None]]:
    cases = [case for case in run["bulk"] if case["key"] in TARGETS]

    def against(case: Run, ours: str, other: str) -> float:
        return case["results"][other]["p50"] / case["results"][ours]["p50"]

    for case in cases:
        text = f"Same host against the best peer, {size_text(case['run'])}"
        yield text, TARGETS[case["key"]][0], lead(case, "host")
    for case in cases:
        text = f"Same host against one-thread `memcpy`, {size_text(case['run'])}"
        yield text, TARGETS[case["key"]][1], against(case, "kvferry host", "memcpy 1")
    for case in cases:
        text = f"`kvf_alloc` against two-thread `memcpy`, {size_text(case['run'])}"
        yield text, ALLOC_TARGET, against(case, "kvferry alloc", "memcpy 2")
    for case in cases:
        text = f"TCP against the best peer, {size_text(case['run'])}"
        yield text, TARGETS[case["key"]][2], lead(case, "tcp")


def _verdict(text: str, target: float, values: list[float | None], most: bool = False) -> list[str]:
    met = None not in values and all(
        (each <= target if most else each >= target) for each in values
    )
    verdict = "not measured" if None in values else "met" if met else "**missed**"
    figures = " / ".join(_cell(value) for value in values)
    return [text, f"{'at most ' * most}{target:g}", figures, verdict]


def _targets(run: Run) -> str:
    rows = [_verdict(text, target, [value]) for text, target, value in _bulk_verdicts(run)]
    for case in run["small"]:
        for link in ("host", "tcp"):
            text = f"{case['title']} against the best peer, {LINKS[link]}: p50 / p99"
            rows.append(_verdict(text, 1, [lead(case, link, "p50"), lead(case, link, "p99")]))
    links = " / ".join(LINKS.values())
    if "beside" in run:
        shares = [each["p99"] / each["bulk"] for each in run["beside"]]
        text = f"p99 of a one-page room beside a bulk one, over the bulk's time: {links}"
        rows.append(_verdict(text, 0.1, shares, most=True))
    scaling = run.get("scaling", [])
    for what in dict.fromkeys(each["what"] for each in scaling):
        times = [each["seconds"] for each in scaling if each["what"] == what]
        ratios = [large / small for small, large in times]
        rows.append(_verdict(f"Time for ten times the {what}: {links}", 11, ratios, most=True))
    if scaling:
        for link, cap in STAGING_CAPS.items():
            staging = max(each["staging"] for each in scaling if each["link"] == link) / MIB
            text = f"MiB of staging for a link in those runs, {LINKS[link]}"
            rows.append(_verdict(text, cap, [staging], most=True))
    if "submit" in run:
        ratios = [many / few for few, many in run["submit"].values()]
        text = "Cost of a call with 80 layers over that with 8: `send` / `recv`"
        rows.append(_verdict(text, 1.2, ratios, most=True))
    return _table(["Ratio of medians", "Target", "Measured", ""], rows)


def _host(run: Run) -> str:
    host = run["host"]
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    lines = [
        f"{host['cores']} cores of {host['cpu']}, Linux {host['kernel']}, Python {host['python']}, "
        f"pools {'with' if host['huge_pages'] else 'without'} huge pages. {versions}."
    ]
    problems: dict[str, list[str]] = {}
    for each in run["problems"]:
        text = f"{each['library']} ({LINKS[each['link']]}): {each['reason']}"
        problems.setdefault(text, []).append(each["workload"])
    lines += [
        f"A setting did not run on {', '.join(dict.fromkeys(keys))}. {text}."
        for text, keys in problems.items()
    ]
    return "\n\n".join(lines)


def sections(run: Run) -> dict[str, str]:
    def microseconds(result: Run) -> str:
        return f"{figure(result['p50'] * 1e6)} / {figure(result['p99'] * 1e6)}"

    def cpu(result: Run) -> str:
        return figure(result["cpu_seconds_per_gb"])

    made = {
        "hardware": _host(run),
        "same-host": _same_host(run),
        "tcp": _tcp(run),
        "small": _each_entry(run, "small", "Microseconds, p50 / p99", microseconds),
        "cpu": _each_entry(run, "bulk", "CPU seconds per GB", cpu),
        "targets": _targets(run),
    }
    return {name: text for name, text in made.items() if text}


def fill(page: str, made: dict[str, str]) -> str:
    def section(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{made[match[1]]}\n<!-- end -->"

    return re.sub(r"<!-- ([a-z-]+) -->\n.*?<!-- end -->", section, page, flags=re.DOTALL)
