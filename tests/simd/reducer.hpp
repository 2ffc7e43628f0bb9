#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <vector>

#include "exec/cpu/simd/kernels.hpp"

namespace symmem::detail::simd {

using Bytes = std::vector<std::byte>;

/// A copy of some bytes at a chosen distance from a cache line's start, with guard bytes around it.
class GuardedBytes {
 public:
  GuardedBytes(const Bytes& content, std::size_t misalignment);

  [[nodiscard]] std::byte* data() { return storage_.data() + start_; }
  /// Whether the content is `expected`, and the guards are intact.
  [[nodiscard]] testing::AssertionResult holds(const Bytes& expected) const;

 private:
  Bytes storage_;
  std::size_t start_;
};

/// How one call's buffers are laid out.
struct Layout {
  std::size_t destinations = 1;
  /// In elements: the first buffer's distance from a line's start, and what each next one adds.
  std::size_t misalignment = 0;
  std::size_t skew = 0;
  /// The last sources serve as destinations, as far as they go.
  bool in_place = false;
  Stores stores = Stores::cached;
};

/// One operator on one type at one level.
struct Reducer {
  const Kernels* level;
  DataType type;
  ReduceOp op;

  [[nodiscard]] ReduceFunction function() const;
  /// Whether every destination gets `expected`, and no other byte changes.
  [[nodiscard]] testing::AssertionResult gives(const Bytes& expected,
                                               const std::vector<Bytes>& inputs,
                                               const Layout& layout = {}) const;
  [[nodiscard]] testing::AssertionResult matches_reference(const std::vector<Bytes>& inputs,
                                                           const Layout& layout = {}) const;
};

/// Every operator that is defined, on every type.
std::vector<Reducer> reducers_of(const Kernels* level);

/// Seeded inputs, special values among them.
std::vector<Bytes> make_inputs(DataType type, std::size_t count, std::size_t sources);

/// A suite that runs once for each level that this CPU has.
using LevelTest = testing::TestWithParam<const Kernels*>;

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define SYMMEM_TEST_EVERY_LEVEL(Suite)                                                      \
  using Suite = LevelTest;                                                                  \
  INSTANTIATE_TEST_SUITE_P(                                                                 \
      Simd, Suite, testing::ValuesIn(supported_levels().begin(), supported_levels().end()), \
      [](const auto& level) { return std::string(level.param->name); })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace symmem::detail::simd
