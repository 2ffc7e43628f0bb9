// What a Window does, as opposed to where it is.

#include <cstddef>
#include <string_view>

#include <symmem/collectives.hpp>
#include <symmem/window.hpp>

#include "group/failure/diagnosis.hpp"
#include "group/failure/fault_text.hpp"
#include "group/group_access.hpp"
#include "group/group_state.hpp"
#include "group/operand.hpp"

namespace symmem::detail {
namespace {

/// What comes before any access to a peer. Returns its place.
int admit(GroupState& group, std::string_view action, int peer) {
  const int place = group.place_to_reach(action, peer);
  if (!group.supervisor->is_healthy()) {
    group.supervisor->admit(action);
    // On the host an expiry belongs to the thread that waited.
    if (group.options.device.is_cuda()) group.supervisor->check_expiry(action);
  }
  return place;
}

void run(GroupState& group, std::string_view action, const PadCall& call, const Options& options) {
  const nvtx::Range range(group.profiler, action);
  // These calls need no lane, and do not check it.
  const int lane = options.lane >= 0 && options.lane < group.lanes->count() ? options.lane : 0;
  (*group.lanes)[lane].record->note_aside(call.operation, call.peer, call.channel);
  if (group.executor->run(call, options.stream)) return;
  group.supervisor->check(action);
  // The report on file may be another thread's.
  group.supervisor->take_expiry();
  throw explain(group, {Status::timeout,
                        call.operation,
                        call.peer,
                        call.channel,
                        call.signals.watch.timeout_ns,
                        {},
                        {}});
}

void run_on_channel(GroupState& group, PadCall call, const Options& options) {
  const std::string_view action = name_of(call.operation);
  if (call.channel < 0 || call.channel >= call.signals.channels) {
    reject(action, ": channel ", call.channel, " does not exist; use 0 to ",
           call.signals.channels - 1, ", or raise GroupOptions::signal_pad_bytes");
  }
  call.peer = admit(group, action, call.peer);
  run(group, action, call, options);
}

/// The bytes of an array that is copied to or from `remote`, a window of `room` bytes.
std::size_t check_transfer(const GroupState& group, std::string_view action,
                           const ConstArrayRef& array, const std::byte* remote, std::size_t room) {
  return naming_errors(action, [&] {
    const std::size_t bytes = bytes_to_copy(array, group.options.device, "array");
    if (bytes > room) reject(bytes, " bytes pass the end of a window of ", room);
    if (array.data != remote && overlap(array.data, bytes, remote, bytes)) {
      reject_overlap("array", "window", false);
    }
    return array.data == remote ? 0 : bytes;
  });
}

void check_index(std::string_view action, std::size_t index, std::size_t words) {
  if (index >= words) reject(action, ": element ", index, " is not in a window of ", words);
}

}  // namespace

void check_window_type(std::string_view action, DataType array, DataType window) {
  if (array == window || array == DataType::uint8 || window == DataType::uint8) return;
  reject(action, ": the array is ", to_string(array), ", but the window ", to_string(window),
         "; convert the array, or view the window as its type");
}

void WindowBase::signal(int peer, int channel, const Options& options) const {
  run_on_channel(*group_, {signals(options), Operation::signal, peer, channel}, options);
}

void WindowBase::wait(int peer, int channel, const Options& options) const {
  run_on_channel(*group_, {signals(options), Operation::wait, peer, channel}, options);
}

void WindowBase::barrier(int channel, const Options& options) const {
  run_on_channel(*group_, {signals(options), Operation::window_barrier, rank(), channel}, options);
  if (group_->hosts) symmem::barrier(GroupAccess::group_of(group_), options);
}

void WindowBase::put(int peer, ConstDataRef source, const Options& options) const {
  const nvtx::Range range(group_->profiler, "put");
  admit(*group_, "put", peer);
  std::byte* remote = peer_data(peer);
  if (const std::size_t bytes = check_transfer(*group_, "put", source, remote, local_.size)) {
    group_->executor->copy(static_cast<const std::byte*>(source.data), remote, bytes,
                           options.stream);
  }
}

void WindowBase::get(int peer, DataRef destination, const Options& options) const {
  const nvtx::Range range(group_->profiler, "get");
  admit(*group_, "get", peer);
  const std::byte* remote = peer_data(peer);
  if (const std::size_t bytes = check_transfer(*group_, "get", destination, remote, local_.size)) {
    group_->executor->copy(remote, static_cast<std::byte*>(destination.data), bytes,
                           options.stream);
  }
}

void WindowBase::put_and_update(int peer, ConstDataRef source, WordRef word, Update how,
                                std::uint64_t value, const Options& options) const {
  const std::string_view action =
      &word.window == this && source.count == 0 ? "update" : "put_with_signal";
  if (word.window.group_ != group_) {
    reject(action, ": the flags are a window of another group; use one of the same");
  }
  if (how > Update::add) reject(action, ": ", static_cast<int>(how), " is not an Update");
  check_index(action, word.index, word.window.local_.size / word.bytes);
  const int place = admit(*group_, action, peer);
  if (how == Update::add && !has_native_atomics(peer)) {
    fail(ErrorCode::unavailable, action, ": ", describe_refused_add(rank(), peer));
  }
  const PadCall call{signals(options),
                     Operation::update,
                     place,
                     0,
                     {word.window.peer_data(peer) + word.index * word.bytes, value,
                      word.bytes == sizeof(value), how, Compare::equal}};
  std::byte* remote = peer_data(peer);
  if (const std::size_t bytes = check_transfer(*group_, action, source, remote, local_.size)) {
    group_->executor->copy(static_cast<const std::byte*>(source.data), remote, bytes,
                           options.stream);
  }
  run(*group_, action, call, options);
}

void WindowBase::wait_for_word(int peer, WordRef word, Compare test, std::uint64_t value,
                               const Options& options) {
  constexpr std::string_view kAction = "wait_until";
  const WindowBase& window = word.window;
  if (test > Compare::greater_equal)
    reject(kAction, ": ", static_cast<int>(test), " is not a Compare");
  check_index(kAction, word.index, window.local_.size / word.bytes);
  const int place = admit(*window.group_, kAction, peer);
  run(*window.group_, kAction,
      {window.signals(options),
       Operation::wait_until,
       place,
       0,
       {window.local_.data + word.index * word.bytes, value, word.bytes == sizeof(value),
        Update::set, test}},
      options);
}

}  // namespace symmem::detail
