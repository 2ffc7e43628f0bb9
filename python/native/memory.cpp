// Buffer and Pool.

#include "memory.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>

#include <symmem/allocator.h>

#include "api/bindings.hpp"
#include "module.hpp"
#include "support/text.hpp"
#include "waiting.hpp"

namespace symmem::python {
namespace {

using namespace nb::literals;
using detail::reject;

using Shape = nb::typed<nb::tuple, int, nb::ellipsis>;

int dlpack_device_type(Device device) {
  return device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value;
}

template <class Framework>
nb::object lend(nb::handle self) {
  const auto& array = nb::cast<const Array&>(self);
  const std::vector<std::size_t> shape(array.layout.shape.begin(), array.layout.shape.end());
  return nb::ndarray<Framework>(array.data, shape.size(), shape.data(), self, nullptr,
                                std::bit_cast<nb::dlpack::dtype>(to_dlpack(array.layout.type)),
                                dlpack_device_type(array.device), array.device.index())
      .cast(nb::rv_policy::reference);
}

/// The buffer is valid in the order of its own stream, which the consumer cannot be made to follow.
nb::object export_capsule(nb::pointer_and_handle<Array> self, const nb::kwargs& request) {
  if (request.attr("get")("copy").is(nb::bool_(true))) {
    throw nb::buffer_error("a Buffer lends its memory; copy the array that is made from it");
  }
  return lend<nb::array_api>(self.h).attr("__dlpack__")("max_version"_a =
                                                            request.attr("get")("max_version"));
}

nb::object export_to_numpy(nb::pointer_and_handle<Array> self, nb::handle dtype, nb::handle copy) {
  if (self.p->device.is_cuda()) {
    throw nb::type_error("the buffer is on a GPU; use cupy.from_dlpack or torch.from_dlpack");
  }
  const DataType type = self.p->layout.type;
  constexpr std::array kInNumpy{kDLBool, kDLInt, kDLUInt, kDLFloat, kDLComplex};
  if (std::ranges::count(kInNumpy, to_dlpack(type).code) == 0) {
    raise_type_error("NumPy has no ", to_string(type), "; use torch.from_dlpack, or view() the ",
                     "buffer as uint", 8 * size_of(type), " for its bits");
  }
  return nb::module_::import_("numpy").attr("array")(
      lend<nb::numpy>(self.h), dtype, "copy"_a = copy.is_none() ? nb::handle(Py_False) : copy);
}

Array view_as(const Array& array, nb::handle shape, DTypeLike dtype, std::size_t offset) {
  Array view = array;
  view.layout = Layout::read(shape, dtype);
  const std::size_t bytes = view.layout.bytes();
  const std::size_t room = array.layout.bytes();
  if (offset > room || bytes > room - offset) {
    reject(bytes, " bytes from byte ", offset, " pass the end of a buffer of ", room);
  }
  view.data += offset;
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.layout.type) != 0) {
    reject("the view is not aligned to the size of ", to_string(view.layout.type));
  }
  if (array.own.data() != nullptr) view.own = array.own.slice(offset, bytes);
  return view;
}

/// The allocator's table finds the buffer by its address for as long as the result lives.
Array list_in_allocator(const Array& array) {
  Array listed = array;
  detail::add_to_allocator(array.own, detail::Holds::one_array);
  listed.keeps_alive.reset(array.data, [](void* data) { symmem_free(data, 0, 0, nullptr); });
  return listed;
}

void bind_buffer(nb::module_& module) {
  nb::class_<Array>(module, "Buffer",
                    "A contiguous array in symmetric memory, which it lends through DLPack.")
      .def_prop_ro("shape",
                   [](const Array& self) { return Shape(nb::tuple(nb::cast(self.layout.shape))); })
      .def_prop_ro("dtype", [](const Array& self) { return to_string(self.layout.type); })
      .def_prop_ro("device", [](const Array& self) { return name_of(self.device); })
      .def_prop_ro("nbytes", [](const Array& self) { return self.layout.bytes(); })
      .def_prop_ro("pointer",
                   [](const Array& self) { return reinterpret_cast<std::uintptr_t>(self.data); })
      .def("view", &view_as, "shape"_a, "dtype"_a, "byte_offset"_a = 0,
           "The same memory with another shape or type.")
      .def("__dlpack__", &export_capsule,
           nb::sig("def __dlpack__(self, **request: object) -> typing.Any"))
      .def("__dlpack_device__",
           [](const Array& self) {
             return std::tuple(dlpack_device_type(self.device), self.device.index());
           })
      .def("__array__", &export_to_numpy, "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__repr__", [](const Array& self) {
        const nb::str shape = nb::repr(nb::tuple(nb::cast(self.layout.shape)));
        return detail::concat("<Buffer ", shape.c_str(), " of ", to_string(self.layout.type),
                              " on ", name_of(self.device), ">");
      });
}

