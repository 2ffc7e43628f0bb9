#pragma once

#include "selftest/family.hpp"

// The collectives in which every rank's shard has one shape, and one model of what they all do.
namespace symmem::selftest {

struct RoutedArguments {
  const Group& group;
  MatrixRef input;
  MatrixRef output;
  int root;
  ReduceOp op;
  const Options& options;
};

struct RoutedOperation {
  const char* name;
  Algorithm (*call)(const RoutedArguments&);
  /// Whether it takes arrays: matrices of one row.
  bool is_flat = true;
  /// How the input is cut into a shard for each receiver, and the output for each sender.
  std::optional<Axis> input_axis = std::nullopt;
  std::optional<Axis> output_axis = std::nullopt;
  bool reduces = false;
  Root root = Root::none;
  bool has_copy_engine_form = false;
  bool has_multicast_form = false;
  /// Whether its input is also its output.
  bool has_one_operand = false;
};

std::span<const RoutedOperation> routed_operations();

struct RoutedCase {
  const RoutedOperation* operation = nullptr;
  Algorithm algorithm = Algorithm::automatic;
  Placement placement = Placement::symmetric;
  DataType type = DataType::float32;
  ReduceOp op = ReduceOp::sum;
  /// Of one shard.
  std::size_t rows = 1;
  std::size_t columns = 0;
  /// Taken modulo the number of ranks.
  std::size_t root = 0;
  /// Elements between rows, and past an aligned address. The output gets other amounts.
  std::size_t padding = 0;
  std::size_t shift = 0;
  int max_blocks = 0;
};

/// Whether the operation can run that way on such memory, if the size suits the algorithm.
bool accepts(const RoutedOperation& operation, Algorithm algorithm, Placement placement) noexcept;

TestCase case_of(const RoutedCase& call);

Section tile_cases(const Setting& setting);
Section uneven_cases(const Setting& setting);

}  // namespace symmem::selftest
