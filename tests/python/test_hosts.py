"""Groups across hosts, over gloo. TEST_LONG=1 adds the full suite, more layouts and torchrun."""

import os
import shutil
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import symmem
import symmem.torch as symm_mem
import torch
import torch._dynamo  # DDP needs it: once here, and not in each rank.
import torch.distributed as dist
from ranks import SOURCE, assert_equal, fresh, raises, ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

sys.path.append(str(SOURCE / "bench"))
from namespaces import network_of, why_unavailable

pytestmark = fresh
IS_LONG = bool(os.environ.get("TEST_LONG"))
long = pytest.mark.skipif(not IS_LONG, reason="set TEST_LONG=1")


def unstarted(count):
    return ranks(count, backend="", devices="cpu")


@pytest.fixture
def network():
    if reason := why_unavailable():
        pytest.skip(reason)
    with network_of(3) as made:
        yield made


def start(world, layout, network=None, backend="gloo", seconds=120):
    """Without a network, the hosts are teams of this machine."""
    if network:
        network.hosts[layout[world.rank]].enter()
    else:
        os.environ["SYMMEM_TEAMS"] = ",".join(map(str, layout))
    world.backend = backend
    world.init_process_group(timeout=timedelta(seconds=seconds))
    group = symm_mem.get_group(world.name, "cpu")
    assert (group.hosts, group.engine) == (layout, "gloo")
    return group


@pytest.mark.parametrize(
    "layout",
    [[0, 1, 0, 1], pytest.param([0, 0, 1, 1], marks=long), pytest.param([0, 1, 0, 0], marks=long)],
    ids=str,
)
@unstarted(4)
def test_the_suite_passes(world, network, layout):
    check_conformance(start(world, layout, network))


@long
@unstarted(6)
def test_the_suite_passes_on_three_hosts(world, network):
    check_conformance(start(world, [0, 1, 2, 0, 1, 2], network))


def check_conformance(group):
    conformance = pytest.importorskip("symmem._conformance", reason="not part of a wheel")
    cases, wrong = conformance.run(group, IS_LONG)
    assert wrong == []
    assert cases > 100


