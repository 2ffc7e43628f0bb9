#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "support/errors.hpp"

// The encoding of messages between ranks. They share a machine and a library version, so plain
// values travel as their bytes.
namespace symmem::detail {

class WireWriter {
 public:
  template <class T>
  void put(const T& value) {
    static_assert(std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>);
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(T));
  }
  void put(const std::string& text) {
    put(std::uint64_t{text.size()});
    bytes_ += text;
  }
  template <class T>
  void put(const std::vector<T>& values) {
    put(std::uint64_t{values.size()});
    for (const T& value : values) put(value);
  }

  [[nodiscard]] const std::string& bytes() const noexcept { return bytes_; }

 private:
  std::string bytes_;
};

class WireReader {
 public:
  explicit WireReader(std::string_view bytes) noexcept : rest_(bytes) {}

  template <class T>
  void get(T& value) {
    static_assert(std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>);
    std::memcpy(&value, take(sizeof(T)).data(), sizeof(T));
  }
  /// Not every byte is a valid bool.
  void get(bool& flag) { flag = take(sizeof(bool)).front() != 0; }
  void get(std::string& text) { text = take(length()); }
  template <class T>
  void get(std::vector<T>& values) {
    values.clear();
    for (std::uint64_t left = length(); left > 0; --left) get(values.emplace_back());
  }

 private:
  std::uint64_t length() {
    std::uint64_t value = 0;
    get(value);
    return value;
  }
  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) fail(ErrorCode::system, "a message between ranks is cut short");
    const std::string_view front = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return front;
  }

  std::string_view rest_;
};

template <class... Values>
std::string encode(const Values&... values) {
  WireWriter writer;
  (writer.put(values), ...);
  return writer.bytes();
}

template <class... Values>
void decode(std::string_view bytes, Values&... values) {
  WireReader reader(bytes);
  (reader.get(values), ...);
}

}  // namespace symmem::detail
