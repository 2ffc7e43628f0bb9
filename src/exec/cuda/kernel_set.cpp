#include "exec/cuda/kernel_set.hpp"

#include <map>
#include <mutex>
#include <string>

#include "driver/driver.hpp"
#include "driver/fatbin.hpp"
#include "exec/cuda/kernel_abi.hpp"
#include "support/errors.hpp"

namespace symmem::detail {
namespace {

cu::Module load_module(const cu::Gpu& gpu, const void* fatbin) {
  cu::Module module = nullptr;
  try {
    SYMMEM_CU(cuModuleLoadData, &module, fatbin);
  } catch (const Error& error) {
    fail(ErrorCode::unavailable, "the kernels do not load on CUDA device ", gpu.index(), " (",
         gpu.name(), "): ", error.what(), "; update the driver, or build symmem with ",
         gpu.attribute(cu::kAttributeComputeMajor), gpu.attribute(cu::kAttributeComputeMinor),
         " in SYMMEM_CUDA_ARCHITECTURES");
  }
  return module;
}

}  // namespace

const KernelSet& KernelSet::of(const cu::Gpu& gpu) {
  static std::mutex mutex;
  static auto& sets = *new std::map<int, KernelSet>;  // Outlives groups in static objects.
  const std::scoped_lock lock(mutex);
  auto found = sets.find(gpu.index());
  if (found == sets.end()) found = sets.emplace(gpu.index(), KernelSet(gpu)).first;
  return found->second;
}

KernelSet::KernelSet(const cu::Gpu& gpu) {
  const cu::Fatbins fatbins = cu::fatbins().value_or(cu::Fatbins{});
  cu::Module module = nullptr;
  // Looking a kernel up loads it, also when the driver loads lazily.
  const auto load = [&](const std::string& name, int threads) {
    Kernel kernel{nullptr, threads};
    SYMMEM_CU(cuModuleGetFunction, &kernel.function, module, ("symmem_" + name).c_str());
    return kernel;
  };
  bool has_sums = true;
  bool has_any = true;
  const auto add = [&](const std::string& name, int threads) {
    Variants& variants = protocols_.emplace_back();
    if (has_any) variants.any = load(name + "_any", threads);
    if (!has_sums) return;
    for (const DataType type : {DataType::float32, DataType::float16, DataType::bfloat16}) {
      variants.sums[static_cast<std::size_t>(type)] =
          load(concat(name, '_', to_string(type)), threads);
    }
  };
#define SYMMEM_ADD(name, threads) add(#name, threads);
  module = load_module(gpu, fatbins.reducing);
  SYMMEM_REDUCING_PROTOCOLS(SYMMEM_ADD)
  module = load_module(gpu, fatbins.floating);
  has_any = false;
  SYMMEM_FLOAT_PROTOCOLS(SYMMEM_ADD)
  module = load_module(gpu, fatbins.moving);
  has_any = true;
  has_sums = false;
  SYMMEM_MOVING_PROTOCOLS(SYMMEM_ADD)
#undef SYMMEM_ADD
  pad_operation_ = load("pad_operation", kPadThreads);
  count_rejection_ = load("count_rejection", 1);

  // Code for an older GPU lacks the instructions, and an older driver cannot capture such a launch.
  int architecture = 0;
  int driver_version = 0;
  SYMMEM_CU(cuFuncGetAttribute, &architecture, cu::kFunctionPtxVersion, pad_operation_.function);
  SYMMEM_CU(cuDriverGetVersion, &driver_version);
  has_sm90_launches_ = architecture >= 90 && driver_version >= 12030;
}

Kernel KernelSet::protocol(const Call& call) const noexcept {
  const Variants& variants = protocols_[static_cast<std::size_t>(call.protocol)];
  const Kernel sum = variants.sums[static_cast<std::size_t>(call.type)];
  return call.op == ReduceOp::sum && sum.function != nullptr ? sum : variants.any;
}

}  // namespace symmem::detail
