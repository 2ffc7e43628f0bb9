#!/usr/bin/env python3
"""Plants faults in a copy of the protocols, and checks that the simulator catches each.

plant FOLDER     writes the copy, with every fault behind a run-time switch
hunt SIMULATOR   turns the faults on one at a time, in a simulator built from that copy
"""

import argparse
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = {
    path.relative_to(ROOT / top): path.read_text()
    for top, folder in (("src", "protocol"), ("src", "operations"), ("include", "symmem/device"))
    for path in sorted((ROOT / top / folder).rglob("*.hpp"))
    # The rest of a family runs on the host.
    if folder != "operations" or "SYMMEM_INLINE" in path.read_text()
}
# These define the orderings, for which the simulator's machine stands in.
PRIMITIVES = {"atomics.hpp", "machine.hpp", "multimem.hpp"}
MOST_SCHEDULES = 1_000_000

# Every call with such a name is weakened, or dropped.
ORDERING = re.compile(
    r"(?:session\.)?machine\.(\w*(?:acquire|release|fence|sync)\w*)\("
    r"|session\.(barrier|arrive|await_peers|nobody_withdrew)\("
    r"|(?<=  )(withdraw)\("
)
# What a call becomes, unless it is an access, which becomes relaxed.
REPLACEMENTS = {
    "sync": "void()",
    "sync_all": "bool({arguments})",
    "fence": "void()",
    "fence_alias": "void()",
    "order_loads_before_release": "void()",
    "load_packet_acquire": "machine.load_packet({arguments})",
    "add_release": "void(machine.add_relaxed({arguments}))",
    "barrier": "true",
    "arrive": "void()",
    "await_peers": "true",
    "nobody_withdrew": "true",
    "withdraw": "void()",
}
# An ordering in any other spelling would escape, so it is an error.
ANY_ORDERING = re.compile(
    r"(?:\.|->|::)(?:template )?\w*(?:acquire|release|fence|sync|barrier)\w*[(<]|__atomic|\basm\b"
)
NOT_ORDERINGS = ("device::barrier(", 'asm("cvt.')

