#include "runtime/nvtx.hpp"

#include <dlfcn.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>

namespace symmem::detail::nvtx {
namespace {

using Function = void (*)();

/// A profiler may insist on every module of NVTX 3. By its number, from 1, a module has this many
/// functions, of which the first is unused.
constexpr std::array<unsigned, 7> kModuleSizes = {0, 16, 9, 15, 7, 16, 7};
constexpr std::size_t kLargestModule = 16;
constexpr std::size_t kCoreModule = 1;
constexpr std::size_t kRangePushA = 9;
constexpr std::size_t kRangePop = 11;

struct Module {
  std::array<Function, kLargestModule> functions;
  /// What the profiler is given: the address of each function, between two nulls.
  std::array<Function*, kLargestModule + 1> table;
};

std::array<Module, kModuleSizes.size()> modules = {};

int get_module_table(unsigned number, Function*** table, unsigned* size) {
  if (number == 0 || number >= modules.size()) return 0;
  Module& module = modules[number];
  for (unsigned index = 1; index < kModuleSizes[number]; ++index) {
    module.table[index] = &module.functions[index];
  }
  if (table != nullptr) *table = module.table.data();
  if (size != nullptr) *size = kModuleSizes[number];
  return 1;
}

const void* get_export_table(std::uint32_t id) {
  static constexpr struct Callbacks {
    std::size_t size = sizeof(Callbacks);
    decltype(&get_module_table) get = get_module_table;
  } kCallbacks;
  static constexpr struct Version {
    std::size_t size = sizeof(Version);
    std::uint32_t version = 3;
    std::uint32_t reserved = 0;
    void (*set_profilers_version)(std::uint32_t) = [](std::uint32_t) {};
  } kVersion;
  constexpr std::array<const void*, 4> kTablesById = {nullptr, &kCallbacks, nullptr, &kVersion};
  return id < kTablesById.size() ? kTablesById[id] : nullptr;
}

std::optional<Profiler> load_profiler() {
  const char* path = ::secure_getenv("NVTX_INJECTION64_PATH");
  void* library = path != nullptr && *path != '\0' ? ::dlopen(path, RTLD_LAZY) : nullptr;
  if (library == nullptr) return std::nullopt;
  const auto attach = reinterpret_cast<int (*)(decltype(&get_export_table))>(
      ::dlsym(library, "InitializeInjectionNvtx2"));
  if (attach == nullptr || attach(get_export_table) == 0) return std::nullopt;
  const auto& core = modules[kCoreModule].functions;
  if (core[kRangePushA] == nullptr || core[kRangePop] == nullptr) return std::nullopt;
  return Profiler{reinterpret_cast<decltype(Profiler::push)>(core[kRangePushA]),
                  reinterpret_cast<decltype(Profiler::pop)>(core[kRangePop])};
}

}  // namespace

const Profiler* find_profiler() {
  static const std::optional<Profiler> profiler = load_profiler();
  return profiler ? &*profiler : nullptr;
}

void Range::begin(const Profiler& profiler, std::string_view name) noexcept {
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), "symmem::%.*s", static_cast<int>(name.size()),
                name.data());
  profiler.push(text.data());
}

}  // namespace symmem::detail::nvtx
