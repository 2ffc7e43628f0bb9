#include "selftest/rank_context.hpp"

#include <algorithm>
#include <new>

#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/gpu.hpp"

namespace symmem::selftest {
namespace {

namespace cu = detail::cu;

constexpr std::align_val_t kAlignment{256};

cu::ContextScope enter(const Group& group) {
  return cu::ContextScope(cu::Gpu::get(group.device().index()));
}

void copy_now(const Group& group, Stream stream, const void* source, void* destination,
              std::size_t bytes) {
  if (!group.device().is_cuda()) {
    std::copy_n(static_cast<const std::byte*>(source), bytes, static_cast<std::byte*>(destination));
    return;
  }
  const auto scope = enter(group);
  // A pageable copy holds staging memory that other threads need; it must not wait for a kernel.
  SYMMEM_CU(cuStreamSynchronize, stream);
  if (bytes == 0) return;
  SYMMEM_CU(cuMemcpyAsync, cu::address(destination), cu::address(source), bytes, stream);
  SYMMEM_CU(cuStreamSynchronize, stream);
}

}  // namespace

std::vector<int> team_of(const Group& group) {
  std::vector<int> team;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (group.hosts()[rank] == group.hosts()[group.rank()]) team.push_back(rank);
  }
  return team;
}

int neighbour(const Group& group, int distance) {
  const std::vector<int> team = team_of(group);
  const std::ptrdiff_t place = std::ranges::find(team, group.rank()) - team.begin();
  return team[(place + distance % std::ssize(team) + std::ssize(team)) % std::ssize(team)];
}

RankContext::RankContext(const Group& group)
    : group_(group),
      token_pool_(PoolOptions{.device = group.device(), .backend = group.backend()}) {
  if (!group_.device().is_cuda()) return;
  const auto scope = enter(group_);
  SYMMEM_CU(cuStreamCreate, &stream_, cu::kStreamNonBlocking);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has already found the driver and GPU.
RankContext::~RankContext() {
  if (!group_.device().is_cuda()) {
    for (std::byte* memory : allocations_) ::operator delete(memory, kAlignment);
    return;
  }
  const auto scope = enter(group_);
  const cu::Driver& driver = cu::driver();
  driver.cuStreamSynchronize(stream_);
  for (Graph graph : graphs_) driver.cuGraphExecDestroy(graph);
  for (std::byte* memory : allocations_) driver.cuMemFree(cu::address(memory));
  driver.cuStreamDestroy(stream_);
}

std::span<std::byte> RankContext::allocate(std::size_t bytes) {
  if (group_.device().is_cuda()) {
    const auto scope = enter(group_);
    cu::Address address = 0;
    SYMMEM_CU(cuMemAlloc, &address, std::max<std::size_t>(bytes, 1));
    allocations_.push_back(cu::pointer(address));
  } else {
    allocations_.push_back(static_cast<std::byte*>(::operator new(bytes, kAlignment)));
  }
  return {allocations_.back(), bytes};
}

void RankContext::upload(void* destination, std::span<const std::byte> source) const {
  copy_now(group_, stream_, source.data(), destination, source.size());
}

std::vector<std::byte> RankContext::download(const void* source, std::size_t bytes) const {
  std::vector<std::byte> result(bytes);
  copy_now(group_, stream_, source, result.data(), bytes);
  return result;
}

void RankContext::fill(void* destination, std::size_t bytes, std::byte value) const {
  if (!group_.device().is_cuda()) {
    std::fill_n(static_cast<std::byte*>(destination), bytes, value);
  } else if (bytes > 0) {
    const auto scope = enter(group_);
    SYMMEM_CU(cuMemsetD8Async, cu::address(destination), std::to_integer<unsigned char>(value),
              bytes, stream_);
  }
}

void RankContext::meet_on_host() {
  // Only a block's first rendezvous is collective, so each meeting takes a block never used before.
  tokens_.push_back(token_pool_.allocate<std::byte>(1));
  group_.rendezvous(tokens_.back(), options());
}

Graph RankContext::capture(const std::function<void()>& enqueue) {
  const auto end_capture = [&](cu::Graph* recorded) {
    const auto scope = enter(group_);
    return cu::driver().cuStreamEndCapture(stream_, recorded);
  };
  {
    // Not held over `enqueue`: the scope relaxes the capture mode, which would hide unsafe calls.
    const auto scope = enter(group_);
    SYMMEM_CU(cuStreamBeginCapture, stream_, cu::kCaptureModeThreadLocal);
  }
  cu::Graph recorded = nullptr;
  try {
    enqueue();
  } catch (...) {
    if (end_capture(&recorded) == cu::kSuccess) cu::driver().cuGraphDestroy(recorded);
    throw;
  }
  if (const cu::Result result = end_capture(&recorded); result != cu::kSuccess) {
    cu::fail_with_result(result, "cuStreamEndCapture");
  }

  const auto scope = enter(group_);
  Graph graph = nullptr;
  const cu::Result result = cu::driver().cuGraphInstantiateWithFlags(&graph, recorded, 0);
  cu::driver().cuGraphDestroy(recorded);
  if (result != cu::kSuccess) cu::fail_with_result(result, "cuGraphInstantiateWithFlags");
  graphs_.push_back(graph);
  return graph;
}

void RankContext::replay(Graph graph) const {
  const auto scope = enter(group_);
  SYMMEM_CU(cuGraphLaunch, graph, stream_);
}

}  // namespace symmem::selftest