void bind_pool(nb::module_& module) {
  nb::class_<PoolStatistics>(module, "PoolStatistics")
      .def_ro("used_bytes", &PoolStatistics::used_bytes)
      .def_ro("peak_used_bytes", &PoolStatistics::peak_used_bytes)
      .def_ro("reserved_bytes", &PoolStatistics::reserved_bytes)
      .def_ro("segments", &PoolStatistics::segments)
      .def_ro("allocations", &PoolStatistics::allocations)
      .def_ro("cache_hits", &PoolStatistics::cache_hits);
  nb::class_<Pool>(module, "Pool", "A caching allocator of memory that groups can share.")
      .def(
          "__init__",
          [](Pool* self, DeviceLike device, std::string_view backend,
             std::optional<std::size_t> limit) {
            new (self) Pool({read_device(device), detail::parse_backend(backend, "backend"),
                             limit.value_or(PoolOptions().limit)});
          },
          "device"_a = "cpu", nb::kw_only(), "backend"_a = "auto", "limit"_a = nb::none())
      .def("allocate", &allocate, "shape"_a, "dtype"_a = "float32", nb::kw_only(),
           "stream"_a = nb::none(), "Local. The contents start unspecified.")
      .def(
          "trim", [](const Pool& self) { wait([&] { self.trim(); }); },
          "Returns every unused segment to the backend.")
      .def(
          "set_limit",
          [](const Pool& self, std::size_t bytes) { wait([&] { self.set_limit(bytes); }); },
          "nbytes"_a)
      .def("statistics", &Pool::statistics)
      .def_prop_ro("device", [](const Pool& self) { return name_of(self.device()); })
      .def_prop_ro("backend", [](const Pool& self) { return to_string(self.backend()); });
}

}  // namespace

Layout Layout::read(nb::handle shape, DTypeLike dtype) {
  Layout layout{{}, read_type(dtype)};
  if (std::int64_t length = 0; nb::try_cast(shape, length)) {
    layout.shape = {length};
  } else if (!nb::try_cast(shape, layout.shape)) {
    reject_type("shape", "an int or a sequence of ints", shape);
  }
  auto bytes = static_cast<std::int64_t>(size_of(layout.type));
  for (const std::int64_t length : layout.shape) {
    if (length < 0) reject("the shape has a length of ", length, "; use 0 or more");
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(length, 1), &bytes)) {
      reject("the shape overflows the size of memory; check its lengths");
    }
  }
  return layout;
}

std::size_t Layout::count() const noexcept {
  return std::reduce(shape.begin(), shape.end(), std::size_t{1}, std::multiplies());
}

Array allocate(const Pool& pool, nb::handle shape, DTypeLike dtype, StreamLike stream) {
  const Layout layout = Layout::read(shape, dtype);
  Stream on = read_stream(stream).value_or(nullptr);
  return Array::of(wait([&] { return pool.allocate<std::byte>(layout.bytes(), on); }), layout);
}

void bind_memory(nb::module_& module) {
  bind_buffer(module);
  bind_pool(module);

  // For symmem.torch.
  module.def("_list_in_allocator", &list_in_allocator, "buffer"_a);
  module.def(
      "_is_in_allocator",
      [](std::uintptr_t address) {
        return detail::is_in_allocator(reinterpret_cast<const void*>(address));
      },
      "address"_a);
  module.def(
      "_find_in_allocator",
      [](std::uintptr_t address, std::size_t bytes, StreamLike stream) -> std::optional<Array> {
        const auto buffer = detail::find_in_allocator(reinterpret_cast<const void*>(address), bytes,
                                                      read_stream(stream).value_or(nullptr));
        if (!buffer) return std::nullopt;
        return Array::of(*buffer, {{std::ssize(*buffer)}, DataType::uint8});
      },
      "address"_a, "nbytes"_a, "stream"_a.none());
}

}  // namespace symmem::python
