#pragma once

#include <symmem/symmem.hpp>

namespace symmem::python {

/// What a symmem.ExpertExchange holds.
struct Exchange {
  Group group;
  ExpertExchange exchange;
};

}  // namespace symmem::python
