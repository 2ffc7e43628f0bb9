#include "simulator/script.hpp"

#include <stdexcept>
#include <utility>

#include "simulator/machine.hpp"
#include "simulator/writer.hpp"

namespace symmem::sim {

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
  constexpr std::size_t kPayloadBytes = 512;
  const std::size_t half = shape.on_gpu
                               ? detail::LLMailbox::half_bytes(shape.ranks, kPayloadBytes)
                               : detail::CacheLineMailbox::half_bytes(shape.ranks, kPayloadBytes);
  detail::LaneLayout layout =
      detail::lay_out_lane(Device::host(), shape.ranks, shape.on_gpu ? shape.most_blocks : 1, half,
                           kPayloadBytes, shape.on_gpu ? 1 : shape.most_blocks);
  if (shape.has_one_stripe) layout.fifo_count = 1;
  layout.fifo_depth = shape.on_gpu ? 8 : 4;
  layout.fifo_half_bytes = kLinePair;
  layout.has_links = shape.has_links;
  layout.staging_bytes = 16 * detail::kKiB;
  if (kLaneAt + layout.staging + layout.staging_bytes > kWorkspaceAt) {
    throw std::logic_error("the lane has outgrown its place in arena.hpp");
  }
  return layout;
}

Writer::Writer(const Shape& shape, Random& random)
    : shape_(shape),
      random_(random),
      ranks_(shape.ranks),
      geometry_{shape.on_gpu, shape.ranks, shape.most_blocks, layout_for(shape),
                shape.on_gpu ? detail::kMostRowParts : 1} {
  geometry_.cpu_threads = shape.most_blocks;
}

Step Writer::any_step() {
  first_buffer_ = random_.below(2);
  is_uneven_ = random_.one_in(3);
  is_mixed_ = random_.one_in(4);
  options_.max_blocks = random_.below(shape_.most_blocks + 1);
  // Both parts of a barrier's flag can wrap at once.
  if (shape_.finished_calls >> 32 != 0 && random_.one_in(2)) return gather_late();
  const int roll = random_.below(100);
  // The families with most algorithms come up more often.
  if (roll < 15) return all_reduce();
  if (roll < 34) return routed();
  if (roll < 43) return rms_norm();
  if (roll < 46) return random_.one_in(3) ? envelopes() : letters();
#define SYMMEM_ROW(family, ...) &Writer::family,
  if (roll < 91) return (this->*random_.pick({SYMMEM_OPERATIONS(SYMMEM_ROW)}))();
#undef SYMMEM_ROW
  if (roll < 93) return gather_late();
  if (roll < 95) return mismatch();
  if (roll < 96) return expiry();
  return shape_.on_gpu ? multicast_probe() : barrier();
}

Step Writer::gather_late() {
  Step step{"gather_late"};
  const std::size_t count = random_.pick({1, 3}) * kLineFloats + 1;
  const std::vector<Values> inputs = values_by_rank(count);
  Values all;
  for (const Values& own : inputs) all.insert(all.end(), own.begin(), own.end());
  for (int rank = 0; rank < ranks_; ++rank) {
    const Plan plan{Algorithm::staged, &protocols::move_staged, 1, kLinePair};
    launch(step, rank, plan, buffer(0), buffer(1), count * sizeof(float)).kernel =
        Kernel::gather_late;
    step.turns[rank].operands = {contents(address(rank, buffer(0)), inputs[rank])};
    step.turns[rank].results = {contents(address(rank, buffer(1)), all)};
  }
  return step;
}

/// Between two barriers each rank has the switch sum a vector for all, and checks its own.
Step Writer::multicast_probe() {
  Step step{"multicast_probe"};
  constexpr std::size_t kCount = 4;
  constexpr std::size_t kBytes = kCount * sizeof(float);
  const std::vector<Values> inputs = values_by_rank(kCount);
  const std::size_t output = fresh_window(ranks_ * kBytes);
  const std::size_t input = fresh_window(kBytes);
  const Plan meeting{Algorithm::packet, &protocols::exchange_signatures};
  for (int rank = 0; rank < ranks_; ++rank) {
    const std::size_t own = output + rank * kBytes;
    launch(step, rank, meeting);
    detail::Call& call =
        launch(step, rank, {Algorithm::multicast, &protocols::multicast_probe}, 0, 0, kBytes).call;
    call.multicast_input = address(kMulticastRank, input);
    call.multicast_output = address(kMulticastRank, own);
    launch(step, rank, meeting);
    step.turns[rank].operands = {contents(address(rank, input), inputs[rank])};
    step.turns[rank].results = {contents(address(rank, own), sum(inputs))};
  }
  return step;
}

Step Writer::mismatch() {
  const auto collective = [&] {
    return (this->*random_.pick({&Writer::all_reduce, &Writer::routed, &Writer::rms_norm}))();
  };
  // Not on both sides: before the check, ranks of two shapes may write the same rows of a
  // workspace.
  Step step = random_.one_in(4) ? experts_in_one_launch() : collective();
  ++variant_;
  const int mismatched = random_.below(ranks_);
  step.turns[mismatched] = std::move(collective().turns[mismatched]);
  step.name = "mismatch";
  step.must_fail = true;
  return step;
}

