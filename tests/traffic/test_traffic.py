"""Holds the counts of `make traffic` to their bounds, and the manual's table to the counts.

After a change to the counts, `test_traffic.py renew build/bin/traffic` writes that table anew.
"""

import functools
import json
import math
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/reference/links.md"
TABLE = re.compile(r"^\| Operation \| Least.*?\n(?=\n)", re.MULTILINE | re.DOTALL)
SMALL, LARGE = 1 << 10, 4 << 20
SIZES = (SMALL, 16 << 10, 256 << 10, LARGE)
RANKS = (2, 4, 8)
BUFFERS = ("symmetric", "ordinary")
TOLERANCE = 1.15
# As `symmem bench` routes tokens.
EXPERTS, TOP_K = 256, 8


def others(ranks):
    return (ranks - 1) / ranks


def peers_of_token(ranks):
    """How many other ranks have any of a token's experts, on average."""
    has_none = math.comb(EXPERTS - EXPERTS // ranks, TOP_K) / math.comb(EXPERTS, TOP_K)
    return (ranks - 1) * (1 - has_none)


# What the busiest port must carry, over the operation's size.
BOUNDS = {
    "all_reduce": lambda ranks: 2 * others(ranks),
    "all_reduce_rms_norm": lambda ranks: 3 * others(ranks),
    "all_gather": others,
    "reduce_scatter": others,
    "all_to_all": others,
    "gather": others,
    "scatter": others,
    "broadcast": lambda _: 1,
    "reduce": lambda _: 1,
    "send_receive": lambda _: 1,
    "moe_dispatch": peers_of_token,
    "moe_combine": peers_of_token,
    "moe_by_rank": lambda ranks: 2 * peers_of_token(ranks),
    # A rank adds its own experts' rows before they go back.
    "moe_by_expert": lambda ranks: 2 * peers_of_token(ranks),
    "moe_packed": lambda ranks: peers_of_token(ranks) + TOP_K * others(ranks),
}
ROUND_TRIPS = ("moe_by_rank", "moe_by_expert", "moe_packed")


@functools.cache
def count(*arguments):
    output = subprocess.check_output([os.environ["TEST_TRAFFIC"], *arguments], timeout=280)
    return [json.loads(line) for line in output.splitlines()]


def sends_too_much(row):
    if row["bytes"] != LARGE:
        return False
    return row["busiest_link_bytes"] > TOLERANCE * BOUNDS[row["op"]](row["ranks"]) * LARGE


def crosses_too_often(row):
    return row["bytes"] <= SMALL and row["op"] not in ROUND_TRIPS and row["crossings"] > 1


def table():
    rows = {(r["op"], r["bytes"], r["buffers"]): r for r in count() if r["ranks"] == 8}

    def cell(op, size, show):
        return " / ".join(dict.fromkeys(show(rows[op, size, buffers]) for buffers in BUFFERS))

    def share(row):
        return f"{row['busiest_link_bytes'] / row['bytes']:.2f}"

    def crossings(row):
        return str(row["crossings"])

    lines = [
        "Operation | Least | Bytes, 4 MiB | 256 KiB | 1 KiB | Crossings, 4 MiB | 256 KiB | 1 KiB"
    ]
    for op, bound in BOUNDS.items():
        sizes = (LARGE, 256 << 10, SMALL)
        cells = [cell(op, size, show) for show in (share, crossings) for size in sizes]
        lines.append(" | ".join([f"`{op}`", f"{bound(8):.2f}", *cells]))
    header, *body = (f"| {line} |\n" for line in lines)
    return header + "|---" * 8 + "|\n" + "".join(body)


class Traffic(unittest.TestCase):
    def test_every_operation_is_counted(self):
        shapes = [("barrier", 0)] + [(op, size) for op in BOUNDS for size in SIZES]
        self.assertCountEqual(
            [(row["op"], row["bytes"], row["ranks"], row["buffers"]) for row in count()],
            [(*shape, ranks, kind) for shape in shapes for ranks in RANKS for kind in BUFFERS],
        )

    def test_no_port_carries_too_much(self):
        self.assertEqual([row for row in count() if sends_too_much(row)], [])

    def test_small_calls_cross_once(self):
        self.assertEqual([row for row in count() if crosses_too_often(row)], [])

    def test_no_access_escapes_the_count(self):
        for row in count():
            self.assertGreater(row["crossings"], 0, row)
            # Routing is random, and two ranks need share no sums of a norm.
            if row["bytes"] == LARGE and (row["op"], row["ranks"]) != ("all_reduce_rms_norm", 2):
                least = BOUNDS[row["op"]](row["ranks"]) * LARGE
                self.assertGreaterEqual(row["busiest_link_bytes"], 0.99 * least, row)

    def test_a_planted_plan_that_reads_every_whole_input_is_caught(self):
        rows = count("all_reduce", "one_shot")
        self.assertEqual({row["ranks"] for row in rows if sends_too_much(row)}, {4, 8})
        self.assertEqual({row["ranks"] for row in rows if crosses_too_often(row)}, {2, 4, 8})
        # The signatures, a load, and the closing barrier.
        self.assertEqual({row["crossings"] for row in rows}, {4})

    def test_the_manual_has_these_counts(self):
        self.maxDiff = None
        self.assertEqual(TABLE.search(PAGE.read_text())[0], table(), __doc__)


if __name__ == "__main__":
    if sys.argv[1:2] == ["renew"]:
        os.environ["TEST_TRAFFIC"] = sys.argv[2]
        PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
    else:
        unittest.main()
