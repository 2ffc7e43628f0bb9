// symmem._core: the library's API, for Python.

#include "module.hpp"

#include <array>
#include <exception>

#include <symmem/symmem.hpp>

#include "arguments.hpp"
#include "support/text.hpp"
#include "waiting.hpp"

namespace symmem::python {
namespace {

using namespace nb::literals;

void raise_in_python(const std::exception_ptr& exception, void* error_type) {
  constexpr std::array kCodes{"invalid_argument", "mismatch",      "timeout",     "peer_lost",
                              "aborted",          "out_of_memory", "unavailable", "system"};
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    const std::string_view text = error.what();
    const nb::object message =
        nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
    if (error.code() == ErrorCode::invalid_argument) {
      PyErr_SetObject(PyExc_ValueError, message.ptr());
      return;
    }
    const nb::handle type(static_cast<PyObject*>(error_type));
    const nb::object rank = error.rank() == Error::kNoRank ? nb::none() : nb::cast(error.rank());
    const nb::object raised = type(message, kCodes[static_cast<std::size_t>(error.code())], rank);
    PyErr_SetObject(type.ptr(), raised.ptr());
  }
}

void bind_backends(nb::module_& module) {
  nb::class_<BackendInfo>(module, "BackendInfo", "Whether a backend can be used here.")
      .def_prop_ro("name", [](const BackendInfo& info) { return to_string(info.backend); })
      .def_ro("available", &BackendInfo::available)
      .def_ro("version", &BackendInfo::version)
      .def_ro("reason", &BackendInfo::reason, "Why it is unavailable, and how to get it.")
      .def_ro("limits", &BackendInfo::limits, "What it cannot do with the version found.")
      .def("__repr__", [](const BackendInfo& info) {
        return detail::concat("<backend ", to_string(info.backend), ": ",
                              info.available ? "available" : info.reason, ">");
      });
  module.def(
      "backend_info",
      [](std::string_view name) { return backend_info(detail::parse_backend(name, "backend")); },
      "backend"_a = "auto", "Looks for one backend, or for the best. Creates no CUDA context.");
  module.def("backends", &backends, "Every backend, available or not.");
  module.def("is_cuda_available", &is_cuda_available);
  module.def("is_nccl_available", &is_nccl_available);
  module.def("is_nvshmem_available", &is_nvshmem_available);
  module.def("device_count", &device_count, "The number of CUDA devices; 0 without a driver.");
  module.def(
      "has_multicast_support",
      [](DeviceLike device) { return has_multicast_support(read_device(device)); }, "device"_a,
      "Whether the device could be part of a multicast address.");
  module.def("local_rank", &local_rank, "The launcher's rank for this process on its machine.");
  module.def("_version", &version);
}

}  // namespace
}  // namespace symmem::python

NB_MODULE(_core, module) {
  using namespace symmem::python;
  // Objects that are alive at exit are no fault, and the library prints nothing unasked.
  nb::set_leak_warnings(false);
  nb::object error_type = nb::module_::import_("symmem._types").attr("Error");
  nb::register_exception_translator(raise_in_python, error_type.release().ptr());
  bind_backends(module);
  bind_memory(module);
  bind_window(module);
  bind_group(module);
  bind_mem_pool(module);
  bind_requests(module);
  bind_collectives(module);
  bind_model_operations(module);
  bind_exchange(module);
}
