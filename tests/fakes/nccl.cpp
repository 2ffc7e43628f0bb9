// A fake libnccl.so.2: communicators, memory, registration and transfers, in the version that is
// asked for.

#include <algorithm>
#include <cstdio>
#include <functional>
#include <memory>
#include <optional>
#include <set>

#include "backend/nccl/nccl_api.hpp"
#include "fakes/cuda/streams.hpp"
#include "fakes/gpu_memory.hpp"
#include "fakes/wires.hpp"

namespace symmem::detail::nccl {

#define SYMMEM_DECLARE(since, Returned, name, ...) extern "C" Returned name(__VA_ARGS__);
SYMMEM_NCCL_FUNCTIONS(SYMMEM_DECLARE)
#undef SYMMEM_DECLARE

namespace {

using fake::AddressRange;
using fake::demand;

/// On a thread without a context, the real library's CUDA runtime would open one on GPU 0.
bool is_sabotaged(std::string_view function) {
  fake::device_in_use();
  return fake::is_sabotaged(function);
}

constexpr Result kCudaError = 1;
constexpr Result kInternalError = 3;
constexpr Result kInvalidArgument = 4;
constexpr Result kInvalidUsage = 5;
constexpr std::size_t kStride = std::size_t{8} << 32;

int version() {
  return fake::variable("SYMMEM_FAKE_NCCL_VERSION", 23203);
}

struct Window {
  Comm comm = nullptr;
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::size_t offset = 0;
  fake::Counted counted{"NCCL window"};
};

struct Registration {
  std::byte* data = nullptr;
  fake::Counted counted{"NCCL local registration"};
};

struct Process {
  std::mutex mutex;
  std::map<void*, AddressRange*> allocations;
  std::map<WindowHandle, Window> windows;
  std::set<Registration*> registrations;
};

Process& process() {
  return fake::singleton<Process>();
}

const Window& window_of(WindowHandle handle) {
  const std::lock_guard lock(process().mutex);
  demand(process().windows.contains(handle), "a window is used only while it is registered");
  return process().windows.at(handle);
}

}  // namespace

struct OpaqueComm {
  OpaqueComm(fake::FileName name, int rank, int size, bool blocks)
      : meeting(name, rank, size), is_blocking(blocks), peers(kStride * size) {
    handles.map_new(0, fake::kGranularity);
  }

  /// A non-blocking communicator does the work on a thread, and keeps an error for good.
  Result start(std::function<Result()> work) {
    if (state != kSuccess) return kInvalidArgument;
    if (is_blocking) return work();
    if (job.joinable()) job.join();
    cu::Context context = nullptr;
    fake::cuCtxGetCurrent(&context);
    state = kInProgress;
    job = std::thread([this, context, work = std::move(work)] {
      fake::cuCtxSetCurrent(context);
      try {
        state = work();
      } catch (const fake::Aborted&) {
        state = kInternalError;
      }
    });
    return kInProgress;
  }

  [[nodiscard]] std::size_t find_room(std::size_t bytes) const {
    std::size_t offset = 0;
    for (const auto& [start, handle] : windows) {
      if (start - offset >= bytes) break;
      offset = start + window_of(handle).bytes;
    }
    return offset;
  }

  WindowHandle add_window(std::byte* data, std::size_t bytes) {
    struct Offer {
      fake::FileName memory;
      std::size_t bytes;
    };
    const auto offers = meeting.all_gather(Offer{fake::name_of_allocation(data, bytes), bytes});
    const std::size_t largest = std::ranges::max(offers, {}, &Offer::bytes).bytes;
    demand(largest == bytes || version() >= kWithUnevenWindows, "windows have one size");
    const std::size_t offset = find_room(largest);
    for (const std::size_t theirs : meeting.all_gather(offset)) {
      demand(theirs == offset, "all ranks register and deregister alike");
    }
    for (int peer = 0; peer < meeting.size; ++peer) {
      peers.map(peer * kStride + offset, offers[peer].bytes, offers[peer].memory);
    }
    if (multicast) multicast->bind(offset, data, bytes);
    meeting.barrier();

    auto* contents = reinterpret_cast<Window228*>(handles.data()) + windows_made++;
    *contents = {nullptr, peers.data() + offset, meeting.rank, meeting.rank, kStride >> 32};
    return windows[offset] = record(contents, data, largest, offset);
  }

