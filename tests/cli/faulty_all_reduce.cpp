// Preloaded before libsymmem.so, to show that `check` and `bench` call that library, and notice a
// wrong result.

#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <string_view>

#include <symmem/collectives.hpp>
#include <symmem/norm.hpp>

namespace symmem {

/// Flips the lowest bit of the last float32 on the last rank. The command pools its verdicts in
/// other types. With TEST_FAULT=crash or hang, it does that instead.
Algorithm all_reduce(const Group& group, const ConstArrayRef& input, const ArrayRef& output,
                     ReduceOp op, const Options& options) {
  static const auto real = reinterpret_cast<decltype(&all_reduce)>(
      ::dlsym(RTLD_NEXT,
              "_ZN6symmem10all_reduceERKNS_5GroupERKNS_13BasicArrayRefIKvEERKNS3_IvEENS_"
              "8ReduceOpERKNS_7OptionsE"));
  if (const char* fault = std::getenv("TEST_FAULT")) {
    if (std::string_view(fault) == "crash") std::raise(SIGKILL);
    ::pause();
  }
  const Algorithm algorithm = real(group, input, output, op, options);
  if (output.type == DataType::float32 && output.count > 0 && group.rank() == group.size() - 1) {
    static_cast<std::byte*>(output.data)[(output.count - 1) * sizeof(float)] ^= std::byte{1};
  }
  return algorithm;
}

/// Makes the last float32 on the last rank a thousandth too large.
Algorithm all_reduce_rms_norm(const Group& group, ConstArrayRef input, ArrayRef output,
                              const RmsNorm& norm, const Options& options) {
  static const auto real = reinterpret_cast<decltype(&all_reduce_rms_norm)>(
      ::dlsym(RTLD_NEXT,
              "_ZN6symmem19all_reduce_rms_normERKNS_5GroupENS_13BasicArrayRefIKvEENS3_IvEERKNS_"
              "7RmsNormERKNS_7OptionsE"));
  const Algorithm algorithm = real(group, input, output, norm, options);
  if (output.type == DataType::float32 && output.count > 0 && group.rank() == group.size() - 1) {
    static_cast<float*>(output.data)[output.count - 1] *= 1.001F;
  }
  return algorithm;
}

}  // namespace symmem