# Faults that no pattern finds: (file, what it does, expression, faulty expression).
MISTAKES = (
    (
        "cache_line_mailbox.hpp",
        "reuse a slot a call early",
        "(session.epoch() + calls_ahead) % kSlots",
        "0",
    ),
    ("ll_mailbox.hpp", "reuse a half a call early", "(epoch & 1)", "0"),
    ("collective.hpp", "reuse staging a round early", "call.layout.staging_bytes / 2 - half", "0"),
    (
        "two_shot.hpp",
        "reuse an area a round early",
        "area * call.common.blocks",
        "area / 2 * call.common.blocks",
    ),
    ("two_shot.hpp", "leave the last round uncollected", "call.bytes + round_bytes", "call.bytes"),
    (
        "rms_norm/protocol.hpp",
        "reuse the sums a round early",
        "area - sums",
        "sums",
    ),
    (
        "ring.hpp",
        "reuse a frame early",
        "static_cast<std::uint32_t>(own_.frames_sent) - taken.frames < depth_",
        "true",
    ),
    (
        "ring.hpp",
        "reuse a payload's bytes early",
        "own_.bytes_sent - taken.bytes + room <= capacity_",
        "true",
    ),
    ("post.hpp", "reuse a workspace a call early", "stage() != received", "true"),
    ("post.hpp", "take flags of any call", "flag / 2 == epoch()", "flag != 0"),
    ("post.hpp", "ignore a peer's error", "flag % 2 != 0", "false"),
    ("slots.hpp", "fill the last slot unasked", "!is_one_slot(empty)", "true"),
    ("slots.hpp", "trust old asks", "heard.seen == next.filled", "true"),
    ("slots.hpp", "take pieces in the order of their slots", "found.number < label.number", "true"),
    ("stripe.hpp", "overwrite an input that is yet to be sent", "is_held_back(candidate)", "false"),
    (
        "lone_call.hpp",
        "overwrite an input that is yet to be sent",
        "sent_.moved <= received_",
        "false",
    ),
    ("lone_call.hpp", "never ask", "Slots<M>::must_ask(next)", "false"),
    ("messages/protocol.hpp", "take a stripe that is in use", "stripe.borrow()", "0U"),
    ("lone_call.hpp", "go by what was read too early", "early.is_current", "true"),
    ("slots.hpp", "invite into an input", "!message.is_in_place", "true"),
    ("slots.hpp", "follow another tag's invitation", "invitation.tag != envelope.tag", "false"),
    ("slots.hpp", "follow an old invitation", "invitation.label < progress.first_label", "false"),
    ("slots.hpp", "take a slot's last label", "2 | (filled >> slot & 1)", "2"),
    ("slots.hpp", "take a slot's last packets", "(uses + 1) & 0xFFFF", "1"),
    ("slots.hpp", "never scrub", "move.flag % kScrubEvery == 0", "false"),
    ("lone_call.hpp", "tell of a buffer without a release", "move.flag == 0", "false"),
    ("lone_call.hpp", "share one place for all choices", "is_early ? 1 : 0", "0"),
    ("lone_call.hpp", "invite without a release", "News::in(to_tell_).invited", "0"),
    (
        "routed/protocol.hpp",
        "overwrite input that peers read",
        "call.route.overwrites_input",
        "false",
    ),
    (
        "signals.hpp",
        "reuse a slot before it is taken",
        "machine.replace_release(flag, 0, 1)",
        "machine.store_release(flag, 1), true",
    ),
    (
        "signals.hpp",
        "swap across a link without atomics",
        "signals.has_native_atomics(peer)",
        "true",
    ),
    (
        "signals.hpp",
        "trust a look from before the lock",
        "machine.load_acquire(flag) == from",
        "(machine.load_acquire(flag), true)",
    ),
    (
        "cache_line_mailbox.hpp",
        "compare epochs by order",
        "session.machine.load_acquire(&theirs->epoch) == session.epoch()",
        "session.machine.load_acquire(&theirs->epoch) >= session.epoch()",
    ),
    (
        "ll_mailbox.hpp",
        "compare flags by order",
        "form.have_arrived(packets)",
        "(packets[0].low >> 32 >= form.epoch && packets[4].high >> 32 >= form.epoch)",
    ),
    (
        "device/packets.hpp",
        "trust half a flagged packet",
        "static_cast<std::uint32_t>(packets[i].high >> 32) ^ epoch",
        "0",
    ),
    ("device/packets.hpp", "trust half a marked packet", "look_at(packets[i].high)", "void()"),
    ("device/packets.hpp", "send the marker as data", "~word == 0", "false"),
    ("device/packets.hpp", "leave a slot full", "machine.store_packet(slot(i), {})", "void()"),
    (
        "ll_mailbox.hpp",
        "mark the flagged slots",
        "flagged + area_bytes(call.world_size, call.layout.payload_bytes)",
        "flagged",
    ),
    (
        "ll_shards.hpp",
        "send results to the inputs' slots",
        "slots.column(1, at)",
        "slots.column(0, at)",
    ),
    ("ll_shards.hpp", "publish after a failure", "session.failed_before()", "false"),
    ("unrolled.hpp", "publish after a failure", "!session.failed_before()", "true"),
    ("rms_norm/packets.hpp", "publish after a failure", "!session.failed_before()", "true"),
    (
        "rms_norm/packets.hpp",
        "send sums that nobody takes",
        "at >= static_cast<std::uint32_t>(call.bytes)",
        "false",
    ),
    ("ll_mailbox.hpp", "never scrub", "(form.epoch + 2) % kScrubEvery < 2", "false"),
    (
        "ll_mailbox.hpp",
        "scrub only one half",
        "scrub_other_half(session, peer)",
        "form.epoch % 2 == 0 ? void() : scrub_other_half(session, peer)",
    ),
    ("epochs.hpp", "compare flags by order", "seen == epoch", "seen >= epoch"),
    (
        "session.hpp",
        "compare finished calls by order",
        "static_cast<std::int64_t>(finished - (epoch << kCallShift)) < 0",
        "finished >> kCallShift < epoch",
    ),
    ("session.hpp", "withdraw with a flag that a wrap can give", "~flag_value(phase_)", "0"),
    ("session.hpp", "work in place though plans differ", "agreed(heard_own_plan)", "agreed()"),
    (
        "session.hpp",
        "take a peer's offsets for one's own",
        "find_places<kExchange>(peer, theirs, load)",
        "guess",
    ),
    (
        "session.hpp",
        "use the switch on unequal offsets",
        "kExchange == Exchange::same_places",
        "false",
    ),
    (
        "collective.hpp",
        "stage on blocks that the peers lack",
        "session.machine.block() >= plan.blocks",
        "false",
    ),
    ("session.hpp", "write before all agree", "ok && heard_agreement", "ok"),
    ("epochs.hpp", "miss a peer that is ahead", "seen == next", "false"),
    (
        "session.hpp",
        "publish after a failure",
        "machine.load_nearby(&flags.fatal) | machine.load_nearby(&flags.has_unseen_expiry)",
        "0",
    ),
    (
        "messages/protocol.hpp",
        "send after a failure",
        "device::detail::may_publish(machine, call.watch)",
        "true",
    ),
    (
        "pad_operation.hpp",
        "update after a failure",
        "!device::detail::may_publish(machine, watch)",
        "false",
    ),
)


@dataclass(frozen=True)
class Fault:
    file: Path
    start: int
    end: int
    faulty: str
    action: str

    def __str__(self) -> str:
        line = SOURCES[self.file].count("\n", 0, self.start) + 1
        return f"{self.file}:{line}: {self.action}"


