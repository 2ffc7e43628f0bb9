#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "selftest/guarded.hpp"
#include "selftest/placement.hpp"
#include "selftest/rank_context.hpp"
#include "selftest/reference.hpp"

namespace symmem::selftest {

inline constexpr std::array kForcedAlgorithms = {Algorithm::packet, Algorithm::one_shot,
                                                 Algorithm::two_shot, Algorithm::staged};

/// The size up to which the packet algorithm can be forced in any group.
inline constexpr std::size_t kPacketBytes = std::size_t{64} << 10;

/// Whether the algorithm can work on such memory.
bool accepts(Algorithm algorithm, Placement placement) noexcept;

struct AllReduceCase {
  DataType type = DataType::float32;
  ReduceOp op = ReduceOp::sum;
  std::size_t count = 1000;
  Algorithm algorithm = Algorithm::automatic;
  Placement placement = Placement::symmetric;
  /// Elements past an aligned address, below 32. Ordinary memory may differ between ranks, so there
  /// each rank multiplies the shift by a number of its own.
  std::size_t input_shift = 0;
  std::size_t output_shift = 0;
  Values values = Values::ordinary;
  int max_blocks = 0;
};

std::string describe(const AllReduceCase& call);

/// The memory on which one rank runs all-reduce cases, one at a time, and checks them. All ranks
/// must load equally often: that is how they agree on the seed.
class AllReduceRunner {
 public:
  /// Collective. `capacity` is the most bytes that a case may have.
  AllReduceRunner(RankContext& context, std::size_t capacity);

  /// Writes fresh input, and poisons the output.
  void load(const AllReduceCase& call);
  /// Makes the call with `options` and the case's algorithm and block limit.
  Algorithm enqueue(const AllReduceCase& call, Options options) const;
  Algorithm enqueue(const AllReduceCase& call) const { return enqueue(call, context_->options()); }
  /// Synchronises; then checks the output, the input and the guards of the case loaded last.
  [[nodiscard]] Verdict check_result() const;
  /// Checks that everything is still as load() left it. Works after the group has failed.
  [[nodiscard]] Verdict check_untouched() const;

  /// load(), enqueue() and check_result(); also checks which algorithm the call said it used.
  [[nodiscard]] Verdict run(const AllReduceCase& call, const Options& options);
  [[nodiscard]] Verdict run(const AllReduceCase& call) { return run(call, context_->options()); }

 private:
  [[nodiscard]] Guarded input(const AllReduceCase& call) const;
  [[nodiscard]] Guarded output(const AllReduceCase& call) const;
  [[nodiscard]] Guarded place(const AllReduceCase& call, bool is_symmetric, std::size_t region,
                              std::size_t shift) const;
  [[nodiscard]] Verdict check(std::span<const std::byte> output_pattern) const;

  RankContext* context_;
  /// For the input, then for the output.
  std::array<std::span<std::byte>, 2> ordinary_;
  std::array<Buffer<std::byte>, 2> symmetric_;

  std::uint64_t seed_ = 0;
  AllReduceCase loaded_;
  std::vector<std::byte> input_pattern_;
  std::vector<std::byte> result_pattern_;
};

}  // namespace symmem::selftest
