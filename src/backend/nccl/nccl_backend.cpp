// The cuda backend's memory, mapped by NCCL's symmetric windows. A window takes a new segment of
// every rank; what cannot be one, and what an older NCCL cannot do, the CUDA driver does.

#include "backend/nccl/nccl_backend.hpp"

#include <memory>
#include <optional>

#include "backend/cuda/cuda_backend.hpp"
#include "backend/cuda/multicast.hpp"
#include "backend/cuda/vmm.hpp"
#include "backend/nccl/communicator.hpp"
#include "backend/together.hpp"
#include "support/errors.hpp"

namespace symmem::detail {
namespace nccl {
namespace {

[[noreturn]] void fail_without_symmetric_memory() {
  fail(ErrorCode::unavailable, "NCCL offers no symmetric memory for these GPUs: it needs peer ",
       "access among all of them, and neither NCCL_CUMEM_ENABLE nor NCCL_WIN_ENABLE set to 0");
}

/// 2.28 has no call for this, so it is read from the window, whose layout is private.
std::vector<std::byte*> read_peer_pointers(const cu::Gpu& gpu, WindowHandle window, int rank,
                                           int size) {
  // Without symmetric memory, the handle points to something else, on the host.
  Window228 contents{};
  if (gpu.can_reach(window)) gpu.copy_now(window, &contents, sizeof(contents));
  if (contents.rank != rank || contents.peer_index != rank || contents.stride_in_4_gib == 0) {
    fail_without_symmetric_memory();
  }
  std::vector<std::byte*> peers;
  peers.reserve(size);
  for (int peer = 0; peer < size; ++peer) {
    peers.push_back(contents.first_peer + (std::size_t{contents.stride_in_4_gib} << 32) * peer);
  }
  return peers;
}

class NcclMapper final : public Mapper {
 public:
  NcclMapper(Step& step, const MapperContext& context)
      : gpu_(cu::Gpu::get(context.device.index())),
        rank_(context.team.rank()),
        size_(context.team.size()),
        communicator_(std::make_shared<Communicator>(gpu_, context.timeout)),
        driver_mapper_(kCudaBackend.make_mapper(step, context)),
        driver_multicast_(step, gpu_, context.team, cu::kHandlePosix) {
    communicator_->open(step, context);
    multicast_obstacle_ = cu::why_no_multicast(step, gpu_);
  }
  ~NcclMapper() override { communicator_->give_back(); }

  [[nodiscard]] std::shared_ptr<const Mapping> map(
      Step& step, const std::shared_ptr<Segment>& segment) override {
    const std::optional<Communicator::Window> made = communicator_->register_window(step, segment);
    if (!made) return driver_mapper_->map(step, segment);
    const Communicator::Window& window = *made;
    // NCCL's mappings would end with a lent communicator, even under a running kernel.
    const bool has_pointers = api().version >= kWithPeerPointers && !communicator_->is_borrowed();
    auto mapping =
        std::make_shared<Mapping>(has_pointers ? Mapping{} : *driver_mapper_->map(step, segment));
    mapping->owners.resize(size_);
    if (has_pointers) mapping->owners[rank_] = segment;
    // Every rank's address lasts as long as the window.
    for (std::shared_ptr<const void>& owner : mapping->owners) {
      owner = std::make_shared<std::pair<Communicator::Use, std::shared_ptr<const void>>>(
          window.use, std::move(owner));
    }
    if (!has_pointers) return mapping;

    together(step, [&] {
      mapping->peers.resize(size_);
      if (size_ > 1) mapping->peers = peer_pointers(gpu_, window.handle, rank_, size_);
      // NCCL's is a second address, which a kernel could not mix with the first without a fence.
      mapping->peers[rank_] = segment->data();
    });
    if (api().version < kWithPointerCalls) {
      driver_multicast_.add_to(*mapping, step, segment);
      return mapping;
    }
    mapping->multicast_reason = cu::why_no_multicast(step, multicast_obstacle_, segment.get());
    if (mapping->multicast_reason.empty()) add_multicast(*mapping, step, window.handle);
    return mapping;
  }

  [[nodiscard]] Registry* registry() noexcept override { return communicator_.get(); }

 private:
  void add_multicast(Mapping& mapping, Step& step, WindowHandle window) {
    try {
      // It looks local, but the first call makes the multicast object, collectively.
      const auto pointer = std::make_shared<void*>();
      communicator_->run(step, "ncclGetLsaMultimemDevicePointer", [window, pointer] {
        return api().ncclGetLsaMultimemDevicePointer(window, 0, pointer.get());
      });
      together(step, [&] {
        if (*pointer != nullptr) return;
        fail(ErrorCode::unavailable, "NCCL has no multicast here; see NCCL_NVLS_ENABLE");
      });
      mapping.multicast = static_cast<std::byte*>(*pointer);
    } catch (const Error& error) {
      mapping.multicast_reason = multicast_obstacle_ = error.what();
    }
  }

  const cu::Gpu& gpu_;
  int rank_;
  int size_;
  std::shared_ptr<Communicator> communicator_;
  std::unique_ptr<Mapper> driver_mapper_;
  cu::Multicast driver_multicast_;
  std::string multicast_obstacle_;
};

}  // namespace

std::vector<std::byte*> peer_pointers(const cu::Gpu& gpu, WindowHandle window, int rank, int size) {
  const cu::ContextScope scope(gpu);
  if (window == nullptr) fail_without_symmetric_memory();
  if (api().version < kWithPointerCalls) return read_peer_pointers(gpu, window, rank, size);
  std::vector<std::byte*> peers;
  for (int peer = 0; peer < size; ++peer) {
    void* pointer = nullptr;
    SYMMEM_NCCL(ncclGetPeerDevicePointer, window, 0, peer, &pointer);
    if (pointer == nullptr) {
      fail(ErrorCode::unavailable, "NCCL has not mapped the memory of rank ", peer,
           "; it needs peer access among all GPUs, and NCCL_LSA_TEAM_SIZE unset");
    }
    peers.push_back(static_cast<std::byte*>(pointer));
  }
  return peers;
}

}  // namespace nccl

constexpr BackendEntry kNcclBackend{
    .backend = Backend::nccl,
    .on_gpu = true,
    .probe = [] { return require_gpu(nccl::inspect_library()); },
    .make_allocator = [](Device device) { return kCudaBackend.make_allocator(device); },
    .make_mapper = [](Step& step, const MapperContext& context) -> std::unique_ptr<Mapper> {
      return std::make_unique<nccl::NcclMapper>(step, context);
    },
    .why_no_suspension =
        "NCCL's windows hold on to their memory, and new ones would have other addresses"};

}  // namespace symmem::detail
