#include "driver/fatbin.hpp"

#ifdef SYMMEM_FATBIN

asm(".pushsection .rodata\n"
    ".balign 16\n"
    "symmem_fatbin_begin:\n"
    ".incbin \"" SYMMEM_FATBIN
    "\"\n"
    "symmem_fatbin_end:\n"
    ".popsection\n");

extern "C" [[gnu::visibility("hidden")]] const std::byte symmem_fatbin_begin[], symmem_fatbin_end[];

#endif

namespace symmem::detail::cu {

std::span<const std::byte> fatbin() noexcept {
#ifdef SYMMEM_FATBIN
  return {+symmem_fatbin_begin, +symmem_fatbin_end};
#else
  return {};
#endif
}

}  // namespace symmem::detail::cu
