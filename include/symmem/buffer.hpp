#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

#include <symmem/export.hpp>
#include <symmem/types.hpp>

namespace symmem {
namespace detail {

class Allocation;
struct BufferAccess;

/// A range of bytes that keeps its allocation alive.
struct Bytes {
  std::shared_ptr<Allocation> allocation = {};
  std::byte* data = nullptr;
  std::size_t size = 0;
  Device device = {};
};

SYMMEM_API Bytes slice(const Bytes& bytes, std::size_t offset, std::size_t count,
                       std::size_t element_size);
SYMMEM_API Bytes reinterpret(const Bytes& bytes, std::size_t element_size, std::size_t alignment);

}  // namespace detail

class Group;
class Pool;
template <class T>
class Window;

/// This rank's part of a symmetric allocation, or a slice of it. Copies share the memory, which
/// returns to its pool with the last copy or window. The contents start unspecified.
template <class T>
class Buffer {
  static_assert(std::is_trivially_copyable_v<T>, "peers share a buffer's elements as plain bytes");

 public:
  Buffer() = default;
  // No move operations: a moved-from buffer would keep its pointer but not its memory.
  Buffer(const Buffer&) = default;
  Buffer& operator=(const Buffer&) = default;
  ~Buffer() = default;

  /// A device address if device() is a GPU.
  [[nodiscard]] T* data() const noexcept { return reinterpret_cast<T*>(bytes_.data); }
  [[nodiscard]] std::size_t size() const noexcept { return bytes_.size / sizeof(T); }
  [[nodiscard]] std::size_t size_bytes() const noexcept { return bytes_.size; }
  [[nodiscard]] Device device() const noexcept { return bytes_.device; }

  /// Element access, for host memory.
  T& operator[](std::size_t index) const noexcept { return data()[index]; }
  [[nodiscard]] T* begin() const noexcept { return data(); }
  [[nodiscard]] T* end() const noexcept { return data() + size(); }

  /// `count` elements from `offset`. Throws if they pass the end.
  [[nodiscard]] Buffer slice(std::size_t offset, std::size_t count) const {
    return Buffer(detail::slice(bytes_, offset, count, sizeof(T)));
  }

  /// The same bytes as another type. Throws if the size or alignment does not fit it.
  template <class U>
  [[nodiscard]] Buffer<U> as() const {
    return Buffer<U>(detail::reinterpret(bytes_, sizeof(U), alignof(U)));
  }

 private:
  friend class Group;
  friend class Pool;
  friend struct detail::BufferAccess;
  template <class>
  friend class Buffer;
  template <class>
  friend class Window;
  explicit Buffer(detail::Bytes bytes) noexcept : bytes_(std::move(bytes)) {}

  detail::Bytes bytes_;
};

}  // namespace symmem
