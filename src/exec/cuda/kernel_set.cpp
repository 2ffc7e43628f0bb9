#include "exec/cuda/kernel_set.hpp"

#include <map>
#include <mutex>
#include <string>

#include "exec/cuda/kernel_abi.hpp"
#include "runtime/cuda/driver.hpp"
#include "support/arithmetic.hpp"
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
  cu::Module module = nullptr;
  // Looking a kernel up loads it, also when the driver loads lazily.
  const auto load = [&](const std::string& name, int threads) {
    Kernel kernel{nullptr, threads};
    SYMMEM_CU(cuModuleGetFunction, &kernel.function, module, ("symmem_" + name).c_str());
    return kernel;
  };
  for (const Module& family : all_modules()) {
    module = load_module(gpu, family.image);
    for (const Protocol* protocol : family.protocols) {
      const auto load_variant = [&](std::string_view variant) {
        return load(concat(protocol->name, '_', variant), protocol->threads);
      };
      Variants& variants = protocols_.emplace_back();
      if (protocol->variants != KernelVariants::floating) variants.any = load_variant("any");
      if (protocol->variants == KernelVariants::moving) continue;
      for (const DataType type : kModelFloats) {
        variants.sums[static_cast<std::size_t>(type)] = load_variant(to_string(type));
      }
    }
    if (&family != all_modules().data()) continue;
    pad_operation_ = load("pad_operation", kPadThreads);
    count_rejection_ = load("count_rejection", 1);
  }

  // Code for an older GPU lacks the instructions, and an older driver cannot capture such a launch.
  int architecture = 0;
  int driver_version = 0;
  SYMMEM_CU(cuFuncGetAttribute, &architecture, cu::kFunctionPtxVersion, pad_operation_.function);
  SYMMEM_CU(cuDriverGetVersion, &driver_version);
  has_sm90_launches_ = architecture >= 90 && driver_version >= 12030;
}

Kernel KernelSet::protocol(const Protocol& protocol, const Call& call) const noexcept {
  const Variants& variants = protocols_[protocol.index];
  const Kernel sum = variants.sums[static_cast<std::size_t>(call.type)];
  return call.op == ReduceOp::sum && sum.function != nullptr ? sum : variants.any;
}

}  // namespace symmem::detail
