#include "simulator/script.hpp"

#include <utility>

#include "simulator/machine.hpp"
#include "simulator/writer.hpp"

namespace symmem::sim {

using detail::kLinePair;
using detail::Plan;
using detail::Protocol;

Addresses on_all_ranks(std::size_t offset) {
  Addresses all;
  for (int rank = 0; rank < kMostRanks; ++rank) all[rank] = address(rank, offset);
  return all;
}

std::vector<Step> write_script(const Shape& shape, Random& random) {
  Writer writer(shape, random);
  std::vector<Step> steps(shape.finished_calls == 0 ? random.between(2, 4) : 5);
  for (Step& step : steps) step = writer.any_step();
  return steps;
}

detail::LaneLayout layout_for(const Shape& shape) {
  constexpr std::size_t kPayloadBytes = 320;
  const std::size_t half = shape.on_gpu
                               ? detail::PacketMailbox::half_bytes(shape.ranks, kPayloadBytes)
                               : detail::LineMailbox::half_bytes(shape.ranks, kPayloadBytes);
  detail::LaneLayout layout =
      detail::lay_out_lane(Device::host(), shape.ranks, shape.most_blocks, half, kPayloadBytes);
  layout.pipe_half_bytes = kLinePair;
  layout.staging_bytes = 16 * detail::kKiB;
  return layout;
}

Writer::Writer(const Shape& shape, Random& random)
    : shape_(shape),
      random_(random),
      ranks_(shape.ranks),
      geometry_{shape.on_gpu, shape.ranks, shape.most_blocks, layout_for(shape),
                shape.on_gpu ? detail::kMostRowParts : 1} {}

Step Writer::any_step() {
  first_buffer_ = random_.below(2);
  options_.max_blocks = random_.below(shape_.most_blocks + 1);
  // Both parts of a barrier's flag can wrap at once.
  if (shape_.finished_calls >> 32 != 0 && random_.one_in(4)) return gather_late();
  const int roll = random_.below(100);
  if (roll < 22) return all_reduce();
  if (roll < 48) return routed();
  if (roll < 64) return norm();
  if (roll < 73) return messages();
  if (roll < 83) return window();
  if (roll < 87) return splits();
  if (roll < 91) return experts();
  if (roll < 93) return gather_late();
  if (roll < 95) return mismatch();
  if (roll < 96) return expiry();
  return roll < 98 && shape_.on_gpu ? multicast_probe() : barrier();
}

Step Writer::barrier() {
  Step step{"barrier"};
  const Plan plan{algorithm({Algorithm::packet}, true), Protocol::meet};
  for (int rank = 0; rank < ranks_; ++rank) launch(step, rank, plan);
  return step;
}

Step Writer::window() {
  Step step{"window"};
  const Kernel kernel =
      random_.pick({Kernel::signal, Kernel::window_barrier, Kernel::set_word, Kernel::add_to_word});
  const int blocks = random_.between(1, shape_.most_blocks);
  const std::size_t count = random_.between(1, 6);
  const std::vector<Values> inputs = values_by_rank(blocks * count);
  const std::size_t data = fresh_window(blocks * count * sizeof(float));
  const std::size_t words = fresh_window(blocks * sizeof(std::uint64_t));
  for (int rank = 0; rank < ranks_; ++rank) {
    Launch& run = launch(step, rank, {{}, {}, blocks}, buffer(0), buffer(1), count * sizeof(float));
    run.kernel = kernel;
    run.inputs = on_all_ranks(data);
    run.outputs = on_all_ranks(words);
    step.turns[rank].operands = {contents(address(rank, buffer(0)), inputs[rank])};
    step.turns[rank].results = {contents(run.call.output, inputs[(rank + ranks_ - 1) % ranks_])};
  }
  return step;
}

/// On the CPU, the two blocks are two of the caller's threads.
Step Writer::expiry() {
  Step step{.name = "expiry", .must_fail = true};
  const int blocks = shape_.on_gpu ? shape_.most_blocks : 2;
  for (int rank = 0; rank < ranks_; ++rank)
    launch(step, rank, {{}, {}, blocks}).kernel = Kernel::expire;
  return step;
}

Step Writer::mismatch() {
  const auto collective = [&] {
    return (this->*random_.pick({&Writer::all_reduce, &Writer::routed, &Writer::norm}))();
  };
  Step step = collective();
  ++variant_;
  const int dissenter = random_.below(ranks_);
  step.turns[dissenter] = std::move(collective().turns[dissenter]);
  step.name = "mismatch";
  step.must_fail = true;
  return step;
}

Values Writer::values(std::size_t count) {
  Values all(count);
  for (float& value : all) value = static_cast<float>(random_.below(64));
  return all;
}

std::vector<Values> Writer::values_by_rank(std::size_t count) {
  std::vector<Values> all(ranks_);
  for (Values& own : all) own = values(count);
  return all;
}

Values Writer::sum(const std::vector<Values>& by_rank) {
  Values total(by_rank[0].size());
  for (const Values& own : by_rank) {
    for (std::size_t i = 0; i < total.size(); ++i) total[i] += own[i];
  }
  return total;
}

Algorithm Writer::algorithm(std::initializer_list<Algorithm> choices, bool has_multicast_form) {
  // Blocks this large are there for the brief exchange.
  if (shape_.threads > detail::Signature::kWords && *choices.begin() == Algorithm::packet &&
      !random_.one_in(4)) {
    return options_.algorithm = Algorithm::packet;
  }
  const bool uses_switch = has_multicast_form && shape_.on_gpu && random_.one_in(4);
  return options_.algorithm = uses_switch ? Algorithm::multicast : random_.pick(choices);
}

detail::Geometry Writer::scaled(std::size_t staged_lines) const {
  detail::Geometry geometry = geometry_;
  geometry.layout.payload_bytes *= kScale;
  geometry.layout.staging_bytes = kScale * kLinePair * staged_lines * shape_.most_blocks;
  return geometry;
}

Plan Writer::unscaled(Plan plan) {
  plan.piece_bytes = detail::round_up(detail::divide_up(plan.piece_bytes, kScale), kLinePair);
  return plan;
}

std::size_t Writer::buffer(int number) const {
  return kOperandsAt + (number ^ first_buffer_) * ((kLaneAt - kOperandsAt) / kBuffers);
}

std::size_t Writer::fresh_window(std::size_t bytes) {
  return std::exchange(window_end_, window_end_ + detail::round_up(bytes, kLinePair));
}

Launch& Writer::launch(Step& step, int rank, const Plan& plan, std::size_t input,
                       std::size_t output, std::size_t bytes) {
  Launch& added = step.turns[rank].launches.emplace_back();
  added.kernel = Kernel::protocol;
  added.blocks = plan.blocks;
  added.inputs = on_all_ranks(input);
  added.outputs = on_all_ranks(output);
  detail::Call& call = added.call;
  call.lane = address(rank, kLaneAt);
  call.input = added.inputs[rank];
  call.output = added.outputs[rank];
  call.bytes = bytes;
  call.piece_bytes = plan.piece_bytes;
  if (plan.algorithm == Algorithm::multicast)
    call.multicast_lane = address(kMulticastRank, kLaneAt);
  call.rank = rank;
  call.world_size = ranks_;
  call.parts = plan.parts;
  call.protocol = plan.protocol;
  call.operation = detail::Operation::all_reduce;
  call.algorithm = plan.algorithm;
  call.layout = geometry_.layout;
  call.watch = {address<device::detail::Health>(rank, kHealthAt),
                address<device::detail::Claims>(rank, kClaimsAt), kTimeoutNs, 0, shape_.on_gpu};
  call.signature = detail::pack(
      {.algorithm = plan.algorithm, .blocks = plan.blocks, .count = bytes, .shape = variant_});
  return added;
}

}  // namespace symmem::sim
