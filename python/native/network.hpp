#pragma once

#include <memory>
#include <string>

#include <nanobind/nanobind.h>

#include "network/engine.hpp"

namespace symmem::python {

/// The engine that `store._open_engine()` gives, as symmem/torch/_hosts.py has one; null if the
/// store has no such method. For a thread that does not hold the interpreter's lock.
std::shared_ptr<detail::Engine> open_python_engine(nanobind::handle store, const std::string& job,
                                                   int rank, int size, Duration timeout);

}  // namespace symmem::python
