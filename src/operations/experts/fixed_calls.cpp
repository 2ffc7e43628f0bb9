// The dispatch and the combine with a fixed capacity.

#include <array>
#include <cstdint>
#include <limits>
#include <utility>

#include <symmem/experts.hpp>

#include "operations/all_to_all_v/split_call.hpp"
#include "operations/experts/exchange.hpp"
#include "support/digest.hpp"

namespace symmem::detail::moe {
namespace {

/// Checks what both calls have, and that nothing which one writes overlaps anything else.
class FixedCall {
 public:
  FixedCall(CollectiveCall& call, const ExchangeState& exchange, const Routing& routing,
            std::size_t tokens, Phase phase)
      : call_(call),
        exchange_(exchange),
        capacity_(capacity_of(routing)),
        work(exchange.describe(call, order_of(routing), tokens, capacity_)) {
    check_token_count(tokens, capacity_, "the routing's capacity");
    if (phase != Phase::both && phase != Phase::send && phase != Phase::receive) {
      reject(static_cast<int>(phase), " is not a Phase");
    }
    work.phase = phase;
  }

  [[nodiscard]] bool is_by_rank() const { return work.order == Order::by_rank; }
  [[nodiscard]] std::size_t slots() const { return call_.ranks() * capacity_; }

  [[nodiscard]] Operand locate_entries(const ConstArrayRef& array, DataType type,
                                       const char* name) const {
    return locate_array(call_, array, type, slots() * exchange_.shape.top_k, name);
  }

  /// The rows on the experts' side.
  void check_expert_rows(std::size_t rows, const char* name) {
    const std::size_t experts = exchange_.own_experts();
    if (is_by_rank() && rows != slots()) {
      reject("the ", name, " has ", rows, " rows, but must have ", slots(),
             ": the routing's capacity for each rank");
    }
    if (!is_by_rank() && ((experts != 0 && rows % experts != 0) ||
                          std::cmp_greater(rows, std::numeric_limits<std::int32_t>::max()))) {
      reject("the ", name, " has ", rows, " rows; give each of this rank's ", experts,
             " experts as many, and under 2^31 in all");
    }
    const bool is_shared_out = call_.work.operation == Operation::dispatch && experts != 0;
    work.room = static_cast<std::int64_t>(is_shared_out ? rows / experts : rows);
  }

  [[nodiscard]] std::uint32_t row_bytes_of(const ConstMatrixRef& matrix, std::size_t index) const {
    const ExpertOptions& shape = exchange_.shape;
    const std::size_t room =
        index == 0 ? shape.hidden * size_of(shape.type) : shape.side_bytes[index - 1];
    const std::size_t bytes = matrix.columns * size_of(matrix.array.type);
    if (bytes <= room) return static_cast<std::uint32_t>(bytes);
    reject("payload ", index, " has rows of ", bytes, " bytes, but the exchange has room for ",
           room, "; raise its ", index == 0 ? "hidden" : "side_bytes");
  }

  const std::byte* read(const Operand& operand, const char* name) {
    return add(operand, name, false);
  }

  /// What a dispatch reads, while the peers write the workspace.
  const std::byte* read_outside(const Operand& operand, const char* name) {
    if (exchange_.holds(operand)) reject_overlap(name, "exchange's buffers", false);
    return read(operand, name);
  }

  /// Null for an output that is the array which arrives at `at`, if it may be.
  std::byte* write(const Operand& operand, const char* name, std::size_t at = 0) {
    if (at != 0 && is_by_rank() && operand.data == work.workspace + at) return nullptr;
    if (exchange_.holds(operand)) {
      reject("the ", name, " lies in the exchange's buffers; only a dispatch by rank can write ",
             "those, each from its start");
    }
    return add(operand, name, true);
  }

 private:
  struct Named {
    Operand operand;
    const char* name;
    bool is_written;
  };

