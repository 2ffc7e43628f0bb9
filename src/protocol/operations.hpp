#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include <symmem/device/operations.hpp>

// What the host reads from the table of operations.
namespace symmem::detail {

using device::detail::Operation;

/// Who takes part in an operation.
enum class Scope : std::uint8_t {
  flag,        ///< It works on a window's flags, and needs no lane.
  collective,  ///< All ranks, in one order on a lane.
  pair,        ///< A sender and a receiver.
};

struct OperationInfo {
  std::string_view name = "an unknown operation";
  Scope scope = Scope::collective;
};

/// As many as a signature can tell apart.
inline constexpr std::size_t kMostOperations = 64;

inline constexpr auto kOperationInfos = [] {
  std::array<OperationInfo, kMostOperations> infos{};
  std::size_t count = 0;
  const auto add = [&](Scope scope, std::string_view names) {
    for (std::size_t start = 0; start < names.size(); start += infos[count++].name.size() + 2) {
      infos.at(count) = {names.substr(start, names.find(',', start) - start), scope};
    }
  };
#define SYMMEM_ROW(family, scope, ...) add(Scope::scope, #__VA_ARGS__);
  SYMMEM_OPERATIONS(SYMMEM_ROW)
#undef SYMMEM_ROW
  infos[static_cast<std::size_t>(Operation::window_barrier)].name = "window barrier";
  return infos;
}();

constexpr std::string_view name_of(Operation operation) noexcept {
  return kOperationInfos[static_cast<std::size_t>(operation) % kMostOperations].name;
}

constexpr Scope scope_of(Operation operation) noexcept {
  return kOperationInfos[static_cast<std::size_t>(operation) % kMostOperations].scope;
}

constexpr bool has_channel(Operation operation) noexcept {
  return operation == Operation::wait || operation == Operation::signal ||
         operation == Operation::window_barrier;
}

}  // namespace symmem::detail
