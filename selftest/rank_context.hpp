#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <symmem/symmem.hpp>

#include "runtime/runtime.hpp"

namespace symmem::selftest {

using detail::Graph;

inline bool spans_hosts(const Group& group) noexcept {
  return !group.engine().empty();
}

inline bool has_graphs(const Group& group) noexcept {
  return group.device().is_cuda();
}

/// The ranks whose memory this rank can reach, in order.
std::vector<int> team_of(const Group& group);
/// The one `distance` places on in a ring of those.
int neighbour(const Group& group, int distance);

/// What one rank needs to drive a group, the same on the host and on a GPU.
///
/// When ranks are threads on one GPU, a driver call that allocates or frees may wait for a peer's
/// kernel, which in turn waits for this rank. So allocate and capture first, then meet_on_host(),
/// and only then start collectives. Nothing is freed before the destructor, which should follow the
/// last collective of every rank.
class RankContext {
 public:
  explicit RankContext(const Group& group);
  RankContext(const RankContext&) = delete;
  RankContext& operator=(const RankContext&) = delete;
  ~RankContext();

  [[nodiscard]] const Group& group() const noexcept { return group_; }
  [[nodiscard]] const detail::Runtime& runtime() const noexcept { return runtime_; }
  /// This rank's own non-blocking stream; null on the host.
  [[nodiscard]] Stream stream() const noexcept { return stream_.get(); }
  /// Default options, on stream().
  [[nodiscard]] Options options() const noexcept { return {.stream = stream()}; }

  /// Ordinary memory of the group's device, aligned to 256 bytes.
  [[nodiscard]] std::span<std::byte> allocate(std::size_t bytes);

  /// Both wait for the stream's earlier work and for the copy. Neither looks at the group's health.
  void upload(void* destination, std::span<const std::byte> source) const {
    copy_now(source.data(), destination, source.size());
  }
  [[nodiscard]] std::vector<std::byte> download(const void* source, std::size_t bytes) const;
  /// In stream order.
  void fill(void* destination, std::size_t bytes, std::byte value) const {
    runtime_.fill(destination, value, bytes, stream());
  }
  /// Waits for the stream, then throws the group's failure if it has one.
  void synchronize() const { group_.synchronize(stream()); }
  /// Collective: a barrier that runs no kernel.
  void meet_on_host();

  /// Records what `enqueue` puts on stream(), without running it. GPU only.
  [[nodiscard]] Graph capture(const std::function<void()>& enqueue);
  /// In stream order.
  void replay(const Graph& graph) const { graph(stream()); }

 private:
  void copy_now(const void* source, void* destination, std::size_t bytes) const;

  Group group_;
  const detail::Runtime& runtime_;
  Pool token_pool_;
  std::vector<Buffer<std::byte>> tokens_;
  std::shared_ptr<CUstream_st> stream_;
  std::vector<std::shared_ptr<std::byte>> allocations_;
  std::vector<Graph> graphs_;
};

}  // namespace symmem::selftest