@unstarted(4)
def test_ddp_and_fsdp2_train_to_gloos_losses(world, network):
    start(world, [0, 0, 1, 1], network, backend="symmem")

    def ddp(model, group):
        return torch.nn.parallel.DistributedDataParallel(model, process_group=group)

    def fsdp2(model, group):
        return fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))

    def losses(wrap, group):
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 96), torch.nn.Tanh(), torch.nn.Linear(96, 2)
        model = wrap(torch.nn.Sequential(*layers).double(), group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for step in range(5):
            optimizer.zero_grad()
            batch = world.inputs(6, 8, dtype=torch.float64, seed=step)[world.rank]
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    gloo = dist.new_group(backend="gloo")
    for wrap in (ddp, fsdp2):
        ours, theirs = list(losses(wrap, dist.group.WORLD)), list(losses(wrap, gloo))
        assert ours == pytest.approx(theirs, rel=1e-12)

    arrived = torch.empty(70_000)
    sending = dist.isend(world.full(70_000, world.rank), world.next)
    dist.recv(arrived, world.previous)
    sending.wait()
    assert_equal(arrived, world.full(70_000, world.previous))


@unstarted(4)
def test_a_byte_crosses_the_network_once_for_each_host(world, network):
    group = start(world, [0, 1, 0, 1], network)
    values = torch.ones(4 << 20)
    host = network.hosts[world.rank % 2]
    world.meet()
    before = host.bytes_sent()
    world.meet()
    symmem.all_reduce(group, values, values)
    world.meet()
    assert values.nbytes <= host.bytes_sent() - before <= 1.1 * values.nbytes
    assert_equal(values, torch.full_like(values, 4))


@unstarted(3)
def test_a_norm_of_more_rows_than_the_scratch_holds(world):
    group = start(world, [0, 1, 0])
    inputs = world.inputs(2100, 1030)
    residual, weight = inputs[0].flip(0), inputs[1, 0]
    output, total = torch.empty_like(residual), torch.empty_like(residual)
    symmem.all_reduce_rms_norm(
        group, inputs[world.rank], output, weight, residual=residual, residual_output=total
    )
    assert_equal(total, inputs[0] + inputs[2] + inputs[1] + residual)
    torch.testing.assert_close(output, torch.rms_norm(total, (1030,), weight, 1e-6))


@unstarted(5)
def test_teams_are_groups_and_windows_know_their_reach(world):
    layout = [0, 1, 1, 0, 1]
    group = start(world, layout)
    near = [rank for rank in range(5) if layout[rank] == layout[world.rank]]
    across = [[0, 1], [0, 1], [3, 2], [3, 2], [4]][world.rank]
    for team, members in ((group.local_team(), near), (group.cross_team(), across)):
        assert team.global_ranks == members
        total = world.full(3, world.rank)
        symmem.all_reduce(team, total, total)
        assert_equal(total, world.full(3, sum(members)))

    window = group.rendezvous(group.allocate(4))
    assert [rank for rank in range(5) if window.can_reach(rank)] == near
    far = layout.index(1 - layout[world.rank])
    for call in (window.peer, window.signal, window.wait):
        with pytest.raises(ValueError, match=f"rank {far} is on host {layout[far]}"):
            call(far)
    with pytest.raises(ValueError, match="local_team"):
        _ = window.pointer_table

    # A torch subgroup's ranks keep the teams that they have in the world.
    part = dist.new_group([1, 2, 3])
    if world.rank in (1, 2, 3):
        assert symm_mem.get_group(part, "cpu").hosts == [0, 0, 1]


@unstarted(4)
def test_hosts_that_disagree_all_raise_and_write_nothing(world):
    group = start(world, [0, 0, 1, 1])
    host = world.rank // 2
    with raises("mismatch", "rendezvous of 16 bytes, but rank 2 has rendezvous of 32 bytes"):
        group.rendezvous(group.allocate(4 + 4 * host))
    with pytest.raises(ValueError, match="root"):
        symmem.broadcast(group, torch.ones(1), 9)
    symmem.barrier(group)

    values = world.full(5 + host, 1)
    with raises("mismatch", "rank 0 has 5, but rank 2 has 6.*host 1"):
        symmem.all_reduce(group, values, values)
    assert_equal(values, world.full(5 + host, 1))
    with raises("mismatch"):
        symmem.barrier(group)


@unstarted(2)
def test_a_call_that_one_host_rejects_is_not_paired_with_the_next(world):
    group = start(world, [0, 1])
    if world.rank == 1:
        with pytest.raises(ValueError, match="root"):
            symmem.broadcast(group, torch.ones(1), 9)
    with raises("mismatch", "rejected"):
        symmem.broadcast(group, torch.ones(1), 0)


@unstarted(2)
def test_counts_that_one_host_cannot_hold_fail_all(world):
    group = start(world, [0, 1])
    output = torch.zeros(4 - world.rank, 1)
    table = torch.zeros(4, dtype=torch.int64)
    with pytest.raises(ValueError, match="on rank 1, the output needs 4 rows, but has 3"):
        symmem.all_to_all_vdev(group, torch.ones(4, 1), output, torch.tensor([2, 2]), table)
    assert not output.any()


@unstarted(6)
def test_a_host_that_dies_is_named_and_the_survivors_go_on(world, network):
    group = start(world, [0, 0, 1, 1, 2, 2], network)
    world.meet()
    if world.rank in (2, 3):
        (world.folder / f"killed{5 - world.rank}").touch()
        world.die()
    with raises("peer_lost", r"host 1 \(10.77.0.2: ranks 2, 3\)") as caught:
        symmem.barrier(group)
    assert caught.value.rank in (2, 3)
    survivors = group.shrink()
    assert (survivors.global_ranks, survivors.hosts) == ([0, 1, 4, 5], [0, 0, 1, 1])
    for team, ranks_in_it in ((survivors, 4), (group.local_team(), 2)):
        total = world.full(100_000, 1)
        symmem.all_reduce(team, total, total)
        assert_equal(total, world.full(100_000, ranks_in_it))


@unstarted(4)
def test_an_abort_reaches_an_idle_host_and_shrink_leaves_a_late_rank_out(world):
    group = start(world, [0, 0, 1, 1])
    world.meet()
    if world.rank == 3:
        group.abort("the loss is NaN")
    with raises("aborted", "rank 3 aborted the group: the loss is NaN"):
        for _ in range(1000):
            time.sleep(0.01)
            group.check()
    if world.rank % 2 == 1:
        symmem.barrier(group.subgroup([1, 3]))
    world.meet()
    if world.rank != 0:
        assert group.shrink(1).global_ranks == [1, 2, 3]
    world.meet()
    if world.rank == 0:
        with raises("timeout", "went on without rank 0"):
            group.shrink()


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="Open MPI is not installed")
def test_news_and_shrinking_go_through_mpi():
    program = """
import array, time, symmem
group = symmem.Group.from_environment()
for culprit in (2, 0):
    symmem.barrier(group)
    if group.rank == culprit:
        time.sleep(0.1)
        group.abort("on purpose")
    try:
        while True:
            time.sleep(0.01)
            group.check()
    except symmem.Error as error:
        assert (error.code, error.rank) == ("aborted", culprit), error
    group = group.shrink()
total = array.array("f", [group.rank] * 700_000)
symmem.all_reduce(group, total, total)
assert (group.engine, group.hosts, set(total)) == ("mpi", [0, 1, 1], {3})
"""
    launch = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca btl self,vader --timeout 60"
    command = [
        *launch.split(),
        "-x",
        "SYMMEM_TEAMS=0,1,1",
        "-n",
        "3",
        sys.executable,
        "-c",
        program,
    ]
    subprocess.run(command, check=True)


