#include "operations/routed/routed_call.hpp"

#include <algorithm>
#include <array>

#include "group/collective_call.hpp"
#include "operations/routed/across_hosts.hpp"
#include "operations/routed/plan.hpp"
#include "support/digest.hpp"

namespace symmem::detail {
namespace {

/// An input or output, and the shards that it is cut into.
struct Side {
  Tile tile = {};
  bool is_present = false;
  std::size_t rows = 0;
  std::size_t columns = 0;
  /// From one shard to the next; 0 if it is not cut.
  std::size_t step = 0;
};

class RoutedCall {
 public:
  RoutedCall(CollectiveCall& call, const RoutedRequest& request)
      : call_(call), request_(request), rank_(static_cast<std::size_t>(call.rank())) {
    const std::optional<int> root =
        request.only_sender ? request.only_sender : request.only_receiver;
    if (root) check_rank(*root, call.ranks(), "root");
    const bool sends = request.only_sender.value_or(call.rank()) == call.rank();
    // A scatter's input may be empty on the other ranks, so it is read in place only on request.
    const bool shares_input =
        request.operation != Operation::scatter || call.options().algorithm == Algorithm::one_shot;
    if (sends || shares_input) cut(request.input, request.input_axis, "input", input_);
    if (request.only_receiver.value_or(call.rank()) == call.rank()) {
      cut(request.output, request.output_axis, "output", output_);
    }
    if (input_.is_present && output_.is_present) check_sides_match();
    const Side& shard = input_.is_present ? input_ : output_;
    const DataType type = input_.is_present ? request.input.array.type : request.output.array.type;
    if (request.op) check_operator(*request.op, type);

    fields_ = {.type = type,
               .op = request.op.value_or(ReduceOp::sum),
               .root = root.value_or(0),
               .count = shard.rows * shard.columns};
    workload_.bytes = fields_.count * size_of(type);
    row_bytes_ = shard.columns * size_of(type);
    workload_.sums_floats = request_.op == ReduceOp::sum && is_model_float(type);
    workload_.is_aligned_among_all =
        !root && are_aligned_for_packets(input_.tile.data, output_.tile.data);
    workload_.symmetric_input = shares_input && input_.tile.is_symmetric;
    workload_.symmetric_output = !output_.is_present || output_.tile.is_symmetric;
    fields_.input = input_.tile.location;
    if (!request.is_flat) {
      fields_.shape = digest_of(1, shard.rows, request.input_axis == Axis::rows,
                                request.output_axis == Axis::rows);
      // Ranks read each other's inputs only if those have one pitch.
      fields_.output = input_.tile.pitch;
    }
  }

  Algorithm launch() {
    if (call_.spans_hosts()) {
      return route_across_hosts(call_, request_, fields_, shards_of(input_), shards_of(output_));
    }
    const bool has_copy_engine_form =
        request_.is_flat && (request_.operation == Operation::all_gather ||
                             request_.operation == Operation::reduce_scatter);
    offer_multicast();
    const Plan plan = plan_route(call_.geometry(), workload_,
                                 {.reduces = request_.op.has_value(),
                                  .is_shared = !request_.input_axis,
                                  .is_flat = request_.is_flat,
                                  .has_copy_engine_form = has_copy_engine_form,
                                  .is_rooted = request_.only_sender || request_.only_receiver,
                                  .has_two_shot = request_.operation == Operation::reduce ||
                                                  request_.operation == Operation::broadcast},
                                 call_.options());
    describe_route();
    if (plan.algorithm == Algorithm::copy_engine) {
      const Algorithm used = launch_copies(plan);
      call_.group().space->release(std::move(segments_));
      return used;
    }
    if (plan.algorithm == Algorithm::multicast) aim_at_switch();
    if (plan.algorithm == Algorithm::two_shot) {
      fields_.output = (output_.is_present ? output_ : input_).tile.location;
    }
    if (plan.algorithm != Algorithm::packet) tabulate_shards();
    return call_.launch(fields_, plan);
  }

