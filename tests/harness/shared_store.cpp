#include "harness/shared_store.hpp"

#include <mutex>
#include <stdexcept>

namespace symmem::testing {

void SharedStore::Table::lock() {
  wait_until([&] { return !is_locked.test_and_set(); });
}

SharedStore::Entry& SharedStore::Table::find(const std::string& key) {
  for (Entry& entry : entries) {
    if (entry.key[0] == '\0' || key == entry.key.data()) return entry;
  }
  throw std::length_error("the test's store is full");
}

void SharedStore::set(const std::string& key, const std::string& value) {
  const std::scoped_lock lock(*table_);
  Entry& entry = table_->find(key);
  entry.key.at(key.copy(entry.key.data(), entry.key.size())) = '\0';
  entry.value.at(value.copy(entry.value.data(), entry.value.size())) = '\0';
}

std::optional<std::string> SharedStore::get(const std::string& key) {
  const std::scoped_lock lock(*table_);
  const Entry& entry = table_->find(key);
  if (entry.key[0] == '\0') return std::nullopt;
  return entry.value.data();
}

}  // namespace symmem::testing
