#include "arguments.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "support/ascii.hpp"
#include "support/text.hpp"

namespace symmem::python {

using detail::concat;
using detail::reject;

void reject_type(const char* name, const char* wanted, nb::handle given) {
  if (nb::isinstance<nb::int_>(given) && std::string_view(wanted).starts_with("an int")) {
    reject(name, " is ", nb::str(given).c_str(), ", which is out of range");
  }
  raise_type_error(name, " must be ", wanted, ", not ", nb::inst_name(given).c_str());
}

Device read_device(DeviceLike device) {
  const std::string text = detail::to_lower(detail::trim(nb::str(device).c_str()));
  if (text == "cpu" || text == "host" || text == "cpu:0") return Device::host();
  if (text == "cuda") return Device::cuda(0);
  constexpr std::string_view kPrefix = "cuda:";
  if (!text.starts_with(kPrefix)) reject("'", text, "' is not a device; use 'cpu' or 'cuda:N'");
  return Device::cuda(
      static_cast<int>(detail::parse_integer(text.substr(kPrefix.size()), "the device", 0, 1023)));
}

std::string name_of(Device device) {
  return device.is_cuda() ? concat("cuda:", device.index()) : "cpu";
}

std::optional<Stream> read_stream(StreamLike stream) {
  if (stream.is_none()) return std::nullopt;
  nb::object address = nb::borrow(stream);
  if (!nb::isinstance<nb::int_>(stream)) {
    if (nb::hasattr(stream, "cuda_stream")) {
      address = stream.attr("cuda_stream");
    } else if (nb::hasattr(stream, "ptr")) {
      address = stream.attr("ptr");
    } else if (nb::hasattr(stream, "__cuda_stream__")) {
      address = stream.attr("__cuda_stream__")()[1];
    }
  }
  std::uintptr_t value = 0;
  if (!nb::try_cast(address, value)) reject_type("stream", "a CUDA stream or its address", stream);
  return reinterpret_cast<Stream>(value);
}

std::optional<Duration> read_timeout(Timeout timeout) {
  if (timeout.is_none()) return std::nullopt;
  if (nb::isinstance<nb::str>(timeout)) {
    return detail::parse_duration(nb::cast<std::string_view>(timeout), "timeout");
  }
  const nb::object number =
      nb::hasattr(timeout, "total_seconds") ? timeout.attr("total_seconds")() : nb::borrow(timeout);
  double seconds = 0;
  if (!nb::try_cast(number, seconds)) reject_type("timeout", "seconds or a timedelta", timeout);
  if (!(seconds > 0)) reject("the timeout must be positive; pass None for the default");
  constexpr double kCentury = 3.2e9;
  return Duration(static_cast<std::int64_t>(std::ceil(std::min(seconds, kCentury) * 1e9)));
}

std::size_t read_choice(std::string_view text, std::initializer_list<std::string_view> names,
                        const char* what) {
  const auto* found = std::ranges::find(names, detail::to_lower(detail::trim(text)));
  if (found != names.end()) return static_cast<std::size_t>(found - names.begin());
  std::string choices;
  for (const std::string_view name : names) choices += concat(choices.empty() ? "" : ", ", name);
  reject(what, " is '", text, "'; choose from ", choices);
}

}  // namespace symmem::python