  static Order order_of(const Routing& routing) {
    if (routing.layout == ExpertLayout::by_rank) return Order::by_rank;
    if (routing.layout == ExpertLayout::by_expert) return Order::by_expert;
    reject(static_cast<int>(routing.layout), " is not an ExpertLayout");
  }

  [[nodiscard]] std::size_t capacity_of(const Routing& routing) const {
    const ExpertOptions& shape = exchange_.shape;
    if (!exchange_.fits_one_launch()) {
      reject("a fixed capacity takes at most ", kMostParts, " ranks, as many choices of a token, ",
             "and 2^30 on all ranks together; use a smaller exchange, or the packed calls");
    }
    const std::size_t unit = call_.ranks() * shape.top_k;
    const std::size_t capacity = routing.routes.count / unit;
    if (capacity == 0 || capacity > shape.max_tokens || routing.routes.count % unit != 0) {
      reject("the routing has ", routing.routes.count, " routes; give it ", shape.top_k,
             " for each of the ", call_.ranks(), " ranks and each of 1 to ", shape.max_tokens,
             " tokens");
    }
    return capacity;
  }

  std::byte* add(const Operand& operand, const char* name, bool is_written) {
    for (const Named& other : std::span(operands_).first(count_)) {
      if (is_written || other.is_written) check_apart(operand, name, other.operand, other.name);
    }
    operands_[count_++] = {operand, name, is_written};
    return operand.data;
  }

  const CollectiveCall& call_;
  const ExchangeState& exchange_;
  std::size_t capacity_;
  std::array<Named, 2 * kMostPayloads + 5> operands_{};
  std::size_t count_ = 0;

