#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "operations/all_reduce/plan.hpp"
#include "operations/all_to_all_v/plan.hpp"
#include "operations/protocols.hpp"
#include "operations/rms_norm/plan.hpp"
#include "operations/routed/plan.hpp"
#include "simulator/script.hpp"

namespace symmem::sim {

using detail::kEveryRank;
using detail::kLinePair;
using detail::Plan;
using detail::Splits;
namespace protocols = detail::protocols;

using Table = std::vector<std::int64_t>;

/// Small whole numbers, so that sums are exact in any order.
using Values = std::vector<float>;

template <class T>
Contents contents(std::byte* at, const std::vector<T>& values) {
  const auto* bytes = reinterpret_cast<const std::byte*>(values.data());
  return {at, {bytes, bytes + values.size() * sizeof(T)}};
}

/// Describes operations as the host API does, and works out their results with plain loops.
class Writer {
 public:
  Writer(const Shape& shape, Random& random);

  Step any_step();

 private:
  /// Pieces are whole lines, and the planner gives a block many. It is shown sizes this many times
  /// too large, so that a few lines take several blocks.
  static constexpr std::size_t kScale = 64;
  static constexpr int kBuffers = 8;

  static constexpr int kLineFloats = kLinePair / sizeof(float);
  /// More rows than any step has.
  static constexpr std::int64_t kRoom = 500;

  // Each is in families/.
#define SYMMEM_ROW(family, ...) Step family();
  SYMMEM_OPERATIONS(SYMMEM_ROW)
#undef SYMMEM_ROW
  Step experts_by_splits();
  Step experts_in_one_launch();
  Step letters();
  Step envelopes();
  detail::Posting posting(bool is_send, std::byte* data, std::size_t count, int peer, int tag);
  Step burst();
  Step overtaking();
  Step requests();
  Step expiry();
  Step gather_late();
  Step multicast_probe();
  Step mismatch();

  std::size_t count_for(Algorithm algorithm, int lines);
  static void append_row(Values& to, const Values& from, std::size_t row, std::size_t columns);
  Values values(std::size_t count);
  std::vector<Values> values_by_rank(std::size_t count);
  static Values sum(const std::vector<Values>& by_rank);
  Algorithm algorithm(std::initializer_list<Algorithm> choices, bool has_multicast_form);
  /// After algorithm(): the one that a direct plan falls back on.
  Algorithm choose_common();
  /// Sets the options for a rank. In a mixed step it may be one that plans otherwise.
  Algorithm own_algorithm(Algorithm chosen, std::size_t count);
  detail::Plan plan_moves(bool symmetric_input);

  /// A scaled geometry whose staging area holds so many lines for each block.
  [[nodiscard]] detail::Geometry scaled(std::size_t staged_lines) const;
  static detail::Plan unscaled(detail::Plan plan);
  /// The plan of a call among all, often with the protocol that has no loops, if there is one.
  [[nodiscard]] detail::Plan unrolled(detail::Plan plan, std::size_t bytes, bool is_shared);
  /// The plan, with a two-shot for its packets, which the planner keeps for larger sizes.
  [[nodiscard]] detail::Plan in_two_shots(detail::Plan plan, std::size_t bytes) const;

  /// The offset of one of a rank's operands. Steps take them in different orders.
  [[nodiscard]] std::size_t buffer(int number) const;
  /// The same for one that need not lie at one offset on all ranks.
  [[nodiscard]] std::size_t buffer(int number, int rank) const;
  [[nodiscard]] detail::Location location(int rank, std::size_t offset) const;
  /// The offset of a part of the window that no other step uses.
  std::size_t fresh_window(std::size_t bytes);
  /// Adds a launch to the rank's turn, with its operands at those offsets.
  Launch& launch(Step& step, int rank, const detail::Plan& plan, std::size_t input = 0,
                 std::size_t output = 0, std::size_t bytes = 0, detail::SignatureFields own = {});

  const Shape& shape_;
  Random& random_;
  const int ranks_;
  detail::Geometry geometry_;
  Options options_;
  int first_buffer_ = 0;
  /// Whether ranks differ in their offsets, and in their plans.
  bool is_uneven_ = false;
  bool is_mixed_ = false;
  Algorithm common_ = Algorithm::staged;
  std::size_t window_end_ = kWindowAt;
  /// Tells the two sides of a mismatch apart.
  std::uint64_t variant_ = 0;
};

}  // namespace symmem::sim
