#include "elements.hpp"

#include <algorithm>
#include <array>

#include "support/text.hpp"

namespace symmem::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct KnownElement {
  std::string_view name;
  Code code;
  std::uint8_t bits;
  std::optional<DataType> number = {};

  [[nodiscard]] nb::dlpack::dtype dlpack() const {
    return {static_cast<std::uint8_t>(code), bits, 1};
  }
};

constexpr std::array<KnownElement, 17> kElements{{
    {"float32", Code::Float, 32, DataType::float32},
    {"bfloat16", Code::Bfloat, 16, DataType::bfloat16},
    {"float16", Code::Float, 16, DataType::float16},
    {"float64", Code::Float, 64, DataType::float64},
    {"int64", Code::Int, 64, DataType::int64},
    {"int32", Code::Int, 32, DataType::int32},
    {"uint8", Code::UInt, 8, DataType::uint8},
    {"int8", Code::Int, 8, DataType::int8},
    {"int16", Code::Int, 16},
    {"uint16", Code::UInt, 16},
    {"uint32", Code::UInt, 32},
    {"uint64", Code::UInt, 64},
    {"bool", Code::Bool, 8},
    {"complex64", Code::Complex, 64},
    {"complex128", Code::Complex, 128},
    {"float8_e4m3fn", Code::Float8_E4M3FN, 8},
    {"float8_e5m2", Code::Float8_E5M2, 8},
}};

}  // namespace

Element Element::read(DTypeLike dtype) {
  const nb::object named = dtype.is_type() ? dtype.attr("__name__") : nb::borrow(dtype);
  const nb::str printed{nb::handle(named)};
  std::string_view name = printed.c_str();
  if (name.starts_with("torch.")) name.remove_prefix(name.find('.') + 1);
  // Python's own types mean what they do to NumPy.
  if (dtype.is_type() && name == "float") name = "float64";
  if (dtype.is_type() && name == "int") name = "int64";
  const auto* found = std::ranges::find(kElements, name, &KnownElement::name);
  return found != kElements.end() ? Element{found->dlpack()}
                                  : of(detail::parse_data_type(name, "dtype"));
}

Element Element::of(DataType type) {
  return {std::ranges::find(kElements, type, &KnownElement::number)->dlpack()};
}

std::string Element::name() const {
  const auto* found = std::ranges::find(kElements, dlpack, &KnownElement::dlpack);
  return found != kElements.end() ? std::string(found->name)
                                  : detail::concat("a type of ", bytes(), " bytes");
}

std::optional<DataType> Element::number() const noexcept {
  const auto* found = std::ranges::find(kElements, dlpack, &KnownElement::dlpack);
  return found != kElements.end() ? found->number : std::nullopt;
}

}  // namespace symmem::python