 private:
  void cut(const ConstMatrixRef& matrix, const std::optional<Axis>& axis, const char* name,
           Side& side) const {
    call_.locate(matrix, name, side.tile);
    side.is_present = true;
    side.rows = matrix.rows;
    side.columns = matrix.columns;
    if (!axis) return;
    check_axis(*axis);
    const bool by_rows = axis == Axis::rows;
    std::size_t& length = by_rows ? side.rows : side.columns;
    if (length % call_.ranks() != 0) {
      reject("the ", name, "'s ", length,
             request_.is_flat ? " elements"
             : by_rows        ? " rows"
                              : " columns",
             " do not divide among ", call_.ranks(), " ranks; pad it to a multiple");
    }
    length /= call_.ranks();
    if (side.tile.bytes != 0) {
      side.step = length * (by_rows ? side.tile.pitch : size_of(matrix.array.type));
    }
  }

  void check_sides_match() {
    check_type(request_.output.array.type, request_.input.array.type, "output");
    if (input_.rows != output_.rows || input_.columns != output_.columns) {
      const std::size_t ranks = call_.ranks();
      const std::size_t columns =
          input_.columns * (request_.output_axis == Axis::columns ? ranks : 1);
      if (request_.is_flat) check_count(request_.output.columns, columns, "output");
      reject("the output is ", request_.output.rows, " by ", request_.output.columns,
             ", but must be ", input_.rows * (request_.output_axis == Axis::rows ? ranks : 1),
             " by ", columns);
    }
    if (!overlap(input_.tile, output_.tile)) return;
    const bool both_are_cut = request_.input_axis && request_.output_axis;
    is_in_place_ = own_shard(input_) == own_shard(output_) &&
                   (input_.rows == 1 || input_.tile.pitch == output_.tile.pitch) &&
                   (!both_are_cut || input_.step == output_.step);
    if (!is_in_place_) reject_overlap("input", "output", true);
    workload_.overwrites_input = both_are_cut;
  }

  void offer_multicast() {
    if (!request_.is_flat) return;
    workload_.multicast_input = workload_.sums_floats && input_.tile.suits_switch(workload_.bytes);
    const bool copies_to_all = !request_.op && !request_.input_axis && !request_.only_receiver;
    workload_.multicast_output = copies_to_all && output_.tile.suits_switch(workload_.bytes);
  }

  void describe_route() const {
    const bool is_contiguous = (!input_.is_present || input_.tile.pitch == row_bytes_) &&
                               (!output_.is_present || output_.tile.pitch == row_bytes_);
    call_.work.input = input_.tile.data;
    call_.work.output = output_.tile.data;
    call_.work.bytes = workload_.bytes;
    call_.work.input_shift = rank_ * input_.step;
    call_.work.route = {
        // A rank that has no input needs the root's step to find its shard in a mailbox.
        .input_step = request_.is_flat && request_.input_axis ? workload_.bytes : input_.step,
        .output_step = output_.step,
        .sender = request_.only_sender.value_or(kEveryRank),
        .receiver = request_.only_receiver.value_or(kEveryRank),
        .receives = output_.is_present,
        .is_shared = !request_.input_axis,
        .overwrites_input = false,
        .row_bytes = is_contiguous ? workload_.bytes : row_bytes_,
        .input_pitch = input_.tile.pitch,
        .output_pitch = output_.tile.pitch};
  }

  void aim_at_switch() {
    if (request_.op) {
      call_.work.multicast_input = input_.tile.multicast + rank_ * input_.step;
      call_.work.multicast_output = nullptr;
    } else {
      call_.work.multicast_output = output_.tile.multicast + rank_ * output_.step;
      fields_.input = kOrdinaryMemory;
      fields_.output = output_.tile.location;
    }
  }

