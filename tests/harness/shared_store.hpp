#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <string>

#include <symmem/store.hpp>

#include "harness/shared.hpp"

namespace symmem::testing {

/// A Store for the threads and processes that start after it was made. It takes text only.
class SharedStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  struct Entry {
    std::array<char, 128> key;
    std::array<char, 16384> value;
  };
  struct Table {
    void lock();
    void unlock() { is_locked.clear(); }
    /// The key's entry, or else the first that is free.
    Entry& find(const std::string& key);

    std::atomic_flag is_locked;
    std::array<Entry, 320> entries;
  };

  Shared<Table> table_;
};

}  // namespace symmem::testing
