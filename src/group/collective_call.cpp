// The slow paths of a collective call.

#include "group/collective_call.hpp"

#include <algorithm>
#include <string>
#include <thread>

#include "group/failure/fault_text.hpp"
#include "group/hosts/hosts_call.hpp"
#include "group/requests/started_calls.hpp"
#include "support/errors.hpp"

namespace symmem::detail {
namespace {

bool is_message(Operation operation) {
  return scope_of(operation) == Scope::pair;
}

std::string describe_device(Device device) {
  return device.is_cuda() ? concat("CUDA device ", device.index()) : "the host";
}

}  // namespace

/// Ranks must plan alike before they hear from each other, so each call settles how many threads
/// the next one has. The signatures order the accesses, and a word is written again only two calls
/// later, when every peer has read it.
Algorithm CollectiveCall::launch_and_count_threads(const Plan& plan) {
  const device::ThisBlock thread;
  const auto word_of = [&, turn = lane_->turn](int rank) {
    return &reinterpret_cast<LaneHeader*>(lane_->peers[rank])->cpu_threads[turn];
  };
  if (const int threads = group_.executor->available_threads()) lane_->own_threads = threads;
  auto fewest = static_cast<std::uint32_t>(lane_->own_threads);
  // Unless it changes, the line stays in the peers' caches.
  if (thread.load_relaxed(word_of(work.rank)) != fewest) {
    thread.store_relaxed(word_of(work.rank), fewest);
  }
  const Algorithm ran = launch_unsigned(plan);
  for (int peer = 0; peer < group_.size; ++peer) {
    fewest = std::min(fewest, thread.load_relaxed(word_of(peer)));
  }
  lane_->geometry.cpu_threads = static_cast<int>(fewest);
  lane_->turn ^= 1;
  return ran;
}

void CollectiveCall::check_group() const {
  const std::string_view action = name_of(work.operation);
  if (is_message(work.operation)) {
    group_.supervisor->admit(action);  // Two ranks need no others.
  } else if (!group_.supervisor->is_healthy()) {
    group_.supervisor->check_all_present(action);
  }
  // On the host an expiry belongs to the thread that waited.
  if (!group_.options.device.is_cuda()) return;
  try {
    group_.supervisor->check_expiry(action);
  } catch (const Error& error) {
    count_and_throw(error);
  }
}

void CollectiveCall::check_reachable(const Operand& operand, const char* name) const {
  if (!group_.runtime().can_reach(operand.data)) {
    reject("the ", name, " is not memory that ", describe_device(group_.options.device),
           " can reach; copy it to the device first");
  }
  if (!group_.runtime().can_reach(operand.data + operand.bytes - 1)) {
    reject("the ", name, "'s ", operand.bytes,
           " bytes pass the end of its memory; check the count");
  }
}

void CollectiveCall::copy(const std::byte* source, std::byte* destination,
                          std::size_t bytes) const {
  if (bytes == 0 || source == destination) return;
  try {
    group_.executor->copy(source, destination, bytes, options_.stream);
  } catch (const Error& error) {
    fail_group(error);
    throw_failure();
  }
}

void CollectiveCall::refuse_capture(const char* what, const char* remedy) const {
  if (group_.runtime().capture_of(options_.stream) == 0) return;
  reject("across hosts, ", what, " cannot be captured in a graph; end the capture first, or ",
         remedy);
}

Algorithm CollectiveCall::across_hosts(SignatureFields fields,
                                       const std::function<void(HostsCall&)>& body,
                                       const SmallCall* small) {
  check_algorithm(options_.algorithm);
  const Algorithm algorithm =
      fields.algorithm == Algorithm::engine ? fields.algorithm : Algorithm::staged;
  // A signature's root has the bits for one host. Operands' places do not matter, and make room.
  constexpr int kRoots = 256;
  work.signature = pack({.operation = work.operation,
                         .type = fields.type,
                         .op = fields.op,
                         .algorithm = algorithm,
                         .root = fields.root % kRoots,
                         .count = fields.count,
                         .shape = fields.shape + fields.root / kRoots,
                         .own_algorithm = algorithm,
                         .own_blocks = 1,
                         .input = static_cast<Location>(fields.root)});
  const std::unique_lock no_set_up_step = group_.hosts->take_turn(options_.lane);
  has_launched_ = true;
  lane_->record->note_collective(work.signature);
  try {
    HostsCall call(group_, options_, work);
    call.trade_letters(small);
    if (body) body(call);
    return algorithm;
  } catch (const Error& error) {
    group_.supervisor->fail(prefixed(name_of(work.operation), error));
  }
  throw_failure();
}

/// Nobody can tell any more whether the lane's calls pair up.
void CollectiveCall::fail_group(const Error& error) const {
  group_.supervisor->fail(
      {error.code(), concat("rank ", rank(), " could not enqueue a call: ", error.what()), rank()});
}

void CollectiveCall::throw_failure() const {
  const std::string_view action = name_of(work.operation);
  group_.supervisor->check(action);
  // The thread that failed the group first has yet to write why.
  group_.supervisor->fail({ErrorCode::aborted, "a wait on another thread failed the group"});
  group_.supervisor->check(action);
  __builtin_unreachable();
}

void CollectiveCall::count_and_throw(const Error& error) const {
  group_.count_rejection(scope_of(work.operation), options_);
  throw prefixed(name_of(work.operation), error);
}

void CollectiveCall::reject_options() const {
  if (options_.max_blocks < 0) {
    reject("max_blocks is ", options_.max_blocks, "; use a positive number, or 0 for no limit");
  }
  group_.lanes->check(options_.lane);
  __builtin_unreachable();
}

void CollectiveCall::wait_for_turn(Lane& lane) const {
  if (is_message(work.operation)) {
    // Its holder does not wait for a peer. Acquire: pairs with the destructor.
    while (lane.is_busy.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
    return;
  }
  if (lane.started != nullptr && lane.started->claim_lane()) return;
  reject("another thread is in a call on lane ", options_.lane,
         "; give each thread a lane of its own");
}

void CollectiveCall::reject_operand(const ConstArrayRef& array, const char* name) const {
  const std::size_t element = size_of(array.type);
  if (element == 0)
    reject("the ", name, "'s type, ", static_cast<int>(array.type), ", is not a DataType");
  if (array.count > kMostElements) {
    reject("the ", name, "'s ", array.count,
           " elements overflow the limit of 2^48; check the count");
  }
  if (array.data == nullptr) reject("the ", name, " is null, but has ", array.count, " elements");
  if (array.device && *array.device != group_.options.device) {
    reject("the ", name, " is on ", describe_device(*array.device), ", but the group works on ",
           describe_device(group_.options.device), "; copy it there first");
  }
  reject("the ", name, " is not aligned to the ", info_of(array.type).alignment, " bytes of ",
         to_string(array.type));
}

void CollectiveCall::reject_overrun(const Operand& operand, std::size_t room, const char* name) {
  reject("the ", name, "'s ", operand.bytes, " bytes pass the end of its buffer, which has ", room,
         " from there; check the count");
}

}  // namespace symmem::detail
