// GPU memory from an arena in NVSHMEM's heap, which NVSHMEM has mapped on every PE.

#include "backend/nvshmem/nvshmem_backend.hpp"

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "backend/cuda/cuda_backend.hpp"
#include "backend/cuda/multicast.hpp"
#include "backend/nvshmem/world.hpp"
#include "backend/together.hpp"
#include "bootstrap/agreement.hpp"
#include "support/errors.hpp"

namespace symmem::detail {
namespace nvshmem {
namespace {

class NvshmemAllocator final : public Allocator {
 public:
  explicit NvshmemAllocator(const cu::Gpu& gpu) noexcept : gpu_(gpu) {}

  [[nodiscard]] std::size_t granularity() const override { return Arena::kGranularity; }
  [[nodiscard]] std::size_t available() const override { return arena().available(); }
  [[nodiscard]] std::shared_ptr<Segment> allocate(std::size_t bytes) const override {
    return arena().allocate(bytes);
  }

 private:
  [[nodiscard]] Arena& arena() const {
    Arena* found = World::get().arena();
    if (found != nullptr && &found->gpu() == &gpu_) return *found;
    fail(ErrorCode::unavailable, "NVSHMEM has no memory on CUDA device ", gpu_.index(),
         " yet; form a group on the nvshmem backend before allocating");
  }

  const cu::Gpu& gpu_;
};

class NvshmemMapper final : public Mapper {
 public:
  NvshmemMapper(Step& step, const MapperContext& context)
      : rank_(context.team.rank()),
        pes_(World::get().join(step, context)),
        arena_(*World::get().arena()) {
    const cu::ContextScope scope(arena_.gpu());
    together(step, [&] {
      for (const int pe : pes_) {
        bases_.push_back(static_cast<std::byte*>(api().nvshmem_ptr(arena_.base(), pe)));
        if (bases_.back() != nullptr) continue;
        fail(ErrorCode::unavailable, "NVSHMEM has not mapped the memory of rank ",
             bases_.size() - 1,
             "; it needs peer access among the GPUs, and NVSHMEM_DISABLE_P2P unset");
      }
    });
    multicast_obstacle_ = cu::why_no_multicast(step, arena_.gpu());
    if (multicast_obstacle_.empty()) find_multicast(step, context);
  }

  [[nodiscard]] std::shared_ptr<const Mapping> map(
      Step& step, const std::shared_ptr<Segment>& segment) override {
    constexpr std::size_t kNone = ~std::size_t{0};
    const std::size_t own = segment ? segment->data() - arena_.base() : kNone;
    const std::vector<std::size_t> offsets = gather_values(step, own);
    auto mapping = std::make_shared<Mapping>();
    for (int rank = 0; rank < std::ssize(offsets); ++rank) {
      const bool is_given = offsets[rank] != kNone;
      std::byte* base = rank == rank_ ? arena_.base() : bases_[rank];
      mapping->peers.push_back(is_given ? base + offsets[rank] : nullptr);
      // No rank leaves the step, and frees its segment, before all have done this.
      mapping->owners.push_back(rank == rank_ ? segment
                                : is_given    ? arena_.hold(base, offsets[rank])
                                              : nullptr);
    }
    if (!multicast_obstacle_.empty()) {
      mapping->multicast_reason = multicast_obstacle_;
    } else if (std::ranges::count(offsets, own) != std::ssize(offsets)) {
      mapping->multicast_reason =
          "the ranks' segments lie at different places in NVSHMEM's heap; allocate alike on every "
          "rank";
    } else {
      mapping->multicast = multicast_base_ + own;
    }
    return mapping;
  }

 private:
  void find_multicast(Step& step, const MapperContext& context) {
    try {
      const TeamHandle team = World::get().team_of(step, context, pes_);
      together(step, [&] {
        multicast_base_ = static_cast<std::byte*>(api().nvshmemx_mc_ptr(team, arena_.base()));
        if (multicast_base_ != nullptr) return;
        fail(ErrorCode::unavailable, "NVSHMEM has no multicast here; see NVSHMEM_DISABLE_NVLS");
      });
    } catch (const Error& error) {
      multicast_obstacle_ = error.what();
    }
  }

  int rank_;
  std::vector<int> pes_;
  Arena& arena_;
  /// By rank, where its arena is mapped.
  std::vector<std::byte*> bases_;
  std::byte* multicast_base_ = nullptr;
  std::string multicast_obstacle_;
};

}  // namespace
}  // namespace nvshmem

constexpr BackendEntry kNvshmemBackend{
    .backend = Backend::nvshmem,
    .on_gpu = true,
    .probe = [] { return require_gpu(nvshmem::inspect_library()); },
    .make_allocator = [](Device device) -> std::unique_ptr<Allocator> {
      return std::make_unique<nvshmem::NvshmemAllocator>(cu::Gpu::get(device.index()));
    },
    .make_mapper = [](Step& step, const MapperContext& context) -> std::unique_ptr<Mapper> {
      return std::make_unique<nvshmem::NvshmemMapper>(step, context);
    },
    .why_no_suspension = "NVSHMEM's heap keeps its memory until the process ends"};

}  // namespace symmem::detail
