#include "network/nccl_engine.hpp"

#include <algorithm>
#include <chrono>
#include <future>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <utility>

#include "backend/nccl/nccl_api.hpp"
#include "network/polling.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/gpu.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

using namespace std::chrono_literals;

/// NCCL's set-up and its ending have no deadline, so they run on threads that can be left behind.
template <class Work>
std::future<void> run_apart(Work work) {
  std::packaged_task<void()> task(std::move(work));
  std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  return done;
}

/// A blocking communicator: a non-blocking one starts a thread for each batch, and its kernel is
/// not in the stream when the call returns.
struct Communicator : std::enable_shared_from_this<Communicator> {
  Communicator(const cu::Gpu& device, std::shared_ptr<const void> scratch)
      : gpu(device), memory(std::move(scratch)) {}

  template <class Call>
  void use(Stream on, Call call) {
    const cu::ContextScope scope(gpu);
    const std::shared_lock lock(mutex);
    if (is_ending) fail(ErrorCode::aborted, "an earlier transfer was given up");
    if (gpu.capture_of(on) != 0) is_in_graph = true;
    call();
  }

  void enqueue(std::span<const Transfer> transfers, Stream on) {
    use(on, [&] {
      SYMMEM_NCCL(ncclGroupStart);
      nccl::Result refusal = nccl::kSuccess;
      for (const auto& [direction, peer, data, bytes, tag] : transfers) {
        if (refusal != nccl::kSuccess) break;
        refusal = direction == Direction::send
                      ? nccl::api().ncclSend(data, bytes, nccl::kUint8, peer, comm, on)
                      : nccl::api().ncclRecv(data, bytes, nccl::kUint8, peer, comm, on);
      }
      // Also after a refusal, or the group stays open.
      const nccl::Result ending = nccl::api().ncclGroupEnd();
      nccl::check(refusal, "ncclSend or ncclRecv");
      nccl::check(ending, "ncclGroupEnd");
    });
  }

  [[nodiscard]] bool is_idle() const noexcept {
    const cu::ContextScope scope(gpu);
    return cu::loaded_driver().cuStreamQuery(stream.get()) == 0;
  }

  /// A send's kernel ends once NCCL's proxy thread has the data. ncclCommDestroy sends that, and
  /// ncclCommAbort drops it. Both last until the graphs that hold the communicator are destroyed,
  /// and until other communicators' kernels end, so each has a thread.
  void end(bool aborts) noexcept {
    const std::scoped_lock only_one(end_mutex);
    if (is_ending.exchange(true)) return;
    ended = run_apart([self = shared_from_this(), aborts] {
      // A caller who stays inside NCCL is held up by a full stream, which only the abort can drain.
      const std::unique_lock lock(self->mutex, 200ms);
      const cu::ContextScope scope(self->gpu);
      if (self->comm == nullptr) return;
      (aborts ? nccl::api().ncclCommAbort : nccl::api().ncclCommDestroy)(self->comm);
    });
  }

  const cu::Gpu& gpu;
  const std::shared_ptr<const void> memory;
  const std::shared_ptr<CUstream_st> stream = gpu.make_urgent_stream();
  std::atomic<nccl::Comm> comm = nullptr;
  std::shared_timed_mutex mutex;
  std::atomic<bool> is_in_graph = false;
  std::atomic<bool> is_ending = false;
  std::mutex end_mutex;
  std::future<void> ended;
};

class NcclBatch final : public Batch {
 public:
  NcclBatch(Communicator& queue, std::span<const Transfer> transfers)
      : queue_(queue), size_(transfers.size()), end_(queue.gpu.make_event(Runtime::Timing::off)) {
    queue.enqueue(transfers, queue.stream.get());
    end_->record(queue.stream.get());
  }
  NcclBatch(const NcclBatch&) = delete;
  NcclBatch& operator=(const NcclBatch&) = delete;
  ~NcclBatch() override {
    if (!end_->is_reached()) queue_.end(true);
  }

  /// A kernel also ends when it is aborted, and then the group has failed or is closed.
  BatchState poll() override { return {end_->is_reached() && !queue_.is_ending ? size_ : 0}; }

 private:
  Communicator& queue_;
  std::size_t size_;
  std::unique_ptr<Event> end_;
};

struct NcclEngine final : StreamEngine {
  explicit NcclEngine(int rank) : StreamEngine("nccl", rank, 0) {}
  NcclEngine(const NcclEngine&) = delete;
  NcclEngine& operator=(const NcclEngine&) = delete;
  ~NcclEngine() override { close(kFlushTime); }

