"""Processes that are the ranks of one test after another, under a watchdog.

They are forked, so they import nothing again, and are kept, since on a shared GPU making a context
takes longer than most tests do.
"""

import faulthandler
import multiprocessing.connection
import os
import signal
import sys
import time
import traceback
import warnings

import pytest

WATCHDOG_SECONDS = int(os.environ.get("SYMMEM_TEST_WATCHDOG", "240"))
# After one rank has failed, for the others to say what they saw.
GRACE_SECONDS = 3


def run_rank(function, arguments, rank):
    faulthandler.dump_traceback_later(WATCHDOG_SECONDS - 5, file=sys.__stderr__)
    try:
        arguments["world"].enter(rank)
        function(**arguments)
        arguments["world"].leave()
    except pytest.skip.Exception as skip:
        return "skip", str(skip)
    except BaseException:
        return "fail", f"rank {rank}: {traceback.format_exc()}"
    finally:
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
    return None


class Workers:
    def __init__(self):
        self.pids = {}

    def start(self):
        ours, theirs = multiprocessing.Pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # The other threads are pytest's.
            pid = os.fork()
        if pid == 0:
            try:
                for connection in (ours, *self.pids):
                    connection.close()
                while True:
                    theirs.send(run_rank(*theirs.recv()))
            finally:
                os._exit(0)
        theirs.close()
        self.pids[ours] = pid

    def stop(self):
        for connection, pid in self.pids.items():
            connection.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        self.pids = {}

    def run(self, function, arguments):
        world = arguments["world"]
        while len(self.pids) < world.size:
            self.start()
        waiting = dict(zip(self.pids, range(world.size), strict=False))
        for connection, rank in waiting.items():
            connection.send((function, arguments, rank))

        outcomes = []
        has_lost_one = False
        deadline = time.monotonic() + WATCHDOG_SECONDS
        while waiting and (left := deadline - time.monotonic()) > 0:
            for connection in multiprocessing.connection.wait(waiting, left):
                rank = waiting.pop(connection)
                try:
                    outcome = connection.recv()
                except EOFError:
                    has_lost_one = True
                    outcome = None if world.was_killed(rank) else ("fail", f"rank {rank} crashed")
                if outcome is not None:
                    outcomes.append(outcome)
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if outcomes or waiting or has_lost_one:
            self.stop()
        if not outcomes and not waiting:
            return
        failures = [text for kind, text in outcomes if kind == "fail"]
        if failures or not outcomes:
            pytest.fail("\n".join(failures) or "the ranks hang", pytrace=False)
        pytest.skip(outcomes[0][1])
