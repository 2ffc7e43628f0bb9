#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <string>
#include <vector>

#include "exec/cpu/simd/kernels.hpp"
#include "exec/cpu/simd/levels.hpp"
#include "support/ascii.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail::simd {
namespace {

#if defined(SYMMEM_WIDE_SIMD)

/// Older clangs do not know this feature by name.
bool has_f16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

/// Must ask for every feature that CMakeLists.txt enables for the level.
std::vector<const Kernels*> detect_levels() {
  __builtin_cpu_init();
  std::vector<const Kernels*> levels;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("bmi2")) {
    levels.push_back(&kAvx512);
  }
  if (__builtin_cpu_supports("avx2") && has_f16c()) levels.push_back(&kAvx2);
  levels.push_back(&kSse2);
  return levels;
}

#elif defined(__x86_64__)

std::vector<const Kernels*> detect_levels() {
  return {&kSse2};
}

#else

std::vector<const Kernels*> detect_levels() {
  return {&kNeon};
}

#endif

}  // namespace

std::span<const Kernels* const> supported_levels() {
  // Never freed, so that a group can still be made while the program's statics are destroyed.
  static const auto* levels = new std::vector(detect_levels());
  return *levels;
}

const Kernels& select_level() {
  constexpr const char* kVariable = "SYMMEM_SIMD";
  const std::string text = environment(kVariable).value_or("auto");
  std::string wanted = to_lower(trim(text));
  std::erase(wanted, '-');

  std::string choices = "auto";
  for (const Kernels* level : supported_levels()) {
    if (wanted == "auto" || wanted == level->name) return *level;
    choices += concat(", ", level->name);
  }
  reject(kVariable, ": '", text, "' is not an instruction set of this CPU; choose from ", choices);
}

}  // namespace symmem::detail::simd