  std::unique_ptr<Batch> start(int queue, std::span<const Transfer> transfers,
                               std::shared_ptr<const void> /*memory*/) override {
    return std::make_unique<NcclBatch>(*queues[queue], transfers);
  }
  void enqueue(int queue, std::span<const Transfer> transfers, Stream stream) override {
    queues[queue]->enqueue(transfers, stream);
  }
  void enqueue_sum(int queue, std::span<float> values, Stream stream) override {
    queues[queue]->use(stream, [&] {
      SYMMEM_NCCL(ncclAllReduce, values.data(), values.data(), values.size(), nccl::kFloat32,
                  nccl::kSum, queues[queue]->comm, stream);
    });
  }
  [[nodiscard]] Stream stream_of(int queue) const override { return queues[queue]->stream.get(); }
  [[nodiscard]] std::uint32_t* word_of(int queue) const override { return words + queue; }

  std::string failure() override {
    for (const auto& queue : queues) {
      const std::shared_lock lock(queue->mutex, std::try_to_lock);
      nccl::Result state = nccl::kSuccess;
      if (lock && !queue->is_ending) nccl::api().ncclCommGetAsyncError(queue->comm, &state);
      if (state != nccl::kSuccess && state != nccl::kInProgress) {
        return nccl::api().ncclGetErrorString(state);
      }
    }
    return {};
  }

  void abort() noexcept override {
    for (const auto& queue : queues) queue->end(true);
  }

  void close(Duration patience) noexcept override {
    if (is_closed.exchange(true)) return;
    for (const auto& queue : queues) queue->end(!queue->is_idle());
    const Deadline deadline(patience);
    const Deadline with_graphs(kFlushTime);
    for (const auto& queue : queues) {
      while (queue->ended.wait_for(kPollInterval) != std::future_status::ready &&
             !deadline.has_passed() && !(queue->is_in_graph && with_graphs.has_passed())) {
      }
    }
  }

  std::vector<std::shared_ptr<Communicator>> queues;
  std::uint32_t* words = nullptr;
  std::atomic<bool> is_closed = false;
};

}  // namespace

std::shared_ptr<StreamEngine> StreamEngine::open(
    const Directory& directory, Device device, int queues, std::shared_ptr<const void> memory,
    const std::function<std::vector<Transfer>(int queue)>& connect) {
  const auto engine = std::make_shared<NcclEngine>(directory.rank);
  const cu::Gpu& gpu = cu::Gpu::get(device.index());
  const cu::ContextScope scope(gpu);
  for (int number = 0; number < queues; ++number) {
    nccl::UniqueId id{};
    // NCCL would wait in vain for a rank that lacks the library.
    directory.together([&] {
      try {
        nccl::api();
      } catch (const Error& error) {
        fail(error.code(), "GPUs on several hosts need NCCL: ", error.what());
      }
      if (directory.rank == 0) SYMMEM_NCCL(ncclGetUniqueId, &id);
    });
    decode(directory.gather(encode(id)).front(), id);
    directory.together([&] {
      const auto queue = std::make_shared<Communicator>(gpu, memory);
      std::future<void> ready = run_apart(
          [queue, id, rank = directory.rank, size = directory.size, transfers = connect(number)] {
            const cu::ContextScope on_this_thread(queue->gpu);
            nccl::Config config{.blocking = 1};
            nccl::Comm made = nullptr;
            SYMMEM_NCCL(ncclCommInitRankConfig, &made, size, id, rank, &config);
            queue->comm = made;
            queue->enqueue(transfers, queue->stream.get());
            queue->gpu.synchronize(queue->stream.get());
          });
      try {
        const bool is_ready = poll_until(directory.timeout, [&] {
          if (directory.while_waiting) directory.while_waiting();
          return ready.wait_for(kPollInterval) == std::future_status::ready;
        });
        if (!is_ready) {
          fail(ErrorCode::timeout, "NCCL did not connect the hosts within ",
               format_duration(directory.timeout),
               "; check NCCL_SOCKET_IFNAME, and see what NCCL_DEBUG=WARN says");
        }
        ready.get();
      } catch (const Error&) {
        queue->end(true);
        throw;
      }
      engine->queues.push_back(queue);
    });
  }
  directory.together([&] {
    void* words = nullptr;
    SYMMEM_CU(cuMemHostAlloc, &words, queues * sizeof(std::uint32_t),
              cu::kHostPortable | cu::kHostDeviceMap);
    std::fill_n(engine->words = static_cast<std::uint32_t*>(words), queues, 0);
  });
  return engine;
}

}  // namespace symmem::detail
