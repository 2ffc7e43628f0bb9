#include "cli/bench/workload.hpp"

#include <algorithm>
#include <vector>

namespace symmem::cli {
namespace {

/// A part repeats after this many elements, so that the scalar reference is cheap at any size. It
/// is prime, so that a chunk which lands in the wrong place still shows.
constexpr std::size_t kPatternElements = 32749;
constexpr std::byte kPoison{0xA5};

template <class Visit>
void for_each_repeat(std::span<std::byte> part, std::size_t period, const Visit& visit) {
  for (std::size_t at = 0; at < part.size(); at += period) {
    visit(part.data() + at, std::min(period, part.size() - at));
  }
}

}  // namespace

Workload::Workload(const BenchRequest& request, const selftest::RankContext& context,
                   std::size_t bytes, std::byte* input, std::byte* output, selftest::Values values)
    : request_(request), context_(context), values_(values) {
  const std::size_t input_parts = count(request.operation->input);
  const std::size_t output_parts = count(request.operation->output);
  const std::size_t most_parts = std::max(input_parts, output_parts);
  part_bytes_ = bytes / size_of(request.type) / most_parts * size_of(request.type);

  // Only the root of a gather is in place, and the others' inputs must lie where its does.
  const int own_part =
      request.operation->root == Root::receives ? kRootRank : context.group().rank();
  const auto place = [&](std::byte* memory, std::size_t parts) {
    const bool is_nested = request.in_place && parts < most_parts;
    const std::size_t first_part = is_nested ? own_part : 0;
    return std::span(memory + first_part * part_bytes_, parts * part_bytes_);
  };
  input_ = place(input, input_parts);
  output_ = place(output, output_parts);
}

std::size_t Workload::bytes() const {
  return std::max(input_.size(), output_.size());
}

std::span<std::byte> Workload::input() const {
  return is_left_to_root(Root::sends) ? std::span<std::byte>() : input_;
}

Operands Workload::operands() const {
  const DataType type = request_.type;
  Options options = context_.options();
  options.algorithm = request_.algorithm;
  options.max_blocks = request_.max_blocks;
  return {{input_.data(), input_.size() / size_of(type), type},
          {output_.data(), output_.size() / size_of(type), type},
          request_.reduce_op,
          options};
}

void Workload::prepare() const {
  context_.fill(output_.data(), output_.size(), kPoison);
  for (int part = 0; part < count(request_.operation->input); ++part) {
    const auto pattern = selftest::generate(pattern_of(part), context_.group().rank());
    for_each_repeat(part_of(input_, part), pattern.size(), [&](std::byte* at, std::size_t size) {
      context_.upload(at, {pattern.data(), size});
    });
  }
}

std::size_t Workload::check(const HostGroup& host_group, const std::function<void()>& call) const {
  prepare();
  // No kernel may wait for a rank whose copies could be waiting for that kernel.
  host_group.barrier();
  call();
  context_.synchronize();
  return count_wrong();
}

std::size_t Workload::count_wrong() const {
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
    for_each_repeat(part_of(output_, part), expected.size(), [&](std::byte* at, std::size_t size) {
      wrong += selftest::count_differences(context_.download(at, size), {expected.data(), size},
                                           size_of(request_.type));
    });
  }
  return wrong;
}

bool Workload::is_left_to_root(Root task) const {
  return request_.operation->root == task && context_.group().rank() != kRootRank;
}

int Workload::count(Parts parts) const {
  return parts == Parts::one ? 1 : context_.group().size();
}

std::span<std::byte> Workload::part_of(std::span<std::byte> operand, int part) const {
  return operand.subspan(part * part_bytes_, part_bytes_);
}

selftest::Inputs Workload::pattern_of(int part) const {
  return {.type = request_.type,
          .count = std::min(part_bytes_ / size_of(request_.type), kPatternElements),
          .seed = bytes() + part,
          .values = values_};
}

}  // namespace symmem::cli
