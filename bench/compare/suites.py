"""What is compared with what."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from . import cpu_peers, engines
from .children import ComparisonError
from .contender import Contender
from .mpi import MPICH, OPEN_MPI, OPEN_MPI_5
from .results import DEVICE_COPY, MEMCPY, Comparison, Race, Results
from .roster import TOOLS, Roster
from .sizes import KIB, MIB

SIZES = {
    "cpu": [8, KIB, 16 * KIB, 256 * KIB, 4 * MIB, 64 * MIB],
    "gpu": [KIB, 16 * KIB, 64 * KIB, 256 * KIB, 4 * MIB, 64 * MIB],
}
RANKS = {"cpu": [4, 8, 16], "gpu": [2, 4, 8]}
PAIR = Race("cpu", "all_reduce", 2)
NORM = "all_reduce_rms_norm"
OTHER_OPERATIONS = (
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
)

# By name, each contender of a race with its sizes.
Field = dict[str, tuple[Contender, set[int]]]


class Plan:
    """Suites that share a race share its measurements."""

    def __init__(
        self, roster: Roster, results: Results, sizes: Sequence[int], ranks: Sequence[int]
    ) -> None:
        """Without `sizes` or `ranks`, each suite has its own."""
        self.roster = roster
        self.fields: dict[Race, Field] = {}
        self.launches: list[cpu_peers.Launch] = []
        self._results = results
        self._sizes = sizes
        self._ranks = ranks
        self._suite = ""

    def add_suite(self, name: str) -> None:
        self._suite = name
        self._attempt(name, lambda: SUITES[name](self))

    def for_each_rank_count(
        self,
        device: str,
        add: Callable[[Race], None],
        operation: str = "all_reduce",
        operands: str = "",
    ) -> None:
        if device == "gpu":
            self.roster.require_cuda()
        for ranks in self._ranks or RANKS[device]:
            race = Race(device, operation, ranks, operands=operands)
            self._attempt(f"{self._suite} with {ranks} ranks", partial(add, race))

    def sizes(self, device: str, above: int = 0, up_to: float = math.inf) -> list[int]:
        sizes = [size for size in self._sizes or SIZES[device] if above < size <= up_to]
        if not sizes:
            raise ComparisonError("none of the sizes is in its range")
        return sizes

    def token_sizes(self, operation: str, least: int, most: int) -> list[int]:
        """From `least` to `most` tokens, doubling; or those of the user's sizes that lie there."""
        token = engines.token_bytes(operation)
        counts = range(least, most + 1)
        offered = self._sizes or [token * count for count in counts if count.bit_count() == 1]
        sizes = [size for size in offered if size % token == 0 and size // token in counts]
        if not sizes:
            raise ComparisonError(f"none of the sizes is {least} to {most} tokens of {token} bytes")
        return sizes

    def compare(
        self,
        race: Race,
        sizes: list[int],
        subject: Contender,
        beside: str,
        rivals: Sequence[Contender],
        absent: Sequence[str] = (),
    ) -> None:
        cpus, gpus = len(self.roster.machine.cpus), len(self.roster.machine.gpus)
        if race.device == "cpu" and cpus < (race.cores or race.ranks):
            raise ComparisonError(f"too few CPUs: there are {cpus}")
        # Ranks either all share one GPU or have one each.
        if race.device == "gpu" and 1 < gpus < race.ranks:
            raise ComparisonError(f"too few GPUs: there are {gpus}")
        self._enter(race, [subject, *rivals], sizes)
        # The device copy has no program of its own: our command times it.
        names = [rival.name for rival in rivals] or [*subject.companions] or [DEVICE_COPY]
        self._results.comparisons.append(
            Comparison(self._suite, race, subject.name, beside, names, sizes, [*absent])
        )
        if race.device == "cpu" and race.operation == "all_reduce" and not race.cores:
            self._attempt(MEMCPY, lambda: self._enter(race, [self.roster.memcpy()], sizes))

    def compare_with_mpi(self, race: Race, subject: Contender, names: Sequence[str]) -> None:
        """Makes do with those of the MPIs that are there."""
        rivals: list[Contender] = []
        absent = {}
        for name in names:
            try:
                rivals += self.roster.mpi(name)
            except ComparisonError as error:
                absent[name] = str(error)
        if not rivals:
            raise ComparisonError("; ".join(absent.values()))
        self._results.skipped |= absent
        beside = "the faster MPI" if len(names) > 1 else names[0]
        if len(names) == 1 and len(rivals) > 1:
            beside += " at its best"
        self.compare(race, self.sizes("cpu"), subject, beside, rivals, list(absent))

    def compare_with_engines(self) -> None:
        package, scratch = self.roster.python_package, self.roster.scratch
        self.launches += cpu_peers.plan_launches(
            TOOLS, package, scratch, self._sizes, self._results
        )

    def _enter(self, race: Race, contenders: Iterable[Contender], sizes: list[int]) -> None:
        field = self.fields.setdefault(race, {})
        for contender in contenders:
            field.setdefault(contender.name, (contender, set()))[1].update(sizes)

    def _attempt(self, what: str, add: Callable[[], None]) -> None:
        try:
            add()
        except ComparisonError as error:
            self._results.skipped[what] = str(error)


def cpu_mpi(plan: Plan) -> None:
    plan.compare_with_mpi(PAIR, plan.roster.symmem(), [OPEN_MPI, MPICH])


def cpu_openmpi5(plan: Plan) -> None:
    plan.compare_with_mpi(PAIR, plan.roster.symmem(), [OPEN_MPI_5])


def cpu_ordinary(plan: Plan) -> None:
    ours = plan.roster.symmem("ordinary buffers", "--buffers", "ordinary")
    plan.compare_with_mpi(PAIR, ours, [OPEN_MPI, MPICH])


def cpu_crowded(plan: Plan) -> None:
    race = Race("cpu", "all_reduce", 8, cores=2)
    plan.compare_with_mpi(race, plan.roster.symmem(), [OPEN_MPI])


def cpu_bfloat16(plan: Plan) -> None:
    ours = plan.roster.symmem("bfloat16", "--dtype", "bfloat16")
    rivals = [plan.roster.symmem()]
    plan.compare(PAIR, plan.sizes("cpu"), ours, "our float32", rivals)


def cpu_ranks(plan: Plan) -> None:
    def add(race: Race) -> None:
        plan.compare_with_mpi(race, plan.roster.symmem(), [OPEN_MPI])

    plan.for_each_rank_count("cpu", add)


def cpu_collectives(plan: Plan) -> None:
    for operation in OTHER_OPERATIONS:
        race = Race("cpu", operation, 2)
        plan.compare_with_mpi(race, plan.roster.symmem(), [OPEN_MPI, MPICH])


def _beside_nccl_at_its_best(plan: Plan, sizes: list[int], operation: str = "all_reduce") -> None:
    def add(race: Race) -> None:
        rivals = plan.roster.nccl_at_its_best(race.ranks)
        ours = plan.roster.symmem()
        plan.compare(race, sizes, ours, "NCCL at its best", rivals)

    plan.for_each_rank_count("gpu", add, operation)


def gpu_small(plan: Plan) -> None:
    _beside_nccl_at_its_best(plan, plan.sizes("gpu", up_to=64 * KIB))


def gpu_medium(plan: Plan) -> None:
    _beside_nccl_at_its_best(plan, plan.sizes("gpu", up_to=4 * MIB))


def gpu_large(plan: Plan) -> None:
    _beside_nccl_at_its_best(plan, plan.sizes("gpu", above=4 * MIB))


def gpu_copy(plan: Plan) -> None:
    def add(race: Race) -> None:
        if not plan.roster.machine.shares_a_gpu(race.ranks):
            raise ComparisonError("between GPUs the limit is their links, not a copy")
        sizes = plan.sizes("gpu", above=4 * MIB)
        plan.compare(race, sizes, plan.roster.symmem(), "a device copy", [])

    plan.for_each_rank_count("gpu", add)


def gpu_few_blocks(plan: Plan) -> None:
    def add(race: Race) -> None:
        ours = plan.roster.symmem("8 blocks", "--max-blocks", "8")
        rivals = plan.roster.nccl_on_default_blocks(race.ranks)
        sizes = plan.sizes("gpu", above=4 * MIB)
        plan.compare(race, sizes, ours, "NCCL on its default blocks", rivals)

    plan.for_each_rank_count("gpu", add)


def gpu_collectives(plan: Plan) -> None:
    for operation in ("all_gather", "reduce_scatter"):
        _beside_nccl_at_its_best(plan, plan.sizes("gpu"), operation)


def _beside_engines(operation: str, most_tokens: int, plan: Plan) -> None:
    def add(race: Race) -> None:
        sizes = plan.token_sizes(operation, 1, most_tokens)
        rivals = engines.RIVALS[operation]
        beside = f"the faster of {' and '.join(rivals)}" if len(rivals) > 1 else rivals[0]
        plan.compare(race, sizes, plan.roster.beside_engines(race), beside, [])

    plan.for_each_rank_count("gpu", add, operation, "bfloat16 tokens")


def gpu_prefill(plan: Plan) -> None:
    def add(race: Race) -> None:
        flags = ["--dtype", "bfloat16", "--hidden", str(engines.hidden(NORM))]
        alone = plan.roster.symmem("all_reduce", *flags, operation="all_reduce")
        sizes = plan.token_sizes(NORM, 128, 2048)
        plan.compare(race, sizes, plan.roster.symmem("", *flags), "our all_reduce alone", [alone])

    plan.for_each_rank_count("gpu", add, NORM, "bfloat16 prefill")


def gpu_late(plan: Plan) -> None:
    def add(race: Race) -> None:
        soon, *later = (
            plan.roster.symmem(f"{time} late", "--late", time) for time in ("30us", "300us", "10ms")
        )
        for ours in later:
            plan.compare(race, plan.sizes("gpu", up_to=4 * MIB), ours, soon.name, [soon])

    plan.for_each_rank_count("gpu", add, operands="eager calls")


SUITES: dict[str, Callable[[Plan], None]] = {
    "cpu-mpi": cpu_mpi,
    "cpu-openmpi5": cpu_openmpi5,
    "cpu-ordinary": cpu_ordinary,
    "cpu-crowded": cpu_crowded,
    "cpu-bfloat16": cpu_bfloat16,
    "cpu-ranks": cpu_ranks,
    "cpu-collectives": cpu_collectives,
    cpu_peers.SUITE: Plan.compare_with_engines,
    "gpu-small": gpu_small,
    "gpu-medium": gpu_medium,
    "gpu-large": gpu_large,
    "gpu-copy": gpu_copy,
    "gpu-few-blocks": gpu_few_blocks,
    "gpu-collectives": gpu_collectives,
    "gpu-decode": partial(_beside_engines, "all_reduce", 64),
    "gpu-norm": partial(_beside_engines, NORM, 64),
    "gpu-prefill": gpu_prefill,
    "gpu-experts": partial(_beside_engines, engines.ROUND_TRIP, 128),
    "gpu-late": gpu_late,
}
