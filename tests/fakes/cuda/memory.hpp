#pragma once

#include <map>
#include <memory>
#include <set>

#include "fakes/cuda/call.hpp"
#include "fakes/shared_file.hpp"

// The fake driver's address space. Callers hold the driver's mutex.
namespace symmem::fake {

/// What a handle stands for. Its file holds the memory, if any, and then a page with a Label.
struct Physical {
  struct Label {
    std::size_t bytes;
    int handle_types;
    /// The physical device that holds the memory; kMulticast for a multicast object.
    int device;
    bool is_for_rdma = false;
    int fabric = variable("SYMMEM_FAKE_FABRIC", 0);
  };
  static constexpr int kMulticast = -1;
  static constexpr std::size_t kLabelBytes = 4096;

  /// A new object, whose file has `contents` bytes before its label.
  static std::shared_ptr<Physical> create(const Label& label, std::size_t contents);

  UniqueFd file;
  Label label = {};
  Counted counted{"physical memory"};
  /// For a multicast object, the slots of the devices that were added through this handle.
  std::map<int, Counted> slots;
};

/// Addresses that the GPU may know: a mapping, or what cuMemAlloc or cuMemHostAlloc returned.
struct Range {
  Range(std::size_t size, const char* kind) : bytes(size), counted(kind) {}

  std::size_t bytes;
  /// Null unless the range was made by cuMemMap.
  std::shared_ptr<Physical> physical;
  /// The ordinals that may access it.
  std::set<int> devices;
  bool on_host = false;
  /// For a multicast mapping, the bound memory that it has reached so far, by binding.
  std::map<int, FileView> members;
  Counted counted;
};

struct Reservation {
  explicit Reservation(std::size_t size) : bytes(size) {}

  std::size_t bytes;
  Counted counted{"address reservation"};
};

struct Memory {
  Handles<MemoryHandle, Physical> handles;
  std::map<Address, Reservation> reservations;
  std::map<Address, Range> ranges;
};

Memory& memory();

/// The entry of `ranges` or `reservations` that holds the address, or null.
template <class Map>
typename Map::value_type* holder_of(Map& map, Address at) {
  auto found = map.upper_bound(at);
  if (found == map.begin()) return nullptr;
  --found;
  return at - found->first < found->second.bytes ? &*found : nullptr;
}

/// Aborts unless every device has been added to the object: the real driver would wait for ever.
void demand_complete(const Physical& multicast);

/// Whether that ordinal's writes to the address go nowhere.
bool loses_writes(int device, Address at);

/// Aborts unless the device may access all of the bytes: a real GPU would lose its context.
void demand_access(int device, const void* start, std::size_t bytes);

}  // namespace symmem::fake
