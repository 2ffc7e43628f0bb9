// The shipped protocols on the counting machine. See plain_accesses.hpp for how it is compiled.

#include <array>

#include "operations/protocols.hpp"
#include "traffic/machine.hpp"

namespace symmem::traffic {

void run_protocol(std::size_t protocol, const Machine& machine,
                  const detail::KernelArguments& arguments) {
#define SYMMEM_ADDRESS(name, ...) detail::name<Machine>,
  static constexpr std::array kProtocols{SYMMEM_PROTOCOLS(SYMMEM_ADDRESS)};
#undef SYMMEM_ADDRESS
  kProtocols.at(protocol)(machine, arguments.call, arguments.remote());
}

}  // namespace symmem::traffic
