#include "backend/cuda/vmm.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <utility>

#include "runtime/cuda/driver.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail::cu {
namespace {

AllocationProperties properties(const Gpu& gpu, int handle_types) {
  // So that NCCL can register it with a network card.
  const bool is_for_rdma = gpu.attribute(kAttributeRdmaWithVirtualMemory) != 0;
  return {
      kAllocationPinned, handle_types, {kLocationDevice, gpu.index()}, nullptr, 0, is_for_rdma, {}};
}

void set_access(const Gpu& gpu, Address start, std::size_t bytes) {
  const AccessDescriptor access{{kLocationDevice, gpu.index()}, kAccessReadWrite};
  SYMMEM_CU(cuMemSetAccess, start, bytes, &access, 1);
}

void map_at(const Gpu& gpu, const Physical& physical, Address start, std::size_t bytes) {
  SYMMEM_CU(cuMemMap, start, bytes, 0, physical.handle(), 0);
  try {
    set_access(gpu, start, bytes);
  } catch (...) {
    loaded_driver().cuMemUnmap(start, bytes);
    throw;
  }
}

std::byte* map(const Gpu& gpu, const Physical& physical, std::size_t bytes) {
  Address start = 0;
  SYMMEM_CU(cuMemAddressReserve, &start, bytes, 0, 0, 0);
  try {
    map_at(gpu, physical, start, bytes);
  } catch (...) {
    loaded_driver().cuMemAddressFree(start, bytes);
    throw;
  }
  return pointer(start);
}

/// Then a trial must fail, and would show as an error in a user's run of compute-sanitizer.
bool lacks_imex_channels() {
  return ::access("/dev/nvidiactl", F_OK) == 0 &&
         ::access("/dev/nvidia-caps-imex-channels", F_OK) != 0;
}

bool fabric_handles_work(const Gpu& gpu) {
  try {
    if (gpu.attribute(kAttributeFabricHandles) == 0 || lacks_imex_channels()) return false;
    const Physical trial =
        Physical::create(gpu, allocation_granularity(gpu), kHandlePosix | kHandleFabric);
    Physical::import(trial.offer(kHandleFabric));
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Physical Physical::create(const Gpu& gpu, std::size_t bytes, int handle_types) {
  const AllocationProperties wanted = properties(gpu, handle_types);
  MemoryHandle handle = 0;
  const Result result = driver().cuMemCreate(&handle, bytes, &wanted, 0);
  if (result == kOutOfMemory) {
    fail(ErrorCode::out_of_memory, "cannot allocate ", format_size(bytes), " on CUDA device ",
         gpu.index(), ": it is out of memory; free some, or ask for less");
  }
  if (result != kSuccess) fail_with_result(result, "cuMemCreate");
  return Physical(handle);
}

Physical Physical::import(const Message& offer) {
  MemoryHandle handle = 0;
  if (offer.descriptor) {
    // The driver takes the descriptor's number in place of a pointer.
    SYMMEM_CU(cuMemImportFromShareableHandle, &handle, pointer(offer.descriptor->get()),
              kHandlePosix);
  } else {
    FabricHandle fabric{};
    decode(offer.bytes, fabric);
    SYMMEM_CU(cuMemImportFromShareableHandle, &handle, &fabric, kHandleFabric);
  }
  return Physical(handle);
}

Physical::~Physical() {
  if (handle_ != 0) loaded_driver().cuMemRelease(handle_);
}

Message Physical::offer(int handle_type) const {
  FabricHandle fabric{};
  if (handle_type == kHandleFabric) {
    SYMMEM_CU(cuMemExportToShareableHandle, &fabric, handle_, kHandleFabric, 0);
    return {encode(fabric)};
  }
  const StandardDescriptorGuard guard;
  int descriptor = -1;
  SYMMEM_CU(cuMemExportToShareableHandle, &descriptor, handle_, kHandlePosix, 0);
  ::fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  return {encode(fabric), std::make_shared<const UniqueFd>(descriptor)};
}

MappedMemory::MappedMemory(const Gpu& gpu, Physical physical, std::size_t bytes)
    : Reservation(map(gpu, physical, bytes), bytes), gpu_(gpu), physical_(std::move(physical)) {}

MappedMemory::~MappedMemory() {
  const ContextScope scope(gpu_);
  detach();
  loaded_driver().cuMemAddressFree(address(data()), size());
}

void MappedMemory::detach() noexcept {
  if (physical_.handle() == 0) return;
  const ContextScope scope(gpu_);
  loaded_driver().cuMemUnmap(address(data()), size());
  const Physical released = std::move(physical_);
}

void MappedMemory::attach() {
  const ContextScope scope(gpu_);
  if (physical_.handle() == 0) attach(Physical::create(gpu_, size(), shareable_handle_types(gpu_)));
}

void MappedMemory::attach(Physical physical) {
  if (physical_.handle() != 0) return;
  map_at(gpu_, physical, address(data()), size());
  physical_ = std::move(physical);
}

void MappedMemory::grant_access(const Gpu& gpu) const {
  set_access(gpu, address(data()), size());
}

std::size_t allocation_granularity(const Gpu& gpu) {
  const AllocationProperties wanted = properties(gpu, kHandlePosix);
  std::size_t granularity = 0;
  SYMMEM_CU(cuMemGetAllocationGranularity, &granularity, &wanted, kGranularityRecommended);
  return granularity;
}

int shareable_handle_types(const Gpu& gpu) {
  static std::mutex mutex;
  static std::map<int, int> by_device;
  const std::scoped_lock lock(mutex);
  int& types = by_device[gpu.index()];
  if (types == 0) types = kHandlePosix | (fabric_handles_work(gpu) ? kHandleFabric : 0);
  return types;
}

}  // namespace symmem::detail::cu
