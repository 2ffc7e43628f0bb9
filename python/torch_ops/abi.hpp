#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include <nanobind/nanobind.h>

#include <symmem/array_ref.hpp>
#include <symmem/cpu_threads.hpp>

// What the native kernels need of torch: its stable C ABI, and a few C++ functions that take
// nothing but a tensor. All are looked up in the torch that is loaded, so building needs no torch,
// and one binary serves every release from 2.11 on.
namespace symmem::torch {

namespace nb = nanobind;

/// An argument or result on the dispatcher's stack. Whoever takes one owns it.
using Value = std::uint64_t;
using Kernel = void (*)(Value* stack, std::uint64_t arguments, std::uint64_t results);

/// Makes `kernel` the implementation, for that dispatch key, of an operation that is defined.
void register_kernel(const std::string& library, const std::string& name, const std::string& key,
                     Kernel kernel);

std::string take_string(Value value);

using Shape = std::span<const std::int64_t>;

class Tensor {
 public:
  /// An optional tensor that is absent.
  Tensor() = default;
  explicit Tensor(Value value) noexcept : handle_(reinterpret_cast<void*>(value)) {}
  static Tensor from_python(nb::handle tensor);
  /// Contiguous. Absent if torch cannot allocate it.
  static Tensor empty(Shape shape, DataType type, Device device);

  explicit operator bool() const noexcept { return handle_ != nullptr; }
  /// Gives up ownership.
  [[nodiscard]] Value release() noexcept { return reinterpret_cast<Value>(handle_.release()); }
  [[nodiscard]] nb::object to_python() const;

  [[nodiscard]] Shape shape() const;
  /// False unless its memory is its values, one after another, in a type that the library knows.
  /// An absent tensor leaves `elements` alone.
  [[nodiscard]] bool describe(ArrayRef& elements) const;
  /// Whether autograd, a subclass or a mode must see an operation on it.
  [[nodiscard]] bool is_watched() const;

  void fill_with_zeros() const;
  /// Tells autograd that it was written.
  void bump_version() const;
  /// Dispatches an operation on it and, unlike the stable ABI, lets through what that throws.
  void touch() const;

 private:
  struct Delete {
    void operator()(void* handle) const noexcept;
  };
  std::unique_ptr<void, Delete> handle_;
};

Stream current_stream(Device device);

/// The threads of torch's own operations, of which there may come to be `most`.
CpuThreads intra_op_threads(int most);

}  // namespace symmem::torch
