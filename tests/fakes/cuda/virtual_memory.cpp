// cuMemCreate and its family. Memory is a memfd, and a device address is a host address that stays
// inaccessible until access has been granted.

#include <cerrno>
#include <cstring>

#include "fakes/control.hpp"
#include "fakes/cuda/memory.hpp"

namespace symmem::fake {
namespace {

constexpr std::size_t kDeviceBytes = std::size_t{16} << 30;

void* make_inaccessible(Address at, std::size_t bytes) {
  return ::mmap(pointer(at), bytes, PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != 0 ? MAP_FIXED : 0), -1, 0);
}

bool is_granular(std::size_t bytes) {
  return bytes != 0 && bytes % kGranularity == 0;
}

int device_in(const AllocationProperties& properties) {
  require(properties.type == kAllocationPinned && properties.location.type == kLocationDevice);
  return physical_device(properties.location.id);
}

/// Calls `visit` on the mappings that make up the bytes exactly.
template <class Visit>
void for_each_mapping(Address start, std::size_t bytes, Visit visit) {
  for (Address at = start; at != start + bytes;) {
    const auto found = memory().ranges.find(at);
    demand(found != memory().ranges.end() && found->second.physical &&
               at + found->second.bytes <= start + bytes,
           "access is set on, and unmapping covers, whole mappings");
    at += found->second.bytes;
    visit(found->first, found->second);
  }
}

bool is_unmapped(Address start, std::size_t bytes) {
  const auto next = memory().ranges.lower_bound(start);
  return holder_of(memory().ranges, start) == nullptr &&
         (next == memory().ranges.end() || next->first >= start + bytes);
}

}  // namespace

Memory& memory() {
  return singleton<Memory>();
}

bool is_for_rdma(const void* at) {
  const std::lock_guard lock(driver_mutex());
  const auto* holder = holder_of(memory().ranges, address(at));
  return holder != nullptr && holder->second.physical && holder->second.physical->label.is_for_rdma;
}

bool loses_writes(int device, Address at) {
  const auto* holder = holder_of(memory().ranges, at);
  return holder != nullptr && holder->second.physical &&
         wiring(physical_device(device), holder->second.physical->label.device) ==
             Wiring::lost_writes;
}

std::shared_ptr<Physical> Physical::create(const Label& label, std::size_t contents) {
  const bool fabric = (label.handle_types & kHandleFabric) != 0;
  require(!fabric || variable("SYMMEM_FAKE_FABRIC", 0) != 0, kNotPermitted);
  auto created = std::make_shared<Physical>();
  created->label = label;
  created->file = make_file(contents + kLabelBytes);
  require(::pwrite(created->file.get(), &label, sizeof(label), static_cast<off_t>(contents)) > 0,
          kOperatingSystem);
  return created;
}

Result cuMemGetAllocationGranularity(std::size_t* granularity,
                                     const AllocationProperties* properties, int) {
  return call(__func__, [&] {
    device_in(*properties);
    *granularity = kGranularity;
  });
}

Result cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return call(__func__, [&] {
    const int device = physical_device(current_device());
    *free = *total = kDeviceBytes;
    // What other processes have mapped is out of sight.
    for (const auto& [start, range] : memory().ranges) {
      if (range.physical && range.physical->label.device == device)
        *free -= std::min(*free, range.bytes);
    }
  });
}

Result cuMemCreate(MemoryHandle* handle, std::size_t bytes, const AllocationProperties* properties,
                   unsigned long long flags) {
  return call(__func__, [&] {
    require(is_granular(bytes) && flags == 0);
    require(bytes <= kDeviceBytes, kOutOfMemory);
    const auto created = Physical::create(
        {bytes, properties->handle_types, device_in(*properties), properties->is_for_rdma != 0},
        bytes);
    // New device memory is not zeroed. Soiling all of it would make large buffers cost their size.
    const std::size_t soiled = kGranularity / 8;
    std::memset(FileView(created->file, 0, soiled).as<void>(), 0xCD, soiled);
    *handle = memory().handles.add(created);
  });
}

Result cuMemRelease(MemoryHandle handle) {
  return release_call(__func__, [&] { memory().handles.take(handle); });
}

Result cuMemExportToShareableHandle(void* shareable, MemoryHandle handle, int type,
                                    unsigned long long flags) {
  return call(__func__, [&] {
    const Physical& exported = *memory().handles.at(handle);
    require((exported.label.handle_types & type) != 0 && flags == 0);
    if (type == kHandleFabric) {
      const FileName name = FileName::of(exported.file);
      std::memcpy(shareable, &name, sizeof(name));
      return;
    }
    const int descriptor = ::fcntl(exported.file.get(), F_DUPFD_CLOEXEC, 0);
    require(descriptor >= 0, kOperatingSystem);
    *static_cast<int*>(shareable) = descriptor;
  });
}

