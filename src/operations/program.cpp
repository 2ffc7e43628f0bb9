// Compiles every family's protocols for the CPU, and embeds their kernels.
#include "exec/program.hpp"

#include "exec/cpu/cpu_machine.hpp"
#include "operations/protocols.hpp"

#ifdef SYMMEM_KERNELS_FOLDER
#define SYMMEM_EMBED(family)                                                               \
  asm(".pushsection .rodata\n.balign 16\nsymmem_" #family                                  \
      "_image:\n.incbin \"" SYMMEM_KERNELS_FOLDER "/" #family ".fatbin\"\n.popsection\n"); \
  extern "C" [[gnu::visibility("hidden")]] const char symmem_##family##_image[];
SYMMEM_MODULES(SYMMEM_EMBED)
#define SYMMEM_IMAGE(family) symmem_##family##_image
#else
#define SYMMEM_IMAGE(family) nullptr
#endif

namespace symmem::detail {
namespace {

/// Packets take as long as a few function calls, so those protocols are compiled in one piece.
template <auto kRun>
[[gnu::flatten]] bool run_flat(const CpuMachine& machine, const Call& call, const Remote& remote) {
  return kRun(machine, call, remote);
}

template <auto kRun, bool kIsSmall>
constexpr auto entry_of() {
  if constexpr (kIsSmall) {
    return run_flat<kRun>;
  } else {
    return kRun;
  }
}

constexpr bool is_small(std::string_view protocol) {
  return protocol == "reduce_packet" || protocol == "move_packet";
}

#define SYMMEM_NAME(function, ...) function,
enum class ProtocolIndex : std::uint8_t { SYMMEM_PROTOCOLS(SYMMEM_NAME) };

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): `function` is a template.
#define SYMMEM_DEFINE(function, threads, variants)                            \
  constexpr Protocol protocols::function{                                     \
      #function, static_cast<std::size_t>(ProtocolIndex::function),           \
      entry_of<detail::function<CpuMachine>, is_small(#function)>(), threads, \
      KernelVariants::variants};
// NOLINTEND(bugprone-macro-parentheses)
SYMMEM_PROTOCOLS(SYMMEM_DEFINE)

std::span<const Module> all_modules() noexcept {
#define SYMMEM_ADDRESS(function, ...) &protocols::function,
#define SYMMEM_LIST(family)                                 \
  static constexpr const Protocol* family##_protocols[] = { \
      SYMMEM_PROTOCOLS_##family(SYMMEM_ADDRESS)};
#define SYMMEM_MODULE(family) {SYMMEM_IMAGE(family), family##_protocols},
  SYMMEM_MODULES(SYMMEM_LIST)
  static constexpr Module kModules[] = {SYMMEM_MODULES(SYMMEM_MODULE)};
  return kModules;
}

}  // namespace symmem::detail
