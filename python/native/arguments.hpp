#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <symmem/types.hpp>

#include "support/errors.hpp"

namespace symmem::python {

namespace nb = nanobind;

template <class... Parts>
[[noreturn]] void raise_type_error(const Parts&... parts) {
  throw nb::type_error(detail::concat(parts...).c_str());
}

[[noreturn]] void reject_type(const char* name, const char* wanted, nb::handle given);

/// An argument that is converted inside the call, where a bad one is counted as a rejection.
template <class T>
struct Late {
  nb::handle object;

  [[nodiscard]] T get(const char* name) const {
    T value{};
    if (!nb::try_cast(object, value)) reject_type(name, wanted(), object);
    return value;
  }

 private:
  static constexpr const char* wanted() {
    if constexpr (std::is_same_v<T, bool>) return "a bool";
    if constexpr (std::is_unsigned_v<T>) return "an int that is not negative";
    if constexpr (std::is_integral_v<T>) return "an int";
    if constexpr (std::is_floating_point_v<T>) return "a number";
    if constexpr (std::is_same_v<T, std::string_view>) return "a str";
    return "a sequence of the right kind";
  }
};

// Objects that are read by the functions below. They differ in their annotations.
struct ArrayLike : nb::handle {};
struct DTypeLike : nb::handle {};
struct DeviceLike : nb::handle {};
struct StreamLike : nb::handle {};
struct Timeout : nb::handle {};

/// "cpu", "cuda", "cuda:1", or anything that prints so.
Device read_device(DeviceLike device);
std::string name_of(Device device);
/// An address, or an object with `__cuda_stream__`, `cuda_stream` or `ptr`.
std::optional<Stream> read_stream(StreamLike stream);
/// Seconds, a timedelta, or text such as "500ms".
std::optional<Duration> read_timeout(Timeout timeout);

/// The index of `text` among `names`.
std::size_t read_choice(std::string_view text, std::initializer_list<std::string_view> names,
                        const char* what);

}  // namespace symmem::python

namespace nanobind::detail {

template <class T>
struct type_caster<symmem::python::Late<T>> {
  NB_TYPE_CASTER(symmem::python::Late<T>, make_caster<T>::Name)

  bool from_python(handle source, std::uint32_t, cleanup_list*) noexcept {
    value.object = source;
    return true;
  }
};

#define SYMMEM_ANNOTATE(Type, annotation)                                    \
  template <>                                                                \
  struct type_caster<symmem::python::Type> {                                 \
    NB_TYPE_CASTER(symmem::python::Type, const_name(annotation))             \
    bool from_python(handle source, std::uint32_t, cleanup_list*) noexcept { \
      value = {source};                                                      \
      return true;                                                           \
    }                                                                        \
  };
SYMMEM_ANNOTATE(ArrayLike, "symmem._types.ArrayLike")
SYMMEM_ANNOTATE(DTypeLike, "symmem._types.DTypeLike")
SYMMEM_ANNOTATE(DeviceLike, "symmem._types.DeviceLike")
SYMMEM_ANNOTATE(StreamLike, "symmem._types.StreamLike")
SYMMEM_ANNOTATE(Timeout, "symmem._types.Timeout")
#undef SYMMEM_ANNOTATE

}  // namespace nanobind::detail
