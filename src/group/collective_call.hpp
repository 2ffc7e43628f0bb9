#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include <symmem/array_ref.hpp>

#include "exec/plan.hpp"
#include "group/failure/diagnosis.hpp"
#include "group/failure/fault_text.hpp"
#include "group/group_access.hpp"
#include "group/group_state.hpp"
#include "group/operand.hpp"
#include "protocol/call.hpp"
#include "protocol/signature.hpp"

namespace symmem::detail {

class HostsCall;
struct SmallCall;

/// One rank's side of one collective: it holds the lane, looks operands up, and launches protocols.
/// What every call runs is inlined by force: left to the compiler, it costs nanoseconds.
class CollectiveCall {
 public:
  /// `body(call)` checks the arguments, then launches. If it throws before that, the call counts as
  /// rejected, so that this rank's next call is never paired with a peer's current one.
  template <class Body>
  static auto run(const Group& group, Operation operation, const Options& options, Body body) {
    CollectiveCall call(GroupAccess::state(group), operation, options);
    if (!call.group_.supervisor->is_healthy()) call.check_group();
    try {
      call.begin();
      return body(call);
    } catch (const Error& error) {
      if (call.has_launched_) throw;
      call.count_and_throw(error);
    }
  }

  CollectiveCall(const CollectiveCall&) = delete;
  CollectiveCall& operator=(const CollectiveCall&) = delete;
  [[gnu::always_inline]] ~CollectiveCall() {
    // Release: hands the lane's state to whichever thread calls next.
    if (lane_ != nullptr) lane_->is_busy.store(false, std::memory_order_release);
  }

  [[nodiscard]] const Geometry& geometry() const noexcept { return lane_->geometry; }
  [[nodiscard]] const Options& options() const noexcept { return options_; }
  [[nodiscard]] int rank() const noexcept { return group_.world_rank; }
  [[nodiscard]] std::size_t ranks() const noexcept {
    return static_cast<std::size_t>(group_.world_size);
  }
  [[nodiscard]] const GroupState& group() const noexcept { return group_; }
  /// If so, launch() would meet this host's ranks alone; see across_hosts().
  [[nodiscard]] bool spans_hosts() const noexcept { return group_.hosts != nullptr; }
  [[nodiscard]] bool has_multicast() const noexcept {
    return lane_->multicast != nullptr && group_.space->no_multicast_reason.empty();
  }

  /// `name` is for errors. An empty operand passes for symmetric, wherever it points.
  [[nodiscard]] Operand locate(const ConstArrayRef& array, const char* name) const {
    Operand operand;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    look_up(array, name, array.count == 0, operand);
    return operand;
  }

  /// The same, for an operand that may be empty on some ranks and not on others.
  [[nodiscard]] Operand locate_start(const ConstArrayRef& array, const char* name) const {
    Operand operand;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    look_up(array, name, false, operand);
    return operand;
  }

  /// The operand covers the matrix from its first element to its last.
  void locate(const ConstMatrixRef& matrix, const char* name, Tile& tile) const {
    const ConstArrayRef extent = extent_of(matrix, name);
    look_up(extent, name, extent.count == 0, tile);
    tile.rows = matrix.rows;
    tile.row_bytes = matrix.columns * size_of(extent.type);
    tile.pitch = matrix.rows > 1 ? matrix.stride * size_of(extent.type) : tile.row_bytes;
  }
  [[nodiscard]] Tile locate(const ConstMatrixRef& matrix, const char* name) const {
    Tile tile;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    locate(matrix, name, tile);
    return tile;
  }

  /// Runs a protocol on `work` and `remote`. The fields' operation and plans are filled in here.
  /// Returns the algorithm, as Executor::run() does.
  [[gnu::always_inline]] Algorithm launch(SignatureFields fields, const Plan& plan) {
    fields.operation = work.operation;
    work.signature = sign(fields, plan);
    work.type = fields.type;
    work.op = fields.op;
    lane_->record->note_collective(work.signature);
    if (group_.log.wants(LogLevel::debug)) log_call(group_, options_.lane, work, plan, fields);
    if (!geometry().on_gpu && geometry().most_blocks > 1) return launch_and_count_threads(plan);
    return launch_unsigned(plan);
  }

  /// Records messages with that peer and size. The call is not rejected after this.
  void note_messages(int peer, std::size_t bytes, const Plan& plan) {
    has_launched_ = true;
    work.signature = {};
    lane_->record->note_aside(work.operation, peer, bytes);
    if (group_.log.wants(LogLevel::debug)) log_call(group_, options_.lane, work, plan, {});
  }

