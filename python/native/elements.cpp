#include "elements.hpp"

#include <algorithm>
#include <array>

#include "support/text.hpp"

namespace symmem::python {
namespace {

constexpr std::array kDlpackTypes{
#define SYMMEM_ROW(name, T, kind, exponent_bits, code, ...) DLDataType{code, 8 * sizeof(T), 1},
    SYMMEM_DATA_TYPES(SYMMEM_ROW)
#undef SYMMEM_ROW
};

}  // namespace

DataType read_type(DTypeLike dtype) {
  const nb::object named = dtype.is_type() ? dtype.attr("__name__") : nb::borrow(dtype);
  const nb::str printed{nb::handle(named)};
  const std::string_view name = printed.c_str();
  // Python's own types mean what they do to NumPy.
  if (dtype.is_type() && name == "float") return DataType::float64;
  if (dtype.is_type() && name == "int") return DataType::int64;
  return detail::parse_data_type(name, "dtype");
}

DLDataType to_dlpack(DataType type) noexcept {
  return kDlpackTypes[static_cast<std::size_t>(type)];
}

std::optional<DataType> from_dlpack(DLDataType type) noexcept {
  const auto* found = std::ranges::find_if(kDlpackTypes, [&](DLDataType row) {
    return row.code == type.code && row.bits == type.bits && row.lanes == type.lanes;
  });
  if (found == kDlpackTypes.end()) return std::nullopt;
  return static_cast<DataType>(found - kDlpackTypes.begin());
}

}  // namespace symmem::python
