"""The tests of torch's own backend suite that gloo passes, run on the backend "symmem"."""

import importlib
import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from ranks import ranks
from test_backend import needs_dispatcher

NAMES = Path(__file__).with_name("torch_suite.txt").read_text(encoding="utf-8").split()


def load_suite(world):
    """It decides what to skip as it is imported, by the backend in the environment."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(world.size), MASTER_ADDR="127.0.0.1")
    common = importlib.import_module("torch.testing._internal.common_distributed")
    common.skip_if_small_worldsize = lambda test: test
    return importlib.import_module("torch.testing._internal.distributed.distributed_test")


def run(world, suite, name):
    folder = world.folder / name
    for part in ("barrier", "test_dir"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    os.environ.update(BACKEND="symmem", TEMP_DIR=str(folder), INIT_METHOD=f"file://{folder}/other")
    dist.set_debug_level(dist.DebugLevel.OFF)  # Some tests leave it on.
    # These build a model only for a backend that they know.
    suite.BACKEND = "gloo" if "accumulate_gradients" in name else "symmem"
    test = type("Tests", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})(name)
    test.rank, test.file_name = world.rank, str(folder / "store")
    dist.init_process_group(
        "symmem", test.init_method, timedelta(seconds=60), world.size, world.rank
    )
    try:
        getattr(test, name)()
    except BaseException as error:  # A skip too.
        raise AssertionError(f"{name} did not pass") from error
    world.meet()
    dist.destroy_process_group()


# In parts, since importing the suite takes longer than most of its tests do.
@needs_dispatcher
@pytest.mark.fresh
@ranks(3, backend=None, devices="cpu")
@pytest.mark.parametrize("part", range(2))
def test_torchs_suite(world, part):
    suite = load_suite(world)
    for name in NAMES[part::2]:
        run(world, suite, name)
