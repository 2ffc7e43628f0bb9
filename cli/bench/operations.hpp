#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <symmem/collectives.hpp>
#include <symmem/device/operations.hpp>

#include "cli/bench/workload.hpp"
#include "selftest/placement.hpp"

namespace symmem::cli {

struct Operands {
  ConstArrayRef input;
  ArrayRef output;
  ReduceOp reduce_op;
  Options options;
};

/// How many equal parts an operand has.
enum class Parts : std::uint8_t { one, one_per_rank };

using selftest::Root;
inline constexpr int kRootRank = 0;

/// What `bench` needs to know to size, time and check a collective.
struct Operation {
  std::string_view name;
  Ran (*call)(const Group& group, const Operands& operands) = nullptr;
  /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
  double (*bus_factor)(int ranks) = [](int) { return 1.0; };
  /// Of an input with a part per rank, each rank gets its own.
  Parts input = Parts::one;
  Parts output = Parts::one;
  Root root = Root::none;
  bool reduces = false;
  /// If it only moves data: whose input that part of that rank's output comes from.
  int (*sender)(int rank, int ranks, int part) = nullptr;
  /// For an operation on tokens of `--hidden` floats, in place of `call` and the parts. Its trials
  /// have whole tokens.
  std::unique_ptr<Workload> (*token_workload)(const Trial& trial) = nullptr;
  /// Where a sweep ends, unless it is told.
  std::size_t last_size = std::size_t{64} << 20;

  [[nodiscard]] bool takes_tokens() const { return token_workload != nullptr; }
  [[nodiscard]] bool moves_data() const { return reduces || takes_tokens() || sender != nullptr; }
  /// A broadcast takes a single operand.
  [[nodiscard]] bool is_always_in_place() const { return root == Root::sends && input == output; }
};

template <class T>
std::unique_ptr<Workload> make_workload(const Trial& trial) {
  return std::make_unique<T>(trial);
}

inline double all_but_own_part(int ranks) {
  return (ranks - 1.0) / ranks;
}

using Operations = std::vector<Operation>;

/// Defined by src/operations/FAMILY/benchmark.cpp; null for a family without that file.
#define SYMMEM_DECLARE_FAMILY(family, ...) [[gnu::weak]] Operations benchmarks_of_##family();
SYMMEM_OPERATIONS(SYMMEM_DECLARE_FAMILY)
#undef SYMMEM_DECLARE_FAMILY

const Operations& all_operations();

/// Ignores letter case, blanks, '-' and '_'. Throws invalid_argument for an unknown name.
const Operation& find_operation(std::string_view name);

/// "barrier, all_reduce, ...".
std::string operation_names();

}  // namespace symmem::cli
