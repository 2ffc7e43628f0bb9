#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "bootstrap/board/directory.hpp"
#include "network/engine.hpp"

namespace symmem::detail {

/// An engine for GPUs. It has no tags: both ends of a transfer use one queue, whose batches run one
/// after the other, and end all at once.
class StreamEngine : public Engine {
 public:
  /// Collective. Makes each queue, and runs the batch that `connect(queue)` gives: later ones have
  /// no other peers, since a graph capture cannot connect. Those transfers lie in `memory`.
  static std::shared_ptr<StreamEngine> open(
      const Directory& directory, Device device, int queues, std::shared_ptr<const void> memory,
      const std::function<std::vector<Transfer>(int queue)>& connect);

  using Engine::Engine;

  virtual void enqueue(int queue, std::span<const Transfer> transfers, Stream stream) = 0;
  /// Collective. Sums over all ranks in place, in the engine's own order.
  virtual void enqueue_sum(int queue, std::span<float> values, Stream stream) = 0;
  /// The queue's own, which start() uses.
  [[nodiscard]] virtual Stream stream_of(int queue) const = 0;
  /// A word for each queue, in host memory that streams can write to. It is never freed.
  [[nodiscard]] virtual std::uint32_t* word_of(int queue) const = 0;
  /// Whether a graph has captured a batch.
  [[nodiscard]] virtual bool is_in_graph() const = 0;
  /// What has gone wrong with the network; empty if nothing.
  [[nodiscard]] virtual std::string failure() = 0;
  /// Soon ends all batches, those of later replays too. Does not wait.
  virtual void abort() noexcept = 0;
  /// Aborts the queues that are busy, and waits at most that long for what the others have sent to
  /// leave this process.
  virtual void close(Duration patience) noexcept = 0;
};

}  // namespace symmem::detail
