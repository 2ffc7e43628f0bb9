#pragma once

#include <optional>
#include <string>

#include <symmem/export.hpp>

namespace symmem {

/// A key-value store that all ranks can reach, such as torch's. Ranks use it to find each other;
/// no data passes through it.
class SYMMEM_API Store {
 public:
  virtual ~Store() = default;

  /// Sets the key, replacing any earlier value.
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// The key's value, or nothing if it is not set yet. Must not wait for it: symmem polls, under
  /// its own deadline.
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

}  // namespace symmem