@unstarted(2)
def test_a_send_is_delivered_though_its_sender_closes_at_once(world):
    group = start(world, [0, 1])
    values = world.full(5000, world.rank)
    if world.rank == 1:
        symmem.send(group, values, 0)
        group.close()
    else:
        time.sleep(0.3)
        symmem.receive(group, values, 1)
    assert_equal(values, world.full(5000, 1))


@unstarted(4)
def test_a_link_that_goes_down_is_named(world, network):
    group = start(world, [0, 1, 0, 1], network)
    world.meet()
    if world.rank == 1:
        network.hosts[1].unplug()
    world.meet()
    values = torch.ones(1000)
    with pytest.raises(symmem.Error, match=rf"host {1 - world.rank % 2} \(10.77"):
        symmem.all_reduce(group, values, values, timeout=1)
    group.close()


@long
def test_torchrun_needs_no_further_setting(network, tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, torch.distributed as dist, symmem.torch\n"
        "dist.init_process_group('symmem')\n"
        "total = torch.ones(3)\n"
        "dist.all_reduce(total)\n"
        "print(total.tolist(), symmem.torch.get_group(dist.group.WORLD, 'cpu').hosts)\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    launch += [f"--master-addr={network.hosts[0].address}"]
    environment = {name: value for name, value in os.environ.items() if "IFNAME" not in name}
    jobs = [
        subprocess.Popen(
            [*host.prefix, "timeout", "120", *launch, f"--node-rank={number}", tmp_path / "job.py"],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for number, host in enumerate(network.hosts[:2])
    ]
    outcomes = [(job.communicate()[0], job.returncode) for job in jobs]
    assert outcomes == [("[2.0, 2.0, 2.0] [0, 1]\n", 0)] * 2