/// How many elements to give: few enough for the mailbox, whole vectors for the switch, and
/// otherwise often enough to fill `lines` more than twice.
std::size_t Writer::count_for(Algorithm algorithm, int lines) {
  const int count =
      algorithm == Algorithm::packet
          ? random_.below(random_.pick({5, 17}))
          : random_.below(random_.pick({8, kLineFloats * lines, kLineFloats * lines * 5 / 2}));
  return options_.algorithm == Algorithm::multicast ? count / 4 * 4 : count;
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
  const bool uses_switch = has_multicast_form && shape_.on_gpu && random_.one_in(4);
  return options_.algorithm = uses_switch ? Algorithm::multicast : random_.pick(choices);
}

Algorithm Writer::choose_common() {
  const Algorithm chosen = options_.algorithm;
  const bool is_direct = chosen != Algorithm::packet && chosen != Algorithm::staged;
  common_ = !is_direct ? chosen : random_.one_in(4) ? Algorithm::packet : Algorithm::staged;
  geometry_.thresholds.packet_otherwise = common_ == Algorithm::packet ? detail::kAlways : 0;
  return common_;
}

Algorithm Writer::own_algorithm(Algorithm chosen, std::size_t count) {
  // Nothing at all fits any threshold, and so falls back on packets.
  const bool may_differ = is_mixed_ && count != 0;
  return options_.algorithm =
             may_differ ? random_.pick({chosen, common_, Algorithm::one_shot}) : chosen;
}

detail::Geometry Writer::scaled(std::size_t staged_lines) const {
  detail::Geometry geometry = geometry_;
  geometry.layout.payload_bytes *= kScale;
  geometry.layout.staging_bytes = kScale * kLinePair * staged_lines * shape_.most_blocks;
  return geometry;
}

Plan Writer::unscaled(Plan plan) {
  const auto unscale = [](auto& any) {
    const std::size_t unit =
        any.algorithm == Algorithm::packet ? sizeof(detail::Packet) : kLinePair;
    any.piece_bytes = detail::round_up(detail::divide_up(any.piece_bytes, kScale), unit);
  };
  unscale(plan);
  if (plan.fallback) unscale(*plan.fallback);
  return plan;
}

Plan Writer::in_two_shots(Plan plan, std::size_t bytes) const {
  if (common_ != Algorithm::packet || !shape_.on_gpu) return plan;
  (plan.fallback ? plan.fallback->piece_bytes : plan.piece_bytes) =
      detail::round_up(detail::divide_up(bytes, ranks_), 2 * sizeof(detail::Packet));
  return plan;
}

Plan Writer::unrolled(Plan plan, std::size_t bytes, bool is_shared) {
  if (!shape_.on_gpu || bytes % sizeof(detail::Packet) != 0 || random_.one_in(3)) return plan;
  const bool deals = !is_shared || plan.piece_bytes < bytes;
  if (plan.protocol == &protocols::reduce_packet) {
    plan.protocol = deals ? &protocols::sum_dealt_packet : &protocols::sum_shared_packet;
  } else if (plan.protocol == &protocols::move_packet && !deals) {
    plan.protocol = &protocols::move_shared_packet;
  }
  return plan;
}

std::size_t Writer::buffer(int number) const {
  return kOperandsAt + (number ^ first_buffer_) * ((kLaneAt - kOperandsAt) / kBuffers);
}

std::size_t Writer::buffer(int number, int rank) const {
  return buffer(number) + (is_uneven_ ? rank / 2 * kLinePair : 0);
}

detail::Location Writer::location(int rank, std::size_t offset) const {
  return (detail::Location{is_uneven_ && rank == 1 ? 2U : 1U} << detail::kSlotShift) + offset;
}

std::size_t Writer::fresh_window(std::size_t bytes) {
  return std::exchange(window_end_, window_end_ + detail::round_up(bytes, kLinePair));
}

Launch& Writer::launch(Step& step, int rank, const Plan& plan, std::size_t input,
                       std::size_t output, std::size_t bytes, detail::SignatureFields own) {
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
  detail::follow(plan, call);
  call.segments = address<std::uint64_t>(rank, kSegmentsAt);
  if (plan.algorithm == Algorithm::multicast || call.common.algorithm == Algorithm::multicast)
    call.multicast_lane = address(kMulticastRank, kLaneAt);
  call.rank = rank;
  call.world_size = ranks_;
  added.protocol = plan.protocol;
  call.operation = detail::Operation::all_reduce;
  call.layout = geometry_.layout;
  call.watch = {address<device::detail::Health>(rank, kHealthAt),
                address<device::detail::FaultFlags>(rank, kFaultFlagsAt), kTimeoutNs, 0,
                shape_.on_gpu};
  own.count = bytes;
  own.shape = variant_;
  own.input = location(rank, input);
  call.signature = detail::sign(own, plan);
  return added;
}

}  // namespace symmem::sim
