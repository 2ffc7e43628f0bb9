#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace symmem::detail {
struct KernelArguments;
}

// What tests can ask of the fake CUDA driver, NCCL and NVSHMEM. It all lives in the fake driver,
// which the other two link. A call that breaks a vendor's rule in a way that the real library
// would not report aborts the process. One mistake goes unseen: the host can read device memory.
//
// Variables:
//   SYMMEM_FAKE_DEVICES=N        how many GPUs there are; 8 by default
//   SYMMEM_FAKE_MULTIPROCESSORS=N  of each GPU; 8 by default
//   SYMMEM_FAKE_FIRST_DEVICE=N   the GPU that ordinal 0 names, as with CUDA_VISIBLE_DEVICES
//   SYMMEM_FAKE_MULTICAST=1      the GPUs are on an NVSwitch
//   SYMMEM_FAKE_MULTICAST_SLOTS=N  the multicast objects that a process can hold; 128 by default
//   SYMMEM_FAKE_LINKS=KIND       between the GPUs: nvlink, the default; pcie, which has no atomics;
//                                no_access; or lost_writes, where peer access is only claimed
//   SYMMEM_FAKE_BRIDGED=1        GPUs 2k and 2k + 1 have NVLink all the same
//   SYMMEM_FAKE_BAD_GPU=N        only the links into that GPU are of that kind
//   SYMMEM_FAKE_FABRIC=N         fabric handles can be made, and imported where N is the same
//   SYMMEM_FAKE_FAIL=NAME[:NTH]  as fail_call()
//   SYMMEM_FAKE_KERNEL_LOG=FILE  gets a line "loaded NAME" or "launched NAME" for each such event
//   SYMMEM_FAKE_NCCL_LOG=1       ncclAllReduce names its symmetric kernel, as NCCL's log does
//   SYMMEM_FAKE_NCCL_WRONG=1     ncclAllReduce gets one element wrong
//   SYMMEM_FAKE_DRIVER_VERSION, SYMMEM_FAKE_NCCL_VERSION, SYMMEM_FAKE_NVSHMEM_VERSION
//                                as 13000, 23203 and 30405, the defaults
namespace symmem::fake {

/// Fails the nth call from now, counted from 1, among the functions whose name starts with
/// `prefix`. A call that releases something does so all the same. An nth of 0 fails none.
void fail_call(std::string_view prefix, int nth = 1);
/// The function that the last fail_call() has hit; empty if it has hit none yet.
std::string failed_call();
/// Runs `action` at the start of every call of the function, on the caller's thread.
void on_call(std::string_view function, std::function<void()> action);
/// How often this process has called the function.
int calls_to(std::string_view function);

struct ProtocolLaunch {
  int device;
  /// Its place in SYMMEM_PROTOCOLS.
  std::size_t protocol;
  int blocks;
  const detail::KernelArguments* arguments;
};
/// Streams call `run` in place of the protocols that this thread launches, until it is set empty.
void divert_protocols(std::function<void(const ProtocolLaunch&)> run);
/// The GPU whose memory cuMemMap has put at the address; negative for any other address.
int device_holding(const void* at);

/// How many objects of each kind this process holds, leaving out kinds of which it holds none.
std::map<std::string, int> live_objects();

/// The physical devices on which this process has made a context.
std::set<int> devices_with_contexts();
/// Whether the memory at that address was made for a network card to reach.
bool is_for_rdma(const void* at);

/// The memory that an access to a multicast address reaches: one address for each device.
std::vector<std::byte*> multicast_members(const void* at);

}  // namespace symmem::fake
