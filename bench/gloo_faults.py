"""One of gloo's ranks for compare_faults.py: see faults.hpp. Usage: gloo_faults.py STORE FAULT"""

import datetime
import importlib
import os
import signal
import sys

COUNT = 1000


def main(store: str, fault: str) -> None:
    # By name, so that the linters need no PyTorch.
    torch = importlib.import_module("torch")
    rank, ranks = int(os.environ["SYMMEM_RANK"]), int(os.environ["SYMMEM_WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    timeout = datetime.timedelta(seconds=float(os.environ["SYMMEM_TIMEOUT"]))
    # PyTorch takes long to start, so only this second group has the short timeout.
    torch.distributed.barrier()
    group = torch.distributed.new_group(timeout=timeout)

    def add_ones(dtype: object, count: int) -> str:
        values = torch.ones(count, dtype=dtype)
        torch.distributed.all_reduce(values, group=group)
        return "right" if bool((values == ranks).all()) else "wrong"

    add_ones(torch.float32, COUNT)
    os.write(1, f"started {rank}\n".encode())
    if rank != 1:
        fault = "none"
    if fault == "dead":
        signal.raise_signal(signal.SIGKILL)
    if fault == "absent":
        signal.pause()
    try:
        outcome = add_ones(
            torch.int32 if fault == "type" else torch.float32,
            COUNT // 2 if fault == "count" else COUNT,
        )
    except RuntimeError as error:
        outcome = f"error {error}"
    os.write(1, f"outcome {rank} {outcome}\n".encode())
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
