#include "cli/bench/shard_workload.hpp"

#include <algorithm>
#include <vector>

namespace symmem::cli {
namespace {

/// A part repeats after this many elements, so that the scalar reference is cheap at any size. It
/// is prime, so that a chunk which lands in the wrong place still shows.
constexpr std::size_t kPatternElements = 32749;

}  // namespace

ShardWorkload::ShardWorkload(const Trial& trial)
    : Workload(trial), request_(trial.request), context_(trial.context) {
  const BenchRequest& request = trial.request;
  const DataType type = request.type;
  const std::size_t input_parts = count(request.operation->input);
  const std::size_t output_parts = count(request.operation->output);
  const std::size_t most_parts = std::max(input_parts, output_parts);
  part_bytes_ = trial.bytes / size_of(type) / most_parts * size_of(type);

  // Only the root of a gather is in place, and the others' inputs must lie where its does.
  const int own_part =
      request.operation->root == Root::receives ? kRootRank : context_.group().rank();
  const auto place = [&](std::byte* memory, std::size_t parts) {
    const bool is_nested = request.in_place && parts < most_parts;
    const std::size_t first_part = is_nested ? own_part : 0;
    return std::span(memory + first_part * part_bytes_, parts * part_bytes_);
  };
  input_ = place(trial.input, input_parts);
  output_ = place(trial.output, output_parts);
  operands_ = {{input_.data(), input_.size() / size_of(type), type},
               {output_.data(), output_.size() / size_of(type), type},
               request.reduce_op,
               trial.options()};
}

std::size_t ShardWorkload::bytes() const {
  return std::max(input_.size(), output_.size());
}

std::span<std::byte> ShardWorkload::input() const {
  return is_left_to_root(Root::sends) ? std::span<std::byte>() : input_;
}

void ShardWorkload::prepare() const {
  context_.fill(output_.data(), output_.size(), kPoison);
  for (int part = 0; part < count(request_.operation->input); ++part) {
    upload_repeated(selftest::generate(pattern_of(part), context_.group().rank()),
                    part_of(input_, part));
  }
}

std::size_t ShardWorkload::count_wrong() const {
  if (is_left_to_root(Root::receives)) return 0;
  const Group& group = context_.group();
  const Operation& operation = *request_.operation;
  const selftest::Inputs inputs = pattern_of(operation.input == Parts::one ? 0 : group.rank());
  std::size_t wrong = 0;
  for (int part = 0; part < count(operation.output); ++part) {
    const std::vector<std::byte> expected =
        operation.reduces
            ? selftest::expected_reduction(inputs, group.hosts(), request_.reduce_op)
            : selftest::generate(inputs, operation.sender(group.rank(), group.size(), part));
    const auto actual = context_.download(part_of(output_, part).data(), part_bytes_);
    for (std::size_t at = 0; at < actual.size(); at += expected.size()) {
      const std::size_t size = std::min(expected.size(), actual.size() - at);
      wrong += count_differences({&actual[at], size}, {expected.data(), size});
    }
  }
  return wrong;
}

bool ShardWorkload::is_left_to_root(Root task) const {
  return request_.operation->root == task && context_.group().rank() != kRootRank;
}

int ShardWorkload::count(Parts parts) const {
  return parts == Parts::one ? 1 : context_.group().size();
}

std::span<std::byte> ShardWorkload::part_of(std::span<std::byte> operand, int part) const {
  return operand.subspan(part * part_bytes_, part_bytes_);
}

selftest::Inputs ShardWorkload::pattern_of(int part) const {
  return {.type = request_.type,
          .count = std::min(part_bytes_ / size_of(request_.type), kPatternElements),
          .seed = bytes() + part,
          .values = trial().values};
}

}  // namespace symmem::cli
