#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <symmem/collectives.hpp>

namespace symmem::cli {

struct Operands {
  ConstArrayRef input;
  ArrayRef output;
  ReduceOp reduce_op;
  Options options;
};

/// How many equal parts an operand has.
enum class Parts : std::uint8_t { one, one_per_rank };

/// What the root does that the other ranks do not.
enum class Root : std::uint8_t { nothing, sends, receives };
inline constexpr int kRootRank = 0;

/// Which part of whose input a part of the output must equal.
struct Origin {
  /// No rank stands for the reduction over all of them.
  std::optional<int> rank = std::nullopt;
  int part = 0;
};

/// What `bench` needs to know to size, time and check a collective.
struct Operation {
  std::string_view name;
  /// Returns the algorithm that ran, if the operation has several.
  std::optional<Algorithm> (*call)(const Group& group, const Operands& operands);
  /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
  double (*bus_factor)(int ranks);
  Parts input = Parts::one;
  Parts output = Parts::one;
  Root root = Root::nothing;
  /// For that part of that rank's output; null for an operation without data.
  Origin (*origin)(int rank, int ranks, int part) = nullptr;

  [[nodiscard]] bool moves_data() const { return origin != nullptr; }
  [[nodiscard]] bool reduces() const { return moves_data() && !origin(0, 1, 0).rank; }
  /// A broadcast takes a single operand.
  [[nodiscard]] bool is_always_in_place() const { return root == Root::sends && input == output; }
};

/// Ignores letter case, blanks, '-' and '_'. Throws invalid_argument for an unknown name.
const Operation& find_operation(std::string_view name);

/// "all_reduce, all_gather, ...".
std::string operation_names();

}  // namespace symmem::cli
