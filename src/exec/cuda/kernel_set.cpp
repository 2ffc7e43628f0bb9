#include "exec/cuda/kernel_set.hpp"

#include <map>
#include <mutex>
#include <string>

#include "driver/driver.hpp"
#include "driver/fatbin.hpp"
#include "exec/cuda/kernel_abi.hpp"
#include "support/errors.hpp"

namespace symmem::detail {

const KernelSet& KernelSet::of(const cu::Gpu& gpu) {
  static std::mutex mutex;
  static auto& sets = *new std::map<int, KernelSet>;  // Outlives groups in static objects.
  const std::scoped_lock lock(mutex);
  auto found = sets.find(gpu.index());
  if (found == sets.end()) found = sets.emplace(gpu.index(), KernelSet(gpu)).first;
  return found->second;
}

KernelSet::KernelSet(const cu::Gpu& gpu) {
  cu::Module module = nullptr;
  try {
    SYMMEM_CU(cuModuleLoadData, &module, cu::fatbin().data());
  } catch (const Error& error) {
    fail(ErrorCode::unavailable, "the kernels do not load on CUDA device ", gpu.index(), " (",
         gpu.name(), "): ", error.what(), "; update the driver, or build symmem with ",
         gpu.attribute(cu::kAttributeComputeMajor), gpu.attribute(cu::kAttributeComputeMinor),
         " in SYMMEM_CUDA_ARCHITECTURES");
  }
  // Looking a kernel up loads it, also when the driver loads lazily.
  const auto load = [&](const std::string& name, int threads) {
    Kernel kernel{nullptr, threads};
    SYMMEM_CU(cuModuleGetFunction, &kernel.function, module, ("symmem_" + name).c_str());
    return kernel;
  };
  for (const Algorithm algorithm :
       {Algorithm::packet, Algorithm::one_shot, Algorithm::two_shot, Algorithm::staged}) {
    for (std::size_t reducer = 0; reducer < kReducers; ++reducer) {
      const std::string suffix = reducer + 1 == kReducers
                                     ? "any"
                                     : concat("sum_", to_string(static_cast<DataType>(reducer)));
      all_reduce_[static_cast<std::size_t>(algorithm)][reducer] =
          load(concat("all_reduce_", to_string(algorithm), '_', suffix),
               algorithm == Algorithm::packet ? kPacketThreads : kBulkThreads);
    }
  }
  barrier_ = load("barrier", kPacketThreads);
  pad_operation_ = load("pad_operation", kPadThreads);
  count_rejection_ = load("count_rejection", 1);
}

Kernel KernelSet::collective(const Call& call) const noexcept {
  if (call.operation == Operation::barrier) return barrier_;
  const bool is_float_sum = call.op == ReduceOp::sum && is_floating(call.type);
  return all_reduce_[static_cast<std::size_t>(call.algorithm)]
                    [is_float_sum ? static_cast<std::size_t>(call.type) : kReducers - 1];
}

}  // namespace symmem::detail
