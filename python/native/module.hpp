#pragma once

#include <nanobind/nanobind.h>

namespace symmem::python {

void bind_memory(nanobind::module_& module);
void bind_group(nanobind::module_& module);
void bind_mem_pool(nanobind::module_& module);
void bind_window(nanobind::module_& module);
void bind_requests(nanobind::module_& module);
void bind_collectives(nanobind::module_& module);
void bind_model_operations(nanobind::module_& module);
void bind_exchange(nanobind::module_& module);

}  // namespace symmem::python
