#include "backend/nccl/communicator.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <set>
#include <thread>
#include <vector>

#include "backend/cuda/multicast.hpp"
#include "backend/together.hpp"
#include "bootstrap/agreement.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail::nccl {

Communicator::Communicator(const cu::Gpu& gpu, Duration timeout) noexcept
    : gpu_(gpu), timeout_(timeout), process_(::getpid()) {}

Communicator::~Communicator() {
  // A forked child has none of NCCL's threads.
  if (comm_ == nullptr || ::getpid() != process_) return;
  const cu::ContextScope scope(gpu_);
  deregister_all();
  if (!is_borrowed_) {
    api().ncclCommAbort(comm_);  // Unlike ncclCommDestroy, it never waits for a peer.
  } else if (!records_.empty()) {
    // NCCL may yet write to a record, and only the communicator's owner can stop it.
    [[maybe_unused]] const auto* leaked = new (std::nothrow) std::list(std::move(records_));
  }
}

void Communicator::open(Step& step, const MapperContext& context) {
  const cu::ContextScope scope(gpu_);
  require_agreement(step, "NCCL's version", format_version(api().version),
                    "load the same libnccl.so.2 on every rank");
  if (context.nccl_communicator != nullptr) {
    borrow(step, context.team, static_cast<Comm>(context.nccl_communicator));
  } else {
    create(step, context.team);
  }
}

void Communicator::create(Step& step, const Team& team) {
  std::string hint;
  if (const auto sharers = cu::find_shared_gpu(step, gpu_)) {
    hint = concat("ranks ", sharers->first, " and ", sharers->second,
                  " share a GPU, for which NCCL needs version ", format_version(kWithSharedGpus),
                  " and NCCL_MULTI_RANK_GPU_ENABLE=1; the cuda backend needs neither");
    if (api().version < kWithSharedGpus) fail(ErrorCode::unavailable, hint);
  }
  UniqueId id{};
  together(step, [&] {
    if (team.rank() == 0) SYMMEM_NCCL(ncclGetUniqueId, &id);
  });
  id = gather_values(step, id).front();
  try {
    run(step, "ncclCommInitRankConfig", [this, id, size = team.size(), rank = team.rank()] {
      Config non_blocking;
      return api().ncclCommInitRankConfig(&comm_, size, id, rank, &non_blocking);
    });
  } catch (const Error& error) {
    if (hint.empty() || error.code() != ErrorCode::system) throw;
    throw Error(error.code(), concat(error.what(), "; ", hint), error.rank());
  }
}

void Communicator::borrow(Step& step, const Team& team, Comm comm) {
  together(step, [&] {
    int size = 0;
    int rank = 0;
    int device = 0;
    SYMMEM_NCCL(ncclCommCount, comm, &size);
    SYMMEM_NCCL(ncclCommUserRank, comm, &rank);
    SYMMEM_NCCL(ncclCommCuDevice, comm, &device);
    if (size == team.size() && rank == team.rank() && device == gpu_.index()) return;
    reject("the NCCL communicator is rank ", rank, " of ", size, " on CUDA device ", device,
           ", but the group is rank ", team.rank(), " of ", team.size(), " on device ",
           gpu_.index(), "; pass a communicator of the same ranks, or none");
  });
  comm_ = comm;
  is_borrowed_ = true;
}

void Communicator::give_back() noexcept {
  if (!is_borrowed_ || comm_ == nullptr || ::getpid() != process_) return;
  const cu::ContextScope scope(gpu_);
  deregister_all();
  if (records_.empty() && calls_ == 0) comm_ = nullptr;
}

std::uint64_t Communicator::window_of(const Segment& segment) const {
  const auto found = std::ranges::find_if(records_, [&](const Record& record) {
    return record.number != 0 && record.segment.get() == &segment;
  });
  return found == records_.end() ? 0 : found->number;
}

