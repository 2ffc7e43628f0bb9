#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "selftest/placement.hpp"
#include "selftest/rank_context.hpp"
#include "selftest/reference.hpp"

// One rank's side of one case, as data: its operands, what they hold before and after, and the
// call.
namespace symmem::selftest {

/// What was wrong with a case; empty if it was right.
using Verdict = std::string;

/// Names the first element that differs, with both values, and counts the others.
Verdict compare(std::span<const std::byte> actual, std::span<const std::byte> expected,
                std::size_t element_size);

/// An endless array that repeats, so that the reference costs little at any size.
struct Pattern {
  /// `count` elements from `first` on.
  [[nodiscard]] std::vector<std::byte> elements(std::size_t first, std::size_t count) const;

  std::vector<std::byte> period;
  DataType type;
};

/// An array of a case, between guard bytes. What is neither given nor expected holds a filler, and
/// must keep it.
struct Operand {
  /// Sets elements from `first` on, which the call must leave alone unless they are expected too.
  void give(std::size_t first, std::span<const std::byte> elements);
  void expect(std::size_t first, std::span<const std::byte> elements);
  /// The same for all elements.
  void give(const Pattern& pattern) { give(0, pattern.elements(0, array().count)); }
  void expect(const Pattern& pattern) { expect(0, pattern.elements(0, array().count)); }

  [[nodiscard]] ArrayRef array() const { return array(0, before.size() / size_of(type)); }
  [[nodiscard]] ArrayRef array(std::size_t first, std::size_t count) const {
    return {data + first * size_of(type), count, type};
  }

  const char* name;
  DataType type;
  std::byte* data;
  std::vector<std::byte> before;
  std::vector<std::byte> after;
  /// Set if it is symmetric.
  std::optional<Window<std::byte>> window = std::nullopt;
  bool is_given = false;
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

/// What operands are carved from. Symmetric ones take the two windows in turn.
struct Regions {
  std::array<Window<std::byte>, 2> symmetric;
  std::span<std::byte> ordinary;
};

class CaseData {
 public:
  /// All ranks pass the same seed.
  CaseData(const RankContext& context, const Regions& regions, std::uint64_t seed,
           Arrangement arrangement)
      : context_(&context), regions_(&regions), seed_(seed), arrangement_(arrangement) {}
  /// Calls refer to the operands, which a move leaves where they are.
  CaseData(CaseData&&) noexcept = default;

  [[nodiscard]] const Group& group() const noexcept { return context_->group(); }
  [[nodiscard]] int rank() const noexcept { return group().rank(); }
  [[nodiscard]] int ranks() const noexcept { return group().size(); }
  [[nodiscard]] std::uint64_t seed() const noexcept { return seed_; }

  /// It starts `shift` scalars past an aligned address; unless ranks lie alike, a multiple of
  /// that which differs by rank. Operands added in the same order and sizes have the same
  /// addresses.
  Operand& add(const char* name, Memory memory, DataType type, std::size_t count,
               std::size_t shift = 0);
  /// A new operand of rows that are `padding` elements apart.
  OperandTile add_matrix(const char* name, Memory memory, DataType type, std::size_t rows,
                         std::size_t columns, std::size_t padding = 0, std::size_t shift = 0);

  /// What `source` contributes. Numbers from ranks() on are nobody's, for other operands.
  [[nodiscard]] Pattern pattern(DataType type, int source, Values values = Values::ordinary) const;
  /// The reduction of all ranks' patterns.
  [[nodiscard]] Pattern reduction(DataType type, ReduceOp op, Values values) const;

  /// Writes every operand's `before` and its guards.
  void load() const;
  std::optional<Algorithm> enqueue() const { return call(options); }
  /// Waits for the stream, and compares every operand and its guards with what the call must leave,
  /// or with what load() left. Both work after the group has failed.
  [[nodiscard]] Verdict check();
  [[nodiscard]] Verdict check_untouched() { return check_operands(&Operand::before); }

  /// Returns the algorithm that ran, if the operation reports one.
  std::function<std::optional<Algorithm>(const Options&)> call;
  Options options;
  /// For results that have a tolerance.
  std::function<Verdict()> judge;
  /// If set, the algorithms that the library may choose.
  std::function<bool(Algorithm)> accepts;
  /// Whether the call must go through the switch when asked to, if the memory has multicast.
  bool suits_switch = false;
  /// Whether it may do so unasked.
  bool only_copies = false;
  /// Of patterns. Prime: data that is misplaced by some vectors, rows or chunks does not match.
  std::size_t period = 1021;

 private:
  [[nodiscard]] Verdict check_operands(std::vector<std::byte> Operand::*wanted);

  const RankContext* context_;
  const Regions* regions_;
  std::uint64_t seed_;
  Arrangement arrangement_;
  /// Bytes of each window, and of ordinary memory.
  std::array<std::size_t, 3> used_ = {};
  std::size_t symmetric_operands_ = 0;
  std::deque<Operand> operands_;
};

template <class T>
std::span<const std::byte> bytes_of(const std::vector<T>& elements) {
  return std::as_bytes(std::span(elements));
}

}  // namespace symmem::selftest