  /// For a protocol that does not meet all ranks.
  Algorithm launch_unsigned(const Plan& plan) {
    has_launched_ = true;
    follow(plan, work);
    const bool uses_switch =
        plan.algorithm == Algorithm::multicast || work.common.algorithm == Algorithm::multicast;
    work.multicast_lane = uses_switch ? lane_->multicast : nullptr;
    try {
      const auto ran =
          group_.executor->run(*plan.protocol, work, remote, plan.blocks, options_.stream);
      if (ran) return *ran;
    } catch (const Error& error) {
      fail_group(error);
    }
    throw_failure();
  }

  /// For the few calls across hosts that need the CPU.
  void refuse_capture(const char* what, const char* remedy) const;
  /// Has all hosts compare the fields, and make the `small` call if there is one. Then it takes the
  /// steps of `body`, and fails the group if that throws. Returns the algorithm.
  Algorithm across_hosts(SignatureFields fields, const std::function<void(HostsCall&)>& body,
                         const SmallCall* small = nullptr);

  /// A copy between two launches.
  void copy(const std::byte* source, std::byte* destination, std::size_t bytes) const;

  Call work;
  Remote remote;

 private:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): begin() and the body fill the rest.
  CollectiveCall(GroupState& group, Operation operation, const Options& options) noexcept
      : group_(group),
        options_(options),
        range_(group.profiler, group.profiler != nullptr ? name_of(operation) : "") {
    work.operation = operation;
  }

  [[gnu::always_inline]] void begin() {
    if (options_.lane < 0 || options_.lane >= group_.lanes->count() || options_.max_blocks < 0) {
      reject_options();
    }
    const bool is_message = scope_of(work.operation) == Scope::pair;
    Lane& lane =
        is_message ? group_.lanes->for_messages(options_.lane) : (*group_.lanes)[options_.lane];
    // Acquire: pairs with the destructor.
    if (lane.unfinished != 0 || lane.is_busy.exchange(true, std::memory_order_acquire)) {
      wait_for_turn(lane);
    }
    lane_ = &lane;
    work.watch = group_.watch(options_);
    work.layout = geometry().layout;
    work.rank = group_.rank;
    work.world_size = group_.size;
    work.lane = lane.own;
    work.input = work.output = nullptr;
    work.bytes = 0;
    work.segments = group_.space->table();
    work.input_shift = 0;
    if (!is_message) lane.record->note_thread();
    remote = {lane.peers, lane.peers, lane.peers};
  }

  /// In place: copying a struct whose fields were just written stalls the core.
  void look_up(const ConstArrayRef& array, const char* name, bool is_nowhere,
               Operand& operand) const {
    const TypeInfo type = info_of(array.type);
    const auto address = reinterpret_cast<std::uintptr_t>(array.data);
    if (type.size == 0 || array.count > kMostElements) reject_operand(array, name);
    if (array.count != 0 && (address == 0 || (address & (type.alignment - 1)) != 0 ||
                             (array.device && *array.device != group_.options.device))) {
      reject_operand(array, name);
    }
    const Region* region =
        is_nowhere ? nullptr : group_.space->addresses.find(array.data, lane_->addresses);
    operand.data = static_cast<std::byte*>(const_cast<void*>(array.data));
    operand.bytes = array.count * type.size;
    operand.location = kOrdinaryMemory;
    operand.region = region;
    operand.multicast = nullptr;
    operand.is_symmetric = is_nowhere || region != nullptr;
    if (region == nullptr) {
      // Asking the driver is slow, and an array that knows its device has been checked already.
      if (group_.options.device.is_cuda() && array.count != 0 && !array.device) {
        check_reachable(operand, name);
      }
      return;
    }
    const auto offset = static_cast<std::size_t>(operand.data - region->local);
    if (operand.bytes > region->size - offset) reject_overrun(operand, region->size - offset, name);
    operand.location = region->location + offset;
    if (region->multicast != nullptr) operand.multicast = region->multicast + offset;
  }

  [[gnu::noinline]] Algorithm launch_and_count_threads(const Plan& plan);
  void check_group() const;
  void check_reachable(const Operand& operand, const char* name) const;
  void fail_group(const Error& error) const;
  [[noreturn]] void throw_failure() const;
  [[noreturn]] void count_and_throw(const Error& error) const;
  [[noreturn]] void reject_options() const;
  [[gnu::cold]] void wait_for_turn(Lane& lane) const;
  [[noreturn]] void reject_operand(const ConstArrayRef& array, const char* name) const;
  [[noreturn]] static void reject_overrun(const Operand& operand, std::size_t room,
                                          const char* name);

  GroupState& group_;
  const Options& options_;
  nvtx::Range range_;
  Lane* lane_ = nullptr;
  bool has_launched_ = false;
};

}  // namespace symmem::detail