 public:
  ExpertWork& work;
};

std::uint64_t load_payloads(FixedCall& fixed, const CollectiveCall& call,
                            std::span<const ExpertPayload> payloads) {
  std::uint64_t digest = 0;
  fixed.check_expert_rows(payloads[0].output.rows, "output");
  for (std::size_t index = 0; index < payloads.size(); ++index) {
    const auto& [input, output] = payloads[index];
    if (input.rows != payloads[0].input.rows || output.rows != payloads[0].output.rows) {
      reject("payload ", index, " has ", input.rows, " rows and its output ", output.rows,
             ", but the first has ", payloads[0].input.rows, " and ", payloads[0].output.rows,
             "; give all as many");
    }
    check_type(output.array.type, input.array.type, "output");
    if (output.columns != input.columns) {
      reject("the output has ", output.columns, " columns, but must have ", input.columns);
    }
    Cargo& cargo = fixed.work.cargo[index];
    cargo.input = fixed.read_outside(locate_rows(call, input, "input"), "input");
    cargo.output = fixed.write(locate_rows(call, output, "output"), "output", cargo.at);
    cargo.row_bytes = fixed.row_bytes_of(input, index);
    digest = digest_of(digest, input.array.type, input.columns);
  }
  fixed.work.cargo_count = static_cast<std::uint8_t>(payloads.size());
  return digest;
}

void dispatch_with_capacity(CollectiveCall& call, const ExchangeState& exchange,
                            std::span<const ExpertPayload> payloads,
                            const ConstArrayRef& expert_ids, const ConstArrayRef& weights,
                            const Routing& routing, Phase phase) {
  if (payloads.empty() || payloads.size() > kMostPayloads) {
    reject("there are ", payloads.size(), " payloads; give 1 to ", kMostPayloads);
  }
  const ConstMatrixRef& tokens = payloads[0].input;
  FixedCall fixed(call, exchange, routing, tokens.rows, phase);
  ExpertWork& work = fixed.work;
  const bool has_weights = routing.weights.count != 0;
  exchange.layout.place_dispatch(work, has_weights);
  const std::uint64_t digest = load_payloads(fixed, call, payloads);

  const std::size_t entries = tokens.rows * exchange.shape.top_k;
  work.expert_ids = fixed.read_outside(locate_ids(call, expert_ids, entries), "list of experts");
  work.has_wide_ids = size_of(expert_ids.type) == sizeof(std::int64_t);
  work.routes = reinterpret_cast<std::int32_t*>(
      fixed.write(fixed.locate_entries(routing.routes, DataType::int32, "list of routes"),
                  "list of routes", work.routes_at));
  if (has_weights) {
    const char* name = "list of weights";
    work.weights = reinterpret_cast<const float*>(
        fixed.read_outside(locate_array(call, weights, DataType::float32, entries, name), name));
    name = "routing's list of weights";
    work.routed_weights = reinterpret_cast<float*>(fixed.write(
        fixed.locate_entries(routing.weights, DataType::float32, name), name, work.weights_at));
  } else if (weights.count != 0) {
    reject("there are weights, but the routing has no room for them; give it as many as routes");
  }
  if (!fixed.is_by_rank() && (exchange.own_experts() != 0 || routing.counts.count != 0)) {
    const char* name = "list of counts";
    work.counts = reinterpret_cast<std::int32_t*>(fixed.write(
        locate_array(call, routing.counts, DataType::int32, exchange.own_experts(), name), name));
  }
  work.keeps_own_rows = !fixed.is_by_rank() && phase == Phase::both;
  exchange.launch(call, work, tokens.array.type, tokens.columns, digest_of(digest, has_weights));
}

void combine_with_capacity(CollectiveCall& call, const ExchangeState& exchange,
                           const ConstMatrixRef& results, const Routing& routing,
                           const MatrixRef& output, Phase phase) {
  FixedCall fixed(call, exchange, routing, output.rows, phase);
  ExpertWork& work = fixed.work;
  exchange.layout.place_combine(work);
  check_combined_type(results.array.type, output.array.type);
  if (output.columns != results.columns) {
    reject("the output has ", output.columns, " columns, but must have ", results.columns);
  }
  fixed.check_expert_rows(results.rows, "input");
  const Operand rows = locate_rows(call, results, "input");
  work.cargo_count = 1;
  work.cargo[0].input = fixed.read(rows, "input");
  work.cargo[0].output = fixed.write(locate_rows(call, output, "output"), "output");
  work.cargo[0].row_bytes = fixed.row_bytes_of(results, 0);

  const Operand routes = fixed.locate_entries(routing.routes, DataType::int32, "list of routes");
  fixed.read(routes, "list of routes");
  work.routes = reinterpret_cast<std::int32_t*>(routes.data);
  if (!fixed.is_by_rank() && routing.weights.count != 0) {
    const char* name = "routing's list of weights";
    const Operand weights = fixed.locate_entries(routing.weights, DataType::float32, name);
    fixed.read(weights, name);
    work.routed_weights = reinterpret_cast<float*>(weights.data);
  }
  // A peer that has this rank's flags may start the next dispatch, and overwrite the workspace.
  work.keeps_own_rows = fixed.is_by_rank() && phase == Phase::both && !exchange.holds(rows);
  exchange.launch(call, work, output.array.type, output.columns);
}

}  // namespace
}  // namespace symmem::detail::moe

namespace symmem {

void ExpertExchange::dispatch_fixed(std::span<const ExpertPayload> payloads,
                                    ConstArrayRef expert_ids, ConstArrayRef weights,
                                    const Routing& routing, Phase phase,
                                    const Options& options) const {
  using namespace detail;
  CollectiveCall::run(state_->group, Operation::dispatch, options, [&](CollectiveCall& call) {
    moe::dispatch_with_capacity(call, *state_, payloads, expert_ids, weights, routing, phase);
  });
}

void ExpertExchange::combine_fixed(const ConstMatrixRef& results, const Routing& routing,
                                   const MatrixRef& output, Phase phase,
                                   const Options& options) const {
  using namespace detail;
  CollectiveCall::run(state_->group, Operation::combine, options, [&](CollectiveCall& call) {
    moe::combine_with_capacity(call, *state_, results, routing, output, phase);
  });
}

}  // namespace symmem
