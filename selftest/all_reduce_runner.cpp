#include "selftest/all_reduce_runner.hpp"

#include <algorithm>

#include "support/errors.hpp"

namespace symmem::selftest {
namespace {

constexpr std::size_t kShifts = 32;

/// Longer inputs repeat, so that the reference costs little at any size. The period is prime:
/// data that is misplaced by some number of vectors, packets or chunks does not match.
constexpr std::size_t kPeriod = 8191;

/// Wrong in every bit, so that no unwritten element passes by chance.
std::vector<std::byte> poison_for(std::vector<std::byte> result) {
  for (std::byte& byte : result) byte = ~byte;
  return result;
}

}  // namespace

bool accepts(Algorithm algorithm, Placement placement) noexcept {
  if (algorithm == Algorithm::one_shot) return has_symmetric_input(placement);
  if (algorithm == Algorithm::two_shot) {
    return has_symmetric_input(placement) && has_symmetric_output(placement);
  }
  return true;
}

std::string describe(const AllReduceCase& call) {
  std::string text =
      detail::concat(to_string(call.op), " of ", call.count, " ", to_string(call.type), ", ",
                     to_string(call.algorithm), ", ", name_of(call.placement));
  if (call.input_shift != 0 || call.output_shift != 0) {
    text += detail::concat(", shifted by ", call.input_shift, " and ", call.output_shift);
  }
  if (call.values == Values::special) text += ", special values";
  if (call.max_blocks != 0) text += detail::concat(", at most ", call.max_blocks, " blocks");
  return text;
}

AllReduceRunner::AllReduceRunner(RankContext& context, std::size_t capacity) : context_(&context) {
  const std::size_t bytes = capacity + 2 * Guarded::kGuardBytes + kShifts * 16;
  for (auto& region : ordinary_) region = context.allocate(bytes);
  for (auto& buffer : symmetric_) {
    buffer = context.group().allocate<std::byte>(bytes, context.stream());
    context.group().rendezvous(buffer, context.options());
  }
  context.meet_on_host();
}

Guarded AllReduceRunner::place(const AllReduceCase& call, bool is_symmetric, std::size_t region,
                               std::size_t shift) const {
  const std::size_t element = size_of(call.type);
  if (is_symmetric) {
    const Buffer<std::byte>& buffer = symmetric_[region];
    return {*context_, {buffer.data(), buffer.size()}, shift * element, call.count * element};
  }
  const std::size_t own_shift = shift * (context_->group().rank() + 1) % kShifts;
  return {*context_, ordinary_[region], own_shift * element, call.count * element};
}

Guarded AllReduceRunner::input(const AllReduceCase& call) const {
  return place(call, has_symmetric_input(call.placement), 0, call.input_shift);
}

Guarded AllReduceRunner::output(const AllReduceCase& call) const {
  if (is_in_place(call.placement)) return input(call);
  return place(call, has_symmetric_output(call.placement), 1, call.output_shift);
}

void AllReduceRunner::load(const AllReduceCase& call) {
  const Inputs inputs = {call.type, std::min(call.count, kPeriod), ++seed_, call.values};
  loaded_ = call;
  input_pattern_ = generate(inputs, context_->group().rank());
  result_pattern_ = expected_reduction(inputs, context_->group().hosts(), call.op);
  input(call).write(input_pattern_);
  if (!is_in_place(call.placement)) output(call).write(poison_for(result_pattern_));
}

Algorithm AllReduceRunner::enqueue(const AllReduceCase& call, Options options) const {
  options.algorithm = call.algorithm;
  options.max_blocks = call.max_blocks;
  return all_reduce(context_->group(), {input(call).data(), call.count, call.type},
                    {output(call).data(), call.count, call.type}, call.op, options);
}

Verdict AllReduceRunner::check(std::span<const std::byte> output_pattern) const {
  const std::size_t element = size_of(loaded_.type);
  if (const Verdict wrong = output(loaded_).check(output_pattern, element); !wrong.empty()) {
    return "output: " + wrong;
  }
  if (is_in_place(loaded_.placement)) return {};
  const Verdict wrong = input(loaded_).check(input_pattern_, element);
  return wrong.empty() ? wrong : "input: " + wrong;
}

Verdict AllReduceRunner::check_result() const {
  context_->synchronize();
  return check(result_pattern_);
}

Verdict AllReduceRunner::check_untouched() const {
  return check(is_in_place(loaded_.placement) ? input_pattern_ : poison_for(result_pattern_));
}

Verdict AllReduceRunner::run(const AllReduceCase& call, const Options& options) {
  load(call);
  const Algorithm used = enqueue(call, options);
  if (Verdict wrong = check_result(); !wrong.empty()) return wrong;
  const bool plausible = spans_hosts(context_->group()) ? used == Algorithm::staged
                         : call.algorithm == Algorithm::automatic
                             ? used != Algorithm::automatic && accepts(used, call.placement)
                             : used == call.algorithm;
  return plausible ? Verdict() : detail::concat("it claims to have used ", to_string(used));
}

}  // namespace symmem::selftest
