from collections.abc import Callable, Sequence
from typing import Any

def register_kernel(
    library: str,
    name: str,
    keys: Sequence[str],
    fast_path: str,
    python_kernel: Callable[..., Any],
    types: Sequence[str],
    written: Sequence[int],
    returned: int | None,
    is_ordered: bool,
) -> None: ...
def remember_exchange(
    group_name: str,
    exchange: object,
    experts: int,
    top_k: int,
    hidden: int,
    max_tokens: int,
    like: object,
    major_align: int,
) -> None: ...
def lend_threads(most: int, grain_bytes: int) -> object: ...
def forget_group(name: str) -> None: ...