  void tabulate_shards() {
    for (std::size_t receiver = 0; receiver < call_.ranks(); ++receiver) {
      table_[receiver] = input_.tile.data + receiver * input_.step;
    }
    call_.remote.outputs = {table_.data(), 0};
  }

  /// Copies between two barriers. To reduce, they fill their area of the lane, and a kernel sums
  /// that. The host must know the addresses, so all ranks need one buffer and offset.
  Algorithm launch_copies(const Plan& plan) {
    // An all-gather in place has its input at another offset on each rank.
    const bool gathers_in_place = is_in_place_ && !request_.op;
    const Tile& tile = gathers_in_place ? output_.tile : input_.tile;
    std::array<std::byte*, kMaxRanks> sources{};
    if (workload_.bytes != 0) {
      const Region* region = tile.region;
      if (region != nullptr && region->peers.empty()) {
        segments_ = std::make_shared<Region>(call_.group().space->whole(tile.location));
        region = segments_.get();
      }
      require_symmetric(region != nullptr && !region->peers.empty(), plan.algorithm, "input");
      const auto offset = static_cast<std::size_t>(tile.data - region->local);
      fields_.shape = digest_of(region->number, offset, gathers_in_place);
      for (std::size_t sender = 0; sender < call_.ranks(); ++sender) {
        sources[sender] = region->peers[sender] + offset +
                          (gathers_in_place ? sender * output_.step : rank_ * input_.step);
      }
    }
    const Plan meeting{Algorithm::copy_engine, &protocols::exchange_signatures};
    const auto for_each_sender = [&](auto visit) {
      for (std::size_t step = 0; step < call_.ranks(); ++step)
        visit((rank_ + step) % call_.ranks());
    };
    call_.launch(fields_, meeting);
    if (!request_.op) {
      for_each_sender([&](std::size_t sender) {
        call_.copy(sources[sender], output_.tile.data + sender * output_.step, workload_.bytes);
      });
      return call_.launch(fields_, meeting);
    }
    const std::size_t chunk = plan.piece_bytes * plan.blocks;
    std::byte* copy_engine_area = call_.work.lane + call_.work.layout.copy_engine_area;
    for (std::size_t at = 0; at < workload_.bytes; at += chunk) {
      const std::size_t bytes = std::min(chunk, workload_.bytes - at);
      for_each_sender([&](std::size_t sender) {
        table_[sender] = sender == rank_ ? sources[sender] + at : copy_engine_area + sender * chunk;
        call_.copy(sources[sender] + at, table_[sender], bytes);
      });
      call_.work.output = output_.tile.data + at;
      call_.work.bytes = bytes;
      call_.remote.inputs = {table_.data(), 0};
      call_.launch_unsigned(plan);
    }
    return call_.launch(fields_, meeting);
  }

  [[nodiscard]] Shards shards_of(const Side& side) const noexcept {
    return {{side.tile.data, workload_.bytes, row_bytes_, side.tile.pitch}, side.step};
  }

  [[nodiscard]] const std::byte* own_shard(const Side& side) const noexcept {
    return side.tile.data + rank_ * side.step;
  }

  CollectiveCall& call_;
  const RoutedRequest& request_;
  std::size_t rank_;
  Side input_;
  Side output_;
  std::size_t row_bytes_ = 0;
  bool is_in_place_ = false;
  SignatureFields fields_;
  Workload workload_;
  /// Keeps what copy engines read mapped, if no window does.
  std::shared_ptr<const Region> segments_;
  /// Filled only as far as there are ranks.
  std::array<std::byte*, kMaxRanks> table_;
};

}  // namespace

Algorithm run_routed(const Group& group, const RoutedRequest& request, const Options& options) {
  return CollectiveCall::run(group, request.operation, options, [&](CollectiveCall& call) {
    return RoutedCall(call, request).launch();
  });
}

}  // namespace symmem::detail