std::optional<Communicator::Window> Communicator::register_window(
    Step& step, const std::shared_ptr<Segment>& segment) {
  collect(step);
  struct Offer {
    std::size_t bytes;
    std::uint64_t window;
  };
  const Offer own = segment ? Offer{segment->size(), window_of(*segment)} : Offer{};
  for (const Offer& theirs : gather_values(step, own)) {
    // NCCL hangs if a segment is new on some ranks only, and leaves two windows on one undefined.
    if (theirs.bytes == 0 || theirs.window != own.window) return std::nullopt;
    if (theirs.bytes != own.bytes && api().version < kWithUnevenWindows) return std::nullopt;
  }
  if (own.window != 0) {
    Record& existing = *std::ranges::find(records_, own.window, &Record::number);
    return Window{existing.window, use(existing)};
  }
  Record& record = records_.emplace_back(Record{segment, ++windows_made_});
  run(step, "ncclCommWindowRegister", [this, &record] {
    return api().ncclCommWindowRegister(comm_, record.segment->data(), record.segment->size(),
                                        &record.window, kWindowSymmetric);
  });
  return Window{record.window, use(record)};
}

Communicator::Use Communicator::register_locally(const std::shared_ptr<Segment>& segment) {
  const cu::ContextScope scope(gpu_);
  require_usable();
  Record record{segment};
  SYMMEM_NCCL(ncclCommRegister, comm_, segment->data(), segment->size(), &record.local_handle);
  return use(records_.emplace_back(std::move(record)));
}

void Communicator::collect(Step& step) {
  std::vector<std::uint64_t> own;
  for (const Record& record : records_) {
    if (record.number != 0 && !record.use.expired()) own.push_back(record.number);
  }
  std::set<std::uint64_t> in_use;
  for (const auto& theirs : gather_values(step, own)) in_use.insert(theirs.begin(), theirs.end());

  const cu::ContextScope scope(gpu_);
  together(step, [&] {
    require_usable();
    Result result = kSuccess;
    records_.remove_if([&](const Record& record) {
      if (in_use.contains(record.number) || !record.use.expired()) return false;
      result = std::max(result, deregister(record));
      return true;
    });
    check(result, "deregistering from NCCL");
  });
}

void Communicator::run(Step& step, const char* name, std::function<Result()> call) {
  // Counted here and not on the thread, which may start late.
  ++calls_;
  std::shared_ptr<Communicator> self(
      this, [keep = shared_from_this()](Communicator*) { --keep->calls_; });
  auto finish = [self = std::move(self), name, call = std::move(call)](const auto& is_abandoned) {
    const cu::ContextScope scope(self->gpu_);
    // A non-blocking call may return success, too, while its work goes on.
    if (const Result result = call(); result != kInProgress) check(result, name);
    Result result = self->state();
    for (; result == kInProgress && !is_abandoned; result = self->state()) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    self->has_abandoned_call_ = result == kInProgress;
    check(result, name);
  };
  run_vendor_collective(step, timeout_, name, std::move(finish));
}

Result Communicator::state() const noexcept {
  Result pending = kSuccess;
  const Result result = api().ncclCommGetAsyncError(comm_, &pending);
  return result == kSuccess ? pending : result;
}

bool Communicator::is_idle() const noexcept {
  return calls_ == 0 && (may_be_gone_ ? !has_abandoned_call_ : state() != kInProgress);
}

void Communicator::require_usable() const {
  if (calls_ == 0 && state() == kSuccess) return;
  fail(ErrorCode::system, "the NCCL communicator has failed, or is still in an earlier call; ",
       "buffers that have met go on working, and new ones need a new group");
}

Communicator::Use Communicator::use(Record& record) {
  Use token = record.use.lock();
  if (!token) token = std::make_shared<std::shared_ptr<Communicator>>(shared_from_this());
  record.use = token;
  return token;
}

Result Communicator::deregister(const Record& record) const noexcept {
  if (record.window != nullptr) return api().ncclCommWindowDeregister(comm_, record.window);
  if (record.local_handle != nullptr) return api().ncclCommDeregister(comm_, record.local_handle);
  return kSuccess;
}

/// Does nothing while NCCL is still at work on a registration.
void Communicator::deregister_all() noexcept {
  if (!is_idle()) return;
  if (!may_be_gone_) {
    for (const Record& record : records_) deregister(record);
  }
  records_.clear();
}

}  // namespace symmem::detail::nccl
