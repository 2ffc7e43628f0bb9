"""How the worker that gives out a step's tokens learns that the step went well on all others.

A kernel that gives up fails only its own group, and what is queued behind it on another group goes
on with its output: a pipeline's next stage takes that for valid. So after each step a thread of
every worker waits for the GPU, checks the worker's groups, and meets the other workers' threads.
"""

from concurrent.futures import Future, ThreadPoolExecutor

import symmem
import symmem.torch
import torch


class Verdicts:
    def __init__(self, workers: symmem.Group, device: torch.device) -> None:
        """`workers` is a group on host memory that serves nothing else."""
        self._workers, self._device = workers, device
        self._thread = ThreadPoolExecutor(1, "symmem-verdicts")

    def after_step(self) -> Future[None]:
        """Every worker calls it once a step. The result raises unless all have passed."""
        done = None
        if self._device.type == "cuda":
            done = torch.cuda.Event(blocking=True)
            done.record(torch.cuda.current_stream(self._device))
        return self._thread.submit(self._agree, done)

    def _agree(self, done: torch.cuda.Event | None) -> None:
        try:
            if done is not None:
                torch.cuda.set_device(self._device)  # Or the thread makes a context on GPU 0.
                done.synchronize()
            symmem.torch.check()
        except Exception as error:
            self._workers.abort(str(error))
            raise
        symmem.barrier(self._workers)