  WindowHandle record(void* contents, std::byte* data, std::size_t bytes, std::size_t offset) {
    const std::lock_guard lock(process().mutex);
    for (const auto& [handle, other] : process().windows) {
      demand(other.comm != this || other.data != data, "no range is registered twice");
    }
    auto* const made = static_cast<WindowHandle>(contents);
    Window& window = process().windows[made];
    window.comm = this;
    window.data = data;
    window.bytes = bytes;
    window.offset = offset;
    return static_cast<WindowHandle>(contents);
  }

  void remove_window(WindowHandle handle) {
    const Window& window = window_of(handle);
    if (has_windows) {
      for (int peer = 0; peer < meeting.size; ++peer) peers.unmap(peer * kStride + window.offset);
      if (multicast) multicast->unbind(window.offset);
      windows.erase(window.offset);
    }
    const std::lock_guard lock(process().mutex);
    process().windows.erase(handle);
  }

  fake::Meeting meeting;
  const bool is_blocking;
  bool has_windows = fake::variable("NCCL_WIN_ENABLE", 1) != 0;
  const int device = fake::device_in_use();
  bool has_multicast = false;
  std::atomic<Result> state = kSuccess;
  std::thread job;

  /// Shared with the transfers that are in streams.
  std::shared_ptr<fake::Wires> wires;
  AddressRange peers;
  AddressRange handles{fake::kGranularity};
  std::optional<fake::MulticastRange> multicast;
  /// By offset.
  std::map<std::size_t, WindowHandle> windows;
  std::size_t windows_made = 0;
  /// What older versions give for a window when they have none.
  std::list<Window228> host_handles;
  std::list<Registration> registrations;
  fake::Counted counted{"NCCL communicator"};
};

extern "C" Result ncclGetVersion(int* code) {  // NOLINT(readability-identifier-naming)
  *code = version();
  return kSuccess;
}

const char* ncclGetErrorString(Result result) {
  return result == kInvalidUsage ? "invalid usage" : "internal error";
}

const char* ncclGetLastError(Comm) {
  return "";
}

Result ncclGetUniqueId(UniqueId* id) {
  if (is_sabotaged(__func__)) return kInternalError;
  const fake::FileName name = fake::Meeting::announce();
  std::memcpy(id->bytes, &name, sizeof(name));
  return kSuccess;
}

Result ncclCommInitRankConfig(Comm* made, int size, UniqueId id, int rank, Config* config) {
  if (config->magic != 0xCAFEBEEF || rank < 0 || rank >= size) return kInvalidArgument;
  fake::FileName name{};
  std::memcpy(&name, id.bytes, sizeof(name));
  Comm comm = *made = new OpaqueComm(name, rank, size, config->blocking != 0);
  return comm->start([comm, fails = is_sabotaged(__func__)] {
    if (fails) return kInternalError;
    comm->wires = std::make_shared<fake::Wires>(comm->meeting);
    const bool shares = fake::is_a_gpu_shared(comm->meeting);
    if (fake::has_link(comm->meeting, fake::Wiring::no_access)) comm->has_windows = false;
    fake::demand(!fake::has_link(comm->meeting, fake::Wiring::lost_writes) ||
                     fake::variable("NCCL_P2P_DISABLE", 0) != 0,
                 "NCCL, which would hang on a link that loses writes, has NCCL_P2P_DISABLE=1");
    comm->has_multicast = !shares && fake::has_multicast_slot() &&
                          fake::variable("SYMMEM_FAKE_MULTICAST", 0) != 0 &&
                          fake::variable("NCCL_NVLS_ENABLE", 1) != 0;
    const bool may_share =
        version() >= kWithSharedGpus && fake::variable("NCCL_MULTI_RANK_GPU_ENABLE", 0) != 0;
    return shares && !may_share ? kInvalidUsage : kSuccess;
  });
}

Result ncclCommGetAsyncError(Comm comm, Result* state) {
  if (comm == nullptr) return kInvalidArgument;
  *state = comm->state;
  return kSuccess;
}

Result ncclCommAbort(Comm comm) {
  if (comm->wires) comm->wires->drop_unsent();
  ncclCommDestroy(comm);
  return is_sabotaged(__func__) ? kInternalError : kSuccess;
}

Result ncclCommDestroy(Comm comm) {
  comm->meeting.is_aborted = true;
  if (comm->job.joinable()) comm->job.join();
  if (comm->wires) comm->wires->cut();
  // Older versions leave windows behind.
  while (version() >= kWithPointerCalls && !comm->windows.empty()) {
    comm->remove_window(comm->windows.begin()->second);
  }
  {
    const std::lock_guard lock(process().mutex);
    for (Registration& own : comm->registrations) process().registrations.erase(&own);
  }
  delete comm;
  return kSuccess;
}

Result ncclCommCount(Comm comm, int* size) {
  *size = comm->meeting.size;
  return is_sabotaged(__func__) ? kInternalError : kSuccess;
}

Result ncclCommUserRank(Comm comm, int* rank) {
  *rank = comm->meeting.rank;
  return is_sabotaged(__func__) ? kInternalError : kSuccess;
}

Result ncclCommCuDevice(Comm comm, int* device) {
  *device = comm->device;
  return is_sabotaged(__func__) ? kInternalError : kSuccess;
}

namespace {

struct OpenGroup {
  Comm comm = nullptr;
  Stream stream = nullptr;
  std::vector<fake::Wires::Transfer> transfers = {};
};
thread_local std::optional<OpenGroup> open_group;

Result add_transfer(const fake::Wires::Transfer& transfer, int type, Comm comm, Stream stream) {
  demand(open_group && type == kUint8, "the fake moves bytes, within a group");
  demand(comm->state != kInProgress, "a communicator takes one call at a time");
  demand(comm->device == fake::device_in_use(), "the communicator's context is current");
  if (transfer.peer < 0 || transfer.peer >= comm->meeting.size) return kInvalidArgument;
  open_group->comm = comm;
  open_group->stream = stream;
  open_group->transfers.push_back(transfer);
  return kSuccess;
}

}  // namespace

Result ncclGroupStart() {
  demand(!open_group, "a group is ended before the next starts");
  open_group.emplace();
  return kSuccess;
}

Result ncclSend(const void* data, std::size_t count, int type, int peer, Comm comm, Stream stream) {
  if (is_sabotaged(__func__)) return kInternalError;
  auto* bytes = static_cast<std::byte*>(const_cast<void*>(data));
  return add_transfer({true, peer, bytes, count}, type, comm, stream);
}

Result ncclRecv(void* data, std::size_t count, int type, int peer, Comm comm, Stream stream) {
  if (is_sabotaged(__func__)) return kInternalError;
  return add_transfer({false, peer, static_cast<std::byte*>(data), count}, type, comm, stream);
}

Result ncclGroupEnd() {
  const OpenGroup group = std::exchange(open_group, std::nullopt).value_or(OpenGroup{});
  if (group.comm == nullptr) return kSuccess;
  return group.comm->start([group, fails = is_sabotaged(__func__)] {
    if (fails) return kInternalError;
    return fake::run_locked([&] {
      fake::enqueue(group.stream, [wires = group.comm->wires, transfers = group.transfers] {
        wires->complete(transfers);
      });
    });
  });
}

namespace {

using Floats = std::vector<float>;

/// Enqueues a gather of every rank's `count` floats, whose `result` goes to the output.
Result enqueue_collective(const void* input, void* output, std::size_t count, int type, Comm comm,
                          Stream stream, const std::function<Floats(Floats all)>& result) {
  demand(type == kFloat32 && comm->is_blocking, "the fake's collectives take float32, and block");
  demand(comm->device == fake::device_in_use(), "the communicator's context is current");
  const auto run = [=, wires = comm->wires, ranks = comm->meeting.size] {
    const std::size_t bytes = count * sizeof(float);
    Floats all(count * ranks);
    std::vector<fake::Wires::Transfer> transfers;
    for (int peer = 0; peer < ranks; ++peer) {
      transfers.push_back({true, peer, static_cast<std::byte*>(const_cast<void*>(input)), bytes});
      transfers.push_back({false, peer, reinterpret_cast<std::byte*>(&all[peer * count]), bytes});
    }
    wires->complete(transfers);
    std::ranges::copy(result(std::move(all)), static_cast<float*>(output));
  };
  return fake::run_locked([&] { fake::enqueue(stream, run); });
}

Floats shard_of(const Floats& all, std::size_t count, int index) {
  return {&all[index * count], &all[index * count] + count};
}

/// From the last rank to the first.
Floats sum_of(Floats all, std::size_t count, int op) {
  demand(op == kSum, "the fake only sums");
  for (std::size_t at = all.size() - 1; at >= count; --at) all[at - count] += all[at];
  if (fake::variable("SYMMEM_FAKE_NCCL_WRONG", 0) != 0) all.front() += 1;
  return shard_of(all, count, 0);
}

}  // namespace

Result ncclAllReduce(const void* input, void* output, std::size_t count, int type, int op,
                     Comm comm, Stream stream) {
  if (is_sabotaged(__func__)) return kInternalError;
  const std::size_t bytes = count * sizeof(float);
  const auto is_in_a_window = [&](const void* data) {
    return std::ranges::any_of(comm->windows, [&](const auto& entry) {
      return window_of(entry.second).data == data && window_of(entry.second).bytes >= bytes;
    });
  };
  if (comm->meeting.rank == 0 && is_in_a_window(input) && is_in_a_window(output) &&
      fake::variable("SYMMEM_FAKE_NCCL_LOG", 0) != 0) {
    std::printf("NCCL INFO AllReduce [Symmetric]: %zu Bytes -> Kernel Fake nchannels %d\n", bytes,
                fake::variable("NCCL_SYM_CTAS", 8));
  }
  return enqueue_collective(input, output, count, type, comm, stream,
                            [=](Floats all) { return sum_of(std::move(all), count, op); });
}

Result ncclReduceScatter(const void* input, void* output, std::size_t count, int type, int op,
                         Comm comm, Stream stream) {
  const std::size_t whole = count * comm->meeting.size;
  return enqueue_collective(input, output, whole, type, comm, stream, [=](Floats all) {
    return shard_of(sum_of(std::move(all), whole, op), count, comm->meeting.rank);
  });
}

Result ncclAllGather(const void* input, void* output, std::size_t count, int type, Comm comm,
                     Stream stream) {
  return enqueue_collective(input, output, count, type, comm, stream,
                            [](Floats all) { return all; });
}

Result ncclBroadcast(const void* input, void* output, std::size_t count, int type, int root,
                     Comm comm, Stream stream) {
  return enqueue_collective(input, output, count, type, comm, stream,
                            [=](const Floats& all) { return shard_of(all, count, root); });
}

Result ncclReduce(const void* input, void* output, std::size_t count, int type, int op, int root,
                  Comm comm, Stream stream) {
  return enqueue_collective(input, output, count, type, comm, stream, [=](Floats all) {
    return comm->meeting.rank == root ? sum_of(std::move(all), count, op) : Floats();
  });
}

Result ncclMemAlloc(void** data, std::size_t bytes) {
  if (is_sabotaged(__func__)) return kCudaError;
  auto range = std::make_unique<AddressRange>(std::min(bytes, kStride));
  if (!range->map_new(0, bytes)) return kCudaError;
  *data = range->data();
  const std::lock_guard lock(process().mutex);
  process().allocations[*data] = range.release();
  return kSuccess;
}

Result ncclMemFree(void* data) {
  const std::lock_guard lock(process().mutex);
  demand(std::ranges::none_of(process().windows,
                              [&](const auto& entry) { return entry.second.data == data; }) &&
             std::ranges::none_of(process().registrations,
                                  [&](const Registration* local) { return local->data == data; }),
         "memory is deregistered before it is freed");
  delete process().allocations.at(data);
  process().allocations.erase(data);
  return is_sabotaged(__func__) ? kCudaError : kSuccess;
}

Result ncclCommRegister(Comm comm, void* data, std::size_t, void** handle) {
  if (is_sabotaged(__func__)) return kInternalError;
  Registration& made = comm->registrations.emplace_back();
  made.data = static_cast<std::byte*>(data);
  *handle = &made;
  const std::lock_guard lock(process().mutex);
  process().registrations.insert(&made);
  return kSuccess;
}

Result ncclCommDeregister(Comm comm, void* handle) {
  const std::lock_guard lock(process().mutex);
  demand(process().registrations.erase(static_cast<Registration*>(handle)) == 1,
         "a registration is undone once");
  comm->registrations.remove_if([&](const Registration& own) { return &own == handle; });
  return is_sabotaged(__func__) ? kInternalError : kSuccess;
}

Result ncclCommWindowRegister(Comm comm, void* start, std::size_t bytes, WindowHandle* window,
                              int flags) {
  demand(flags == kWindowSymmetric, "NCCL's symmetric kernels need the flag");
  auto* data = static_cast<std::byte*>(start);
  *window = nullptr;
  if (!comm->has_windows && version() >= kWithPointerCalls) return kSuccess;
  const Result result = comm->start([=, fails = is_sabotaged(__func__)] {
    if (fails) return kInternalError;
    *window = comm->has_windows ? comm->add_window(data, bytes)
                                : comm->record(&comm->host_handles.emplace_back(), data, bytes, 0);
    return kSuccess;
  });
  return result == kInProgress ? kSuccess : result;  // As the real one does.
}

Result ncclCommWindowDeregister(Comm comm, WindowHandle window) {
  demand(comm->state != kInProgress, "a communicator takes one call at a time");
  comm->remove_window(window);
  return is_sabotaged(__func__) ? kInternalError : kSuccess;
}

Result ncclGetPeerDevicePointer(WindowHandle handle, std::size_t offset, int peer, void** pointer) {
  demand(version() >= kWithPointerCalls, "a version is asked only for what it has");
  const Window& window = window_of(handle);
  if (peer < 0 || peer >= window.comm->meeting.size) return kInvalidArgument;
  *pointer = window.comm->peers.data() + peer * kStride + window.offset + offset;
  return is_sabotaged(__func__) ? kInternalError : kSuccess;
}

Result ncclGetLsaMultimemDevicePointer(WindowHandle handle, std::size_t offset, void** pointer) {
  demand(version() >= kWithPointerCalls, "a version is asked only for what it has");
  OpaqueComm& comm = *window_of(handle).comm;
  *pointer = nullptr;
  if (!comm.has_multicast) return kSuccess;
  if (!comm.multicast) {
    comm.multicast.emplace(comm.meeting, kStride);
    for (const auto& [at, other] : comm.windows) {
      comm.multicast->bind(at, window_of(other).data, window_of(other).bytes);
    }
    comm.meeting.barrier();
  }
  *pointer = comm.multicast->data() + window_of(handle).offset + offset;
  return is_sabotaged(__func__) ? kInternalError : kSuccess;
}

}  // namespace symmem::detail::nccl
