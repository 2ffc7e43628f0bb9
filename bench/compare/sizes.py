"""Sizes in bytes, as they are typed and shown."""

import re

KIB, MIB, GIB = 2**10, 2**20, 2**30


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d+) ?(?:([KMG])(?:I?B)?|B)?", text.strip().upper())
    size = int(found[1]) * {None: 1, "K": KIB, "M": MIB, "G": GIB}[found[2]] if found else 0
    # Every operation must split it into whole float32 elements for two ranks; MPI counts in ints.
    if not 0 < size <= 4 * GIB or size % 8 != 0:
        raise ValueError(f"'{text}' is not a multiple of 8 bytes up to 4G, such as 8, 16K or 64M")
    return size


def format_size(size: int) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:g} {unit}"
    return f"{size} B"