def end_of_call(text: str, start: int) -> int:
    """Just past the parenthesis that closes the one before `start`."""
    depth = 1
    while depth > 0:
        depth += {"(": 1, ")": -1}.get(text[start], 0)
        start += 1
    return start


def find_orderings(file: Path, text: str) -> list[Fault]:
    # What only nvcc compiles is beyond the simulator.
    text = re.sub(
        r"#ifdef __CUDA_ARCH__.*?#e(?:lse|ndif)", lambda m: " " * len(m[0]), text, flags=re.S
    )
    faults = []
    for match in ORDERING.finditer(text):
        name = match[1] or match[2] or match[3]
        end = end_of_call(text, match.end())
        arguments = text[match.end() : end - 1]
        if name in REPLACEMENTS:
            faulty = REPLACEMENTS[name].format(arguments=arguments)
        elif re.search("_(acquire|release)$", name):
            faulty = re.sub(r"_(acquire|release)\($", "_relaxed(", match[0]) + arguments + ")"
        else:
            sys.exit(f"{file}: say in REPLACEMENTS how to weaken {name}")
        action = "weaken" if "machine." in faulty and name != "sync_all" else "drop"
        faults.append(Fault(file, match.start(), end, faulty, f"{action} {name}"))
        # A flag is a release whatever it announces, on the switch and on the CPU, which alone
        # takes barriers for want of flagged payloads, and stages whole rows.
        function = text[text.rfind("SYMMEM_INLINE", 0, match.start()) : match.start()]
        is_for_cpu = "kFlagsPayloads" in function[-300:] or " normalize_staged_rows(" in function
        if name == "barrier" and not (arguments or is_for_cpu or "_switch(" in function):
            faulty = "session.barrier(Announces::end_of_reads)"
            faults.append(Fault(file, match.start(), end, faulty, "weaken barrier"))
    for match in ANY_ORDERING.finditer(text):
        line = text[text.rfind("\n", 0, match.start()) : text.find("\n", match.start())].strip()
        is_known = any(match.end() == found.end() for found in ORDERING.finditer(text))
        if not (is_known or line.startswith("//") or any(part in line for part in NOT_ORDERINGS)):
            sys.exit(f"{file}: ORDERING does not match this ordering: {line}")
    return faults


def find_faults() -> list[Fault]:
    faults = []
    for file, text in SOURCES.items():
        if file.name not in PRIMITIVES:
            faults += find_orderings(file, text)
    for name, action, expression, faulty in MISTAKES:
        (file,) = (file for file in SOURCES if f"/{file}".endswith(f"/{name}"))
        start = SOURCES[file].find(expression)
        if start < 0:
            sys.exit(f"{file} no longer has `{expression}`; update MISTAKES")
        faults.append(Fault(file, start, start + len(expression), faulty, action))
    return faults


def plant(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # An old copy would hide its source.
    faults = list(enumerate(find_faults()))
    for file, text in SOURCES.items():
        # Each expression stays, between two insertions, so faults can nest: the wider is outside.
        insertions = []
        for number, fault in faults:
            if fault.file != file:
                continue
            faulty = " ".join(fault.faulty.split())
            switch = f"(::symmem::sim::is_planted({number}) ? ({faulty}) : ("
            insertions += [(fault.start, -fault.end, number, switch), (fault.end, 0, number, "))")]
        for position, _, _, inserted in sorted(insertions, reverse=True):
            text = text[:position] + inserted + text[position:]
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(f'#include "simulator/planted.hpp"\n#line 1\n{text}')


def simulate(simulator: Path, *arguments: int) -> subprocess.CompletedProcess[str]:
    command = [str(simulator), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def try_fault(simulator: Path, number: int) -> str:
    run = simulate(simulator, 0, MOST_SCHEDULES, number)
    failure = re.match(r"seed (\d+): [^:\n]*", run.stdout)
    if failure is None:
        verdicts = {0: "NOT CAUGHT", 3: "NEVER REACHED"}
        return verdicts.get(run.returncode, f"NO VERDICT, status {run.returncode}. {run.stderr}")
    seed = int(failure[1])
    if simulate(simulator, seed, 1).returncode != 0:
        return f"SEED {seed} FAILS WITHOUT THE FAULT"
    if simulate(simulator, seed, 1, number).stdout != run.stdout:
        return f"SEED {seed} DOES NOT REPLAY"
    return f"caught by {failure[0]}"


def hunt(simulator: Path) -> None:
    faults = find_faults()
    caught = 0
    for number, fault in enumerate(faults):
        verdict = try_fault(simulator, number)
        caught += verdict.startswith("caught")
        print(f"{number:3} {fault}: {verdict}", flush=True)
    print(f"{caught} of {len(faults)} planted faults were caught")
    sys.exit(0 if caught == len(faults) else 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("plant", "hunt"))
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    (plant if arguments.command == "plant" else hunt)(arguments.path)


if __name__ == "__main__":
    main()
