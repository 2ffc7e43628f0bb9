#pragma once

#include <memory>
#include <string>

#include <symmem/types.hpp>

// How ranks on different machines find out whether their GPUs can map each other. No query tells
// that: it takes one NVLink partition, one IMEX domain and one IMEX channel. Defined in the GPU
// vendor's folder.
namespace symmem::detail {

struct FabricOffer {
  /// Empty if this process cannot share memory by fabric handles.
  std::string handle;
  /// The handle is good while this lives.
  std::shared_ptr<const void> memory;
};

SYMMEM_API FabricOffer offer_on_fabric(Device device);
/// Maps another process's offer, and lets go again.
bool can_map_from_fabric(Device device, const std::string& handle);
/// Whether the driver no longer knows an offer. A fault of this process's own says nothing of that.
bool is_gone_from_fabric(Device device, const std::string& handle);

}  // namespace symmem::detail
