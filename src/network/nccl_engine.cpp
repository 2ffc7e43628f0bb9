#include "network/nccl_engine.hpp"

#include <unistd.h>

#include <chrono>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "backend/nccl/nccl_api.hpp"
#include "network/polling.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/gpu.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail::nccl {
namespace {

/// NCCL has no tags, so each queue is a non-blocking communicator with a stream of its own.
/// Such a communicator takes one call at a time, and batches therefore queue here.
class Queue {
 public:
  explicit Queue(const cu::Gpu& gpu) noexcept : gpu_(gpu) {}
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  ~Queue() {
    if (::getpid() != process_) return;  // A forked child has none of NCCL's threads.
    // A send is complete once NCCL's proxy thread has the data, and an abort would drop that.
    // ncclCommDestroy would flush it, but may wait for a peer.
    constexpr std::chrono::milliseconds kFlushTime{200};
    if (comm_ != nullptr) std::this_thread::sleep_until(last_finish_ + kFlushTime);
    abort();
    const cu::ContextScope scope(gpu_);
    if (event_ != nullptr) cu::loaded_driver().cuEventDestroy(event_);
    if (stream_ != nullptr) cu::loaded_driver().cuStreamDestroy(stream_);
  }

  void open(const UniqueId& id, int rank, int size, Duration timeout) {
    const cu::ContextScope scope(gpu_);
    SYMMEM_CU(cuStreamCreate, &stream_, cu::kStreamNonBlocking);
    SYMMEM_CU(cuEventCreate, &event_, cu::kEventDisableTiming);
    Config non_blocking;
    begin(api().ncclCommInitRankConfig(&comm_, size, id, rank, &non_blocking),
          "ncclCommInitRankConfig");
    if (poll_until(timeout, [&] { return !is_in_call(); })) return;
    fail(ErrorCode::timeout, "NCCL did not connect the hosts within ", format_duration(timeout),
         "; check NCCL_SOCKET_IFNAME, and see what NCCL_DEBUG=WARN says");
  }

  /// Returns the batch's number, counted from 1.
  std::uint64_t submit(std::span<const Transfer> transfers) {
    queue_.emplace_back(transfers.begin(), transfers.end());
    advance();
    return finished_ + queue_.size();
  }

  void advance() {
    if (!failure_.empty()) return;
    const cu::ContextScope scope(gpu_);
    try {
      while (!queue_.empty() && step()) {
      }
    } catch (const Error& error) {
      failure_ = error.what();
    }
  }

  /// Ends NCCL's kernels, so that none touches memory afterwards.
  void abort() noexcept {
    if (comm_ == nullptr) return;
    const cu::ContextScope scope(gpu_);
    api().ncclCommAbort(std::exchange(comm_, nullptr));
    if (failure_.empty()) failure_ = "an earlier transfer was given up";
  }

  [[nodiscard]] std::uint64_t finished() const noexcept { return finished_; }
  [[nodiscard]] const std::string& failure() const noexcept { return failure_; }

 private:
  enum class Stage : std::uint8_t { waiting, launching, running };

  static void begin(Result result, const char* function) {
    if (result != kInProgress) check(result, function);
  }

  /// Throws if the communicator has failed.
  [[nodiscard]] bool is_in_call() const {
    Result state = kSuccess;
    SYMMEM_NCCL(ncclCommGetAsyncError, comm_, &state);
    begin(state, "NCCL");
    return state == kInProgress;
  }

  /// Takes the first batch to its next stage, if it is ready for that.
  bool step() {
    if (is_in_call()) return false;
    if (stage_ == Stage::waiting) {
      launch(queue_.front());
      stage_ = Stage::launching;
    } else if (stage_ == Stage::launching) {
      // Only now that the call has ended are its kernels in the stream.
      SYMMEM_CU(cuEventRecord, event_, stream_);
      stage_ = Stage::running;
    } else {
      const cu::Result result = cu::driver().cuEventQuery(event_);
      if (result == cu::kNotReady) return false;
      if (result != 0) cu::fail_with_result(result, "cuEventQuery");
      // A kernel also ends when the network fails under it.
      if (is_in_call()) return false;
      queue_.pop_front();
      ++finished_;
      last_finish_ = std::chrono::steady_clock::now();
      stage_ = Stage::waiting;
    }
    return true;
  }

  void launch(const std::vector<Transfer>& transfers) const {
    SYMMEM_NCCL(ncclGroupStart);
    Result refusal = kSuccess;
    for (const auto& [direction, peer, data, bytes, tag] : transfers) {
      const Result result = direction == Direction::send
                                ? api().ncclSend(data, bytes, kUint8, peer, comm_, stream_)
                                : api().ncclRecv(data, bytes, kUint8, peer, comm_, stream_);
      if (result != kSuccess && result != kInProgress) refusal = result;
    }
    const Result ending = api().ncclGroupEnd();  // Also after a refusal, or the group stays open.
    check(refusal, "ncclSend or ncclRecv");
    begin(ending, "ncclGroupEnd");
  }

  const cu::Gpu& gpu_;
  pid_t process_ = ::getpid();
  Comm comm_ = nullptr;
  Stream stream_ = nullptr;
  cu::Event event_ = nullptr;
  std::deque<std::vector<Transfer>> queue_;
  Stage stage_ = Stage::waiting;
  std::uint64_t finished_ = 0;
  std::chrono::steady_clock::time_point last_finish_;
  std::string failure_;
};

class NcclBatch final : public Batch {
 public:
  NcclBatch(Queue& queue, std::span<const Transfer> transfers)
      : queue_(queue), size_(transfers.size()), number_(queue.submit(transfers)) {}
  NcclBatch(const NcclBatch&) = delete;
  NcclBatch& operator=(const NcclBatch&) = delete;
  ~NcclBatch() override {
    if (queue_.finished() < number_) queue_.abort();
  }

  BatchState poll() override {
    queue_.advance();
    return queue_.finished() >= number_ ? BatchState{size_} : BatchState{0, queue_.failure()};
  }

 private:
  Queue& queue_;
  std::size_t size_;
  std::uint64_t number_;
};

struct NcclEngine final : Engine {
  explicit NcclEngine(int rank) : Engine({"nccl", rank, false, false}, 0) {}

  std::unique_ptr<Batch> start(int queue, std::span<const Transfer> transfers,
                               std::shared_ptr<const void> /*memory*/) override {
    return std::make_unique<NcclBatch>(queues[queue], transfers);
  }

  std::deque<Queue> queues;
};

}  // namespace

std::shared_ptr<Engine> make_engine(const Directory& directory, Device device, int queues,
                                    Duration timeout) {
  const auto engine = std::make_shared<NcclEngine>(directory.rank);
  const cu::Gpu& gpu = cu::Gpu::get(device.index());
  for (int queue = 0; queue < queues; ++queue) {
    UniqueId id{};
    // NCCL would wait in vain for a rank that lacks the library.
    directory.together([&] {
      try {
        api();
      } catch (const Error& error) {
        fail(error.code(), "GPUs on several hosts need NCCL: ", error.what());
      }
      const cu::ContextScope scope(gpu);
      if (directory.rank == 0) SYMMEM_NCCL(ncclGetUniqueId, &id);
    });
    decode(directory.gather(encode(id)).front(), id);
    directory.together([&] {
      engine->queues.emplace_back(gpu).open(id, directory.rank, directory.size, timeout);
    });
  }
  return engine;
}

}  // namespace symmem::detail::nccl
