#include "driver/fatbin.hpp"

#ifdef SYMMEM_FATBIN_FOLDER

#define SYMMEM_EMBED(name)                                                               \
  asm(".pushsection .rodata\n.balign 16\nsymmem_" #name                                  \
      "_fatbin:\n.incbin \"" SYMMEM_FATBIN_FOLDER "/" #name ".fatbin\"\n.popsection\n"); \
  extern "C" [[gnu::visibility("hidden")]] const char symmem_##name##_fatbin[];

SYMMEM_EMBED(reducing)
SYMMEM_EMBED(floating)
SYMMEM_EMBED(moving)

#endif

namespace symmem::detail::cu {

std::optional<Fatbins> fatbins() noexcept {
#ifdef SYMMEM_FATBIN_FOLDER
  return Fatbins{symmem_reducing_fatbin, symmem_floating_fatbin, symmem_moving_fatbin};
#else
  return std::nullopt;
#endif
}

}  // namespace symmem::detail::cu