Result cuMemImportFromShareableHandle(MemoryHandle* handle, void* shareable, int type) {
  return call(__func__, [&] {
    auto imported = std::make_shared<Physical>();
    if (type == kHandleFabric) {
      FileName name{};
      std::memcpy(&name, shareable, sizeof(name));
      imported->file = name.open();
      require(imported->file || errno == EMFILE, kInvalidHandle);
    } else {
      imported->file = UniqueFd(::fcntl(static_cast<int>(address(shareable)), F_DUPFD_CLOEXEC, 0));
    }
    require(static_cast<bool>(imported->file), kOperatingSystem);
    const auto label_at = static_cast<off_t>(size_of(imported->file) - Physical::kLabelBytes);
    require(::pread(imported->file.get(), &imported->label, sizeof(imported->label), label_at) > 0);
    require((imported->label.handle_types & type) != 0);
    require(type != kHandleFabric || imported->label.fabric == variable("SYMMEM_FAKE_FABRIC", 0),
            kInvalidHandle);
    *handle = memory().handles.add(imported);
  });
}

Result cuMemAddressReserve(Address* start, std::size_t bytes, std::size_t alignment, Address,
                           unsigned long long flags) {
  return call(__func__, [&] {
    require(is_granular(bytes) && (alignment & (alignment - 1)) == 0 && flags == 0);
    const std::size_t slack = std::max(alignment, kGranularity);
    void* wide = make_inaccessible(0, bytes + slack);
    require(wide != MAP_FAILED, kOutOfMemory);
    const std::size_t before = -address(wide) % slack;
    *start = address(wide) + before;
    if (before != 0) ::munmap(wide, before);
    ::munmap(pointer(*start + bytes), slack - before);
    memory().reservations.try_emplace(*start, bytes);
  });
}

Result cuMemAddressFree(Address start, std::size_t bytes) {
  return release_call(__func__, [&] {
    const auto found = memory().reservations.find(start);
    demand(found != memory().reservations.end() && found->second.bytes == bytes,
           "addresses are freed as they were reserved");
    demand(is_unmapped(start, bytes), "addresses are unmapped before they are freed");
    ::munmap(pointer(start), bytes);
    memory().reservations.erase(found);
  });
}

Result cuMemMap(Address start, std::size_t bytes, std::size_t offset, MemoryHandle handle,
                unsigned long long flags) {
  return call(__func__, [&] {
    const auto& physical = memory().handles.at(handle);
    const auto* reserved = holder_of(memory().reservations, start);
    require(reserved != nullptr && start + bytes <= reserved->first + reserved->second.bytes);
    require(start % kGranularity == 0 && flags == 0 && is_unmapped(start, bytes));
    require(offset == 0 && bytes == physical->label.bytes, kNotSupported);
    if (physical->label.device == Physical::kMulticast) demand_complete(*physical);
    require(::mmap(pointer(start), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, physical->file.get(),
                   0) != MAP_FAILED,
            kOutOfMemory);
    memory().ranges.try_emplace(start, bytes, "mapping").first->second.physical = physical;
  });
}

Result cuMemUnmap(Address start, std::size_t bytes) {
  return release_call(__func__, [&] {
    for_each_mapping(start, bytes, [](Address at, const Range&) { memory().ranges.erase(at); });
    make_inaccessible(start, bytes);
  });
}

Result cuMemSetAccess(Address start, std::size_t bytes, const AccessDescriptor* descriptors,
                      std::size_t count) {
  return call(__func__, [&] {
    require(count > 0);
    for_each_mapping(start, bytes, [&](Address at, Range& range) {
      for (std::size_t i = 0; i < count; ++i) {
        const auto& [location, access] = descriptors[i];
        require(location.type == kLocationDevice && access == kAccessReadWrite);
        require(
            wiring(physical_device(location.id), range.physical->label.device) != Wiring::no_access,
            kInvalidDevice);
        range.devices.insert(location.id);
      }
      // Only multimem instructions may use a multicast address.
      if (range.physical->label.device == Physical::kMulticast) return;
      if (range.devices.size() == 1 && loses_writes(*range.devices.begin(), at)) {
        // Its writes go to private copies of the pages.
        require(::mmap(pointer(at), range.bytes, PROT_NONE, MAP_PRIVATE | MAP_FIXED,
                       range.physical->file.get(), 0) != MAP_FAILED,
                kOutOfMemory);
      }
      ::mprotect(pointer(at), range.bytes, PROT_READ | PROT_WRITE);
    });
  });
}

}  // namespace symmem::fake
