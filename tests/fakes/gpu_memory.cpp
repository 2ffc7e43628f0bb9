#include "fakes/gpu_memory.hpp"

#include <algorithm>
#include <set>

#include "fakes/cuda/memory.hpp"

namespace symmem::fake {
namespace {

template <class... Parameters, class... Arguments>
Result quietly(Result (*function)(Parameters...), Arguments... arguments) {
  const InnerCalls inner;
  return function(arguments...);
}

template <class... Parameters, class... Arguments>
void must(Result (*function)(Parameters...), Arguments... arguments) {
  demand(quietly(function, arguments...) == kSuccess, "a vendor's library can use the driver");
}

MemoryHandle import(FileName name) {
  MemoryHandle handle = 0;
  const UniqueFd file = name.open();
  if (!file) throw Aborted{};  // Its owner has died since it offered the memory.
  must(cuMemImportFromShareableHandle, &handle, pointer(file.get()), kHandlePosix);
  return handle;
}

}  // namespace

int device_in_use() {
  Context context = nullptr;
  cuCtxGetCurrent(&context);
  demand(context != nullptr, "a context is current when NCCL or NVSHMEM is called");
  return current_device();
}

bool is_a_gpu_shared(Meeting& meeting) {
  const std::vector<int> gpus = meeting.all_gather(physical_device(device_in_use()));
  return std::set(gpus.begin(), gpus.end()).size() != gpus.size();
}

bool has_link(Meeting& meeting, Wiring kind) {
  const std::vector<int> gpus = meeting.all_gather(physical_device(device_in_use()));
  return std::ranges::any_of(gpus, [&](int from) {
    return std::ranges::any_of(gpus, [&](int to) { return wiring(from, to) == kind; });
  });
}

AddressRange::AddressRange(std::size_t bytes) : bytes_(bytes) {
  must(cuMemAddressReserve, &start_, bytes, 0, 0, 0);
}

AddressRange::~AddressRange() {
  while (!mapped_.empty()) unmap(mapped_.begin()->first);
  quietly(cuMemAddressFree, start_, bytes_);
}

bool AddressRange::map_new(std::size_t offset, std::size_t bytes) {
  const AllocationProperties properties{
      kAllocationPinned, kHandlePosix, {kLocationDevice, device_in_use()}, nullptr, 0, 0, {}};
  MemoryHandle handle = 0;
  if (quietly(cuMemCreate, &handle, bytes, &properties, 0) != kSuccess) return false;
  map(offset, bytes, handle);
  must(cuMemRelease, handle);
  return true;
}

void AddressRange::map(std::size_t offset, std::size_t bytes, FileName memory) {
  const MemoryHandle handle = import(memory);
  map(offset, bytes, handle);
  must(cuMemRelease, handle);
}

void AddressRange::map(std::size_t offset, std::size_t bytes, MemoryHandle handle) {
  const AccessDescriptor access{{kLocationDevice, device_in_use()}, kAccessReadWrite};
  must(cuMemMap, start_ + offset, bytes, 0, handle, 0);
  must(cuMemSetAccess, start_ + offset, bytes, &access, 1);
  mapped_[offset] = bytes;
}

void AddressRange::unmap(std::size_t offset) {
  quietly(cuMemUnmap, start_ + offset, mapped_.at(offset));
  mapped_.erase(offset);
}

FileName name_of_allocation(const void* start, std::size_t bytes) {
  const std::lock_guard lock(driver_mutex());
  const auto found = memory().ranges.find(address(start));
  demand(found != memory().ranges.end() && found->second.physical && found->second.bytes == bytes,
         "what is shared is a whole allocation of the virtual-memory API");
  return FileName::of(found->second.physical->file);
}

MulticastRange::MulticastRange(Meeting& meeting, std::size_t bytes)
    : device_(device_in_use()), range_(bytes) {
  FileName name{};
  if (meeting.rank == 0) {
    const MulticastProperties properties{static_cast<unsigned>(meeting.size), bytes, kHandlePosix,
                                         0};
    must(cuMulticastCreate, &handle_, &properties);
    const std::lock_guard lock(driver_mutex());
    name = FileName::of(memory().handles.at(handle_)->file);
  }
  name = meeting.all_gather(name).front();
  if (meeting.rank != 0) handle_ = import(name);
  must(cuMulticastAddDevice, handle_, device_);
  meeting.barrier();
  range_.map(0, bytes, handle_);
}

MulticastRange::~MulticastRange() {
  while (!bound_.empty()) unbind(bound_.begin()->first);
  quietly(cuMemRelease, handle_);
}

void MulticastRange::bind(std::size_t offset, const void* start, std::size_t bytes) {
  must(cuMulticastBindAddr, handle_, offset, address(start), bytes, 0);
  bound_[offset] = bytes;
}

void MulticastRange::unbind(std::size_t offset) {
  quietly(cuMulticastUnbind, handle_, device_, offset, bound_.at(offset));
  bound_.erase(offset);
}

}  // namespace symmem::fake
