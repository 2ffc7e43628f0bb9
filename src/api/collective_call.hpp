#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include <symmem/array_ref.hpp>

#include "api/group_state.hpp"
#include "exec/plan.hpp"
#include "protocol/call.hpp"
#include "protocol/signature.hpp"

namespace symmem::detail {

/// An argument of a collective, checked and looked up.
struct Operand {
  std::byte* data;
  std::size_t bytes;
  Location location;
  /// Meaningful if symmetric.
  Peers peers;
  /// An empty operand can stand in for any memory.
  bool is_symmetric;
};

/// One rank's side of one collective: it holds the lane, and turns arguments into a Call.
class CollectiveCall {
 public:
  /// `prepare(call)` checks the arguments and describes the work. If it throws, the call counts as
  /// rejected, so that this rank's next call is never paired with a peer's current one.
  template <class Prepare>
  static Algorithm run(GroupState& group, Operation operation, const Options& options,
                       Prepare prepare) {
    CollectiveCall call(group, operation, options);
    if (!group.supervisor->is_calm() || group.ledger.needs_audit()) call.check_group();
    try {
      call.begin();
      prepare(call);
    } catch (const Error& error) {
      call.count_and_throw(error);
    }
    call.execute();
    return call.call_.algorithm;
  }

  CollectiveCall(const CollectiveCall&) = delete;
  CollectiveCall& operator=(const CollectiveCall&) = delete;
  ~CollectiveCall() {
    // Release: hands the lane's state to whichever thread calls next.
    if (lane_ != nullptr) lane_->is_busy.store(false, std::memory_order_release);
  }

  [[nodiscard]] const Geometry& geometry() const noexcept { return group_.executor->geometry(); }

  /// `name` is for errors.
  [[nodiscard]] Operand locate(const ConstArrayRef& array, const char* name) const {
    const std::size_t element = size_of(array.type);
    Operand operand{static_cast<std::byte*>(const_cast<void*>(array.data)), 0, kOrdinaryMemory,
                    lane_->peers, array.count == 0};
    const auto address = reinterpret_cast<std::uintptr_t>(array.data);
    if (element == 0 || array.count > kMostElements) reject_operand(array, name);
    if (array.count == 0) return operand;
    if (address == 0 || (address & (element - 1)) != 0 ||
        (array.device && *array.device != group_.options.device)) {
      reject_operand(array, name);
    }
    operand.bytes = array.count * element;
    const Region* region = group_.space->addresses.find(array.data, lane_->addresses);
    if (region == nullptr) {
      if (group_.options.device.is_cuda()) check_reachable(operand, name);
      return operand;
    }
    const auto offset = static_cast<std::size_t>(operand.data - region->local);
    if (operand.bytes > region->size - offset) reject_overrun(operand, region->size - offset, name);
    operand.location = region->location + offset;
    operand.peers = {region->peers.data(), offset};
    operand.is_symmetric = true;
    return operand;
  }

  /// The fields' operation, algorithm, blocks and locations are filled in here.
  void describe(SignatureFields fields, const Plan& plan, const Operand& input,
                const Operand& output) noexcept {
    fields.operation = call_.operation;
    fields.algorithm = plan.algorithm;
    fields.blocks = plan.blocks;
    fields.input = input.location;
    fields.output = output.location;
    call_.signature = pack(fields);
    call_.type = fields.type;
    call_.op = fields.op;
    call_.algorithm = plan.algorithm;
    call_.input = input.data;
    call_.output = output.data;
    call_.bytes = input.bytes;
    call_.piece_bytes = plan.piece_bytes;
    remote_ = {lane_->peers, input.peers, output.peers};
    blocks_ = plan.blocks;
  }

 private:
  static constexpr std::size_t kMostElements = std::size_t{1} << 56;

  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): begin() and describe() fill the rest.
  CollectiveCall(GroupState& group, Operation operation, const Options& options) noexcept
      : group_(group), options_(options) {
    call_.operation = operation;
  }

  void begin() {
    if (options_.lane < 0 || options_.lane >= group_.lanes->count() || options_.max_blocks < 0) {
      reject_options();
    }
    Lane& lane = (*group_.lanes)[options_.lane];
    // Acquire: pairs with the destructor.
    if (lane.is_busy.exchange(true, std::memory_order_acquire)) reject_busy_lane();
    lane_ = &lane;
    call_.watch = group_.watch(options_);
    call_.layout = geometry().layout;
    call_.rank = group_.rank;
    call_.world_size = group_.size;
    call_.lane = lane.own;
  }

  void execute() {
    lane_->calls.store(lane_->calls.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    try {
      if (group_.executor->run(call_, remote_, blocks_, options_.stream)) return;
    } catch (const Error& error) {
      fail_group(error);
    }
    throw_failure();
  }

  void check_group() const;
  void check_reachable(const Operand& operand, const char* name) const;
  void fail_group(const Error& error) const;
  [[noreturn]] void throw_failure() const;
  [[noreturn]] void count_and_throw(const Error& error) const;
  [[noreturn]] void reject_options() const;
  [[noreturn]] void reject_busy_lane() const;
  [[noreturn]] void reject_operand(const ConstArrayRef& array, const char* name) const;
  [[noreturn]] static void reject_overrun(const Operand& operand, std::size_t room,
                                          const char* name);

  GroupState& group_;
  const Options& options_;
  Lane* lane_ = nullptr;
  Call call_;
  Remote remote_;
  int blocks_;
};

}  // namespace symmem::detail
