#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "selftest/guarded.hpp"
#include "selftest/placement.hpp"
#include "selftest/rank_context.hpp"
#include "selftest/reference.hpp"

// One rank's side of one case, as data: its operands, what they hold before and after, and the
// call.
namespace symmem::selftest {

/// An endless array that repeats, so that the reference costs little at any size.
class Pattern {
 public:
  /// Prime: data that is misplaced by some number of vectors, rows or chunks does not match.
  static constexpr std::size_t kPeriod = 1021;

  Pattern(std::vector<std::byte> period, DataType type);

  /// `count` elements from `first` on.
  [[nodiscard]] std::vector<std::byte> elements(std::size_t first, std::size_t count) const;

 private:
  std::vector<std::byte> period_;
  std::size_t element_size_;
};

/// An array in a data. What is neither given nor expected holds a filler, and must keep it.
struct Operand {
  /// Sets elements from `first` on, which the call must leave alone unless they are expected too.
  void give(std::size_t first, std::span<const std::byte> elements);
  void expect(std::size_t first, std::span<const std::byte> elements);

  [[nodiscard]] ArrayRef array() const { return array(0, before.size() / size_of(type)); }
  [[nodiscard]] ArrayRef array(std::size_t first, std::size_t count) const {
    return {place.data() + first * size_of(type), count, type};
  }

  const char* name;
  DataType type;
  Guarded place;
  std::vector<std::byte> before;
  std::vector<std::byte> after;
  /// Whether CaseData::judge decides on it. `after` then receives what the call has left.
  bool is_judged = false;
};

/// A matrix within an Operand.
struct OperandTile {
  [[nodiscard]] OperandTile part(std::size_t row, std::size_t column, std::size_t row_count,
                                 std::size_t column_count) const {
    const bool is_empty = row_count == 0 || column_count == 0;
    return {operand, is_empty ? first : first + row * stride + column, row_count, column_count,
            stride};
  }
  [[nodiscard]] MatrixRef matrix() const {
    return {operand->array(first, rows * columns == 0 ? 0 : (rows - 1) * stride + columns), rows,
            columns, stride};
  }

  /// Both take row r from element `start + r * pitch` of the pattern.
  void give(const Pattern& pattern, std::size_t start, std::size_t pitch) const;
  void expect(const Pattern& pattern, std::size_t start, std::size_t pitch) const;

  Operand* operand;
  std::size_t first;
  std::size_t rows;
  std::size_t columns;
  std::size_t stride;
};

class CaseData {
 public:
  /// Returns the algorithm that ran, if the operation reports one.
  using Call = std::function<std::optional<Algorithm>(const Options&)>;

  /// Operands are carved from the two regions. All ranks pass the same seed.
  CaseData(const RankContext& context, const Window<std::byte>& symmetric,
           std::span<std::byte> ordinary, std::uint64_t seed);
  CaseData(const CaseData&) = delete;
  CaseData& operator=(const CaseData&) = delete;
  ~CaseData() = default;

  [[nodiscard]] const Group& group() const noexcept { return context_->group(); }
  [[nodiscard]] int rank() const noexcept { return group().rank(); }
  [[nodiscard]] int ranks() const noexcept { return group().size(); }
  [[nodiscard]] std::uint64_t seed() const noexcept { return seed_; }

  /// It starts `shift` elements past an aligned address; in ordinary memory, a multiple of that
  /// which differs by rank. Operands added in the same order and sizes have the same addresses.
  Operand& add(const char* name, Memory memory, DataType type, std::size_t count,
               std::size_t shift = 0);
  /// A new operand of rows that are `padding` elements apart.
  OperandTile add_matrix(const char* name, Memory memory, DataType type, std::size_t rows,
                         std::size_t columns, std::size_t padding = 0, std::size_t shift = 0);
  /// Of a symmetric operand.
  [[nodiscard]] Window<std::byte> window_of(const Operand& operand) const;

  /// What `source` contributes. Numbers from ranks() on are nobody's, for other operands.
  [[nodiscard]] Pattern pattern(DataType type, int source, Values values = Values::ordinary) const;
  /// The reduction of all ranks' patterns.
  [[nodiscard]] Pattern reduction(DataType type, ReduceOp op, Values values) const;

  /// Writes every operand's `before` and its guards.
  void load() const;
  /// Waits for the stream, and compares every operand and its guards. Works after the group has
  /// failed.
  [[nodiscard]] Verdict check();

  Call call;
  /// For results that have a tolerance.
  std::function<Verdict()> judge;
  /// Whether the call must go through the switch when asked to, if the memory has multicast.
  bool suits_switch = false;

 private:
  const RankContext* context_;
  Window<std::byte> window_;
  std::span<std::byte> free_symmetric_;
  std::span<std::byte> free_ordinary_;
  std::uint64_t seed_;
  std::deque<Operand> operands_;
};

template <class T>
std::span<const std::byte> bytes_of(const std::vector<T>& elements) {
  return std::as_bytes(std::span(elements));
}

}  // namespace symmem::selftest
