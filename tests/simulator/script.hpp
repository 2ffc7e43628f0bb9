#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "protocol/call.hpp"
#include "simulator/arena.hpp"
#include "simulator/random.hpp"

namespace symmem::sim {

/// The job that a schedule runs on.
struct Shape {
  bool on_gpu;
  int ranks;
  int most_blocks;
  /// Of a block.
  int threads;
  /// The calls that the lane has behind it.
  std::uint64_t finished_calls;
  /// Whether sums travel as those of floats do.
  bool marks_sums = true;
  /// Whether the GPUs are separate ones.
  bool has_links = false;
  /// If not, an atomic operation on a peer's memory fails the schedule.
  bool has_native_atomics = true;
  /// If so, a kernel of messages can have all stripes and still leave room for others beside it.
  bool has_one_stripe = false;
};

/// A lane so small that a few lines go round it.
detail::LaneLayout layout_for(const Shape& shape);

/// One of the library's protocols, or a kernel as a user would write it with a window: each block
/// fills its part of this rank's, announces that in the way named, and reads the previous rank's.
enum class Kernel : std::uint8_t {
  protocol,
  signal,
  window_barrier,
  epoch_barrier,
  set_word,
  add_to_word,
  /// All blocks signal through one slot, and announce nothing.
  share_slot,
  /// Waits for signals that nobody sends.
  expire,
  /// Gathers through the staging area, in a call whose count of barriers is about to wrap.
  gather_late,
  /// Passes the messages of a MessageWork through the host's rings.
  frames,
  /// Each block is a whole kernel of move_messages: the first has the call's work, and the others
  /// wait for `awaited_request`.
  several,
};

using Addresses = std::array<std::byte*, kMostRanks>;

Addresses on_all_ranks(std::size_t offset);

struct Launch {
  Kernel kernel;
  const detail::Protocol* protocol;
  int blocks;
  detail::Call call;
  Addresses inputs;
  Addresses outputs;
  std::uint64_t awaited_request;
};

struct Contents {
  std::byte* at;
  std::vector<std::byte> bytes;
};

/// One rank's side of an operation. Its caller writes the operands, runs the launches, compares the
/// results, and overwrites the operands at once.
struct Turn {
  std::vector<Contents> operands;
  std::vector<Launch> launches;
  std::vector<Contents> results;
};

struct Step {
  const char* name;
  std::array<Turn, kMostRanks> turns = {};
  bool must_fail = false;
};

/// Random operations, to be run back to back.
std::vector<Step> write_script(const Shape& shape, Random& random);

struct Place;

/// Runs one thread's part of a launch; false if it failed.
bool run_kernel(bool on_gpu, const Launch& launch, const Place& place);

}  // namespace symmem::sim
