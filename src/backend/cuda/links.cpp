#include "backend/links.hpp"

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/cuda/cuda_backend.hpp"
#include "backend/cuda/vmm.hpp"
#include "backend/together.hpp"
#include "bootstrap/agreement.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/gpu.hpp"
#include "runtime/vendor_library.hpp"
#include "support/errors.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

struct GpuCard {
  cu::Uuid uuid;
  /// Then NVLink joins it to every such GPU that it can map.
  bool is_on_switch;
};

std::optional<int> index_of(const cu::Uuid& wanted) {
  for (int index = 0; index < cu::driver_status().devices; ++index) {
    cu::Ordinal ordinal = 0;
    cu::Uuid uuid{};
    SYMMEM_CU(cuDeviceGet, &ordinal, index);
    SYMMEM_CU(cuDeviceGetUuid, &uuid, ordinal);
    if (uuid == wanted) return index;
  }
  return std::nullopt;
}

/// The driver's management library also sees the GPUs that CUDA_VISIBLE_DEVICES hides.
class Nvml {
 public:
  Nvml() {
    int (*start)() = nullptr;
    library_.resolve(start, "nvmlInit_v2");
    library_.resolve(find_, "nvmlDeviceGetHandleByUUID");
    library_.resolve(ask_, "nvmlDeviceGetP2PStatus");
    is_started_ = library_.problem().empty() && start() == 0;
  }

  [[nodiscard]] LinkKind kind_of_link(const cu::Uuid& from, const cu::Uuid& to) const {
    constexpr int kAtomics = 3;
    void* first = nullptr;
    void* second = nullptr;
    int obstacle = 0;
    if (!is_started_ || find_(spell(from).c_str(), &first) != 0 ||
        find_(spell(to).c_str(), &second) != 0 || ask_(first, second, kAtomics, &obstacle) != 0) {
      return LinkKind::unknown;
    }
    return obstacle == 0 ? LinkKind::nvlink : LinkKind::pcie;
  }

 private:
  static std::string spell(const cu::Uuid& uuid) {
    constexpr std::string_view kDigits = "0123456789abcdef";
    std::string text = "GPU";
    for (int index = 0; const unsigned char byte : uuid.bytes) {
      if (index != 2 && index <= 10 && index % 2 == 0) text += '-';
      text += {kDigits[byte / 16], kDigits[byte % 16]};
      ++index;
    }
    return text;
  }

  VendorLibrary library_{{"libnvidia-ml.so.1"}};
  int (*find_)(const char* uuid, void** device) = nullptr;
  int (*ask_)(void* from, void* to, int capability, int* obstacle) = nullptr;
  bool is_started_ = false;
};

GpuLink describe_link_to(const GpuCard& peer, const GpuCard& own, int own_index) {
  if (const std::optional<int> index = index_of(peer.uuid)) return describe_link(own_index, *index);
  if (own.is_on_switch && peer.is_on_switch) return {LinkKind::nvlink};
  static const Nvml& nvml = *new Nvml;  // Never unloaded, as it leaves threads.
  return {nvml.kind_of_link(own.uuid, peer.uuid)};
}

/// What a rank writes to its word on every peer.
constexpr std::uint32_t kTrialMark = 0x5EED1E55;

}  // namespace

GpuLink describe_link(int from, int to) {
  if (from == to) return {LinkKind::same_gpu};
  const auto has = [&](int attribute) {
    std::array<cu::Ordinal, 2> ends{};
    int value = 0;
    SYMMEM_CU(cuDeviceGet, &ends.front(), from);
    SYMMEM_CU(cuDeviceGet, &ends.back(), to);
    SYMMEM_CU(cuDeviceGetP2PAttribute, &value, attribute, ends.front(), ends.back());
    return value != 0;
  };
  if (!has(cu::kPeerAccess)) {
    return {LinkKind::pcie, false, false, "the driver offers no peer access between their GPUs"};
  }
  return {has(cu::kPeerNativeAtomics) ? LinkKind::nvlink : LinkKind::pcie};
}

GpuLinks try_links(Step& step, const MapperContext& context) {
  const int rank = context.team.rank();
  const int size = context.team.size();
  const cu::Gpu& gpu = cu::Gpu::get(context.device.index());
  const cu::ContextScope scope(gpu);
  const GpuCard own{gpu.uuid(), gpu.attribute(cu::kAttributeMulticast) != 0 ||
                                    (cu::shareable_handle_types(gpu) & cu::kHandleFabric) != 0};
  const std::vector<GpuCard> cards = gather_values(step, own);

  std::vector<std::uint32_t> words(size);
  const std::size_t bytes = size * sizeof(std::uint32_t);
  const std::unique_ptr<Allocator> allocator = kCudaBackend.make_allocator(context.device);
  const std::shared_ptr<Segment> segment = allocator->allocate(allocator->granularity());
  gpu.zero_now(segment->data(), bytes);
  const SegmentImporter import = offer_segment(step, context, segment);

  std::vector<std::shared_ptr<Segment>> mapped;
  std::vector<GpuLink> row(size);
  together(step, [&] {
    for (int peer = 0; peer < size; ++peer) {
      GpuLink& link = row[peer] = describe_link_to(cards[peer], own, gpu.index());
      if (!link.has_peer_access) continue;
      try {
        mapped.push_back(peer == rank ? segment : import(peer));
      } catch (const Error& error) {
        if (link.kind == LinkKind::same_gpu || error.code() == ErrorCode::out_of_memory) throw;
        link.has_peer_access = false;
        link.fault = error.what();
        continue;
      }
      // Unlike a copy, which the driver may route through the host, it takes a kernel's way.
      gpu.write_value(reinterpret_cast<std::uint32_t*>(mapped.back()->data()) + rank, kTrialMark,
                      gpu.service_stream());
      // At once, so that no later error unmaps the memory under the write.
      gpu.synchronize(gpu.service_stream());
    }
  });
  gpu.copy_now(segment->data(), words.data(), bytes);

  WireWriter findings;
  findings.put(words);
  for (const GpuLink& link : row) {
    findings.put(link.kind);
    findings.put(link.has_peer_access);
    findings.put(link.fault);
  }
  GpuLinks links(size);
  std::vector<std::vector<std::uint32_t>> arrived;
  for (int from = 0; const Message& message : step.gather({findings.bytes()})) {
    WireReader theirs(message.bytes);
    theirs.get(arrived.emplace_back());
    for (int to = 0; to < size; ++to) {
      GpuLink& link = links.at(from, to);
      theirs.get(link.kind);
      theirs.get(link.has_peer_access);
      theirs.get(link.fault);
    }
    ++from;
  }
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      GpuLink& link = links.at(from, to);
      if (!link.has_peer_access || arrived[to][from] == kTrialMark) continue;
      link.loses_writes = true;
      link.fault =
          "the driver offers peer access, but a test write did not arrive, as happens when the "
          "IOMMU or PCIe's ACS is on";
    }
  }
  return links;
}

}  // namespace symmem::detail
