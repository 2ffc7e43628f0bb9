#include "network/nccl_engine.hpp"

#include <chrono>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "backend/nccl/nccl_api.hpp"
#include "bootstrap/polling.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/gpu.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

using namespace std::chrono_literals;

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

  /// Collective. NCCL's set-up has no deadline, so it runs apart.
  void connect(const Directory& directory, nccl::UniqueId id, const std::vector<Transfer>& first) {
    auto ready = run_apart(
        [=, this, self = shared_from_this(), rank = directory.rank, size = directory.size] {
          const cu::ContextScope scope(gpu);
          void* pinned = nullptr;
          SYMMEM_CU(cuMemHostAlloc, &pinned, sizeof(*word), cu::kHostPortable | cu::kHostDeviceMap);
          word = new (pinned) std::uint32_t{0};
          nccl::Config config{.blocking = 1};
          nccl::Comm made = nullptr;
          SYMMEM_NCCL(ncclCommInitRankConfig, &made, size, id, rank, &config);
          comm = made;
          enqueue(first, stream.get());
          gpu.synchronize(stream.get());
        });
    const auto has_ended = [&] {
      if (directory.while_waiting) directory.while_waiting();
      return ready.wait_for(kPollInterval) == std::future_status::ready;
    };
    if (!poll_until(directory.timeout, has_ended)) {
      fail(ErrorCode::timeout, "NCCL did not connect the hosts within ",
           format_duration(directory.timeout),
           "; check NCCL_SOCKET_IFNAME, and see what NCCL_DEBUG=WARN says");
    }
    ready.get();
    is_connected = true;
  }

  [[nodiscard]] bool is_idle() const noexcept {
    const cu::ContextScope scope(gpu);
    return is_connected && cu::loaded_driver().cuStreamQuery(stream.get()) == 0;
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
  std::uint32_t* word = nullptr;
  bool is_connected = false;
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
  [[nodiscard]] std::uint32_t* word_of(int queue) const override { return queues[queue]->word; }

  [[nodiscard]] bool is_in_graph() const override {
    return std::ranges::any_of(queues, [](const auto& queue) { return queue->is_in_graph.load(); });
  }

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
    const auto make_id = [&] {
      try {
        nccl::api();
      } catch (const Error& error) {
        fail(error.code(), "GPUs on several hosts need NCCL: ", error.what());
      }
      if (directory.rank == 0) SYMMEM_NCCL(ncclGetUniqueId, &id);
      return encode(id);
    };
    decode(directory.together(make_id).front(), id);
    directory.together([&] {
      const auto queue = engine->queues.emplace_back(std::make_shared<Communicator>(gpu, memory));
      queue->connect(directory, id, connect(number));
      return "";
    });
  }
  return engine;
}

}  // namespace symmem::detail
