#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include <symmem/array_ref.hpp>

// The part of torch's stable C ABI that the hot operations need. It is looked up in the torch that
// is loaded, so building needs no torch, and one binary serves every release from 2.11 on.
namespace symmem::torch {

/// An argument or result on the dispatcher's stack. Whoever takes one owns it.
using Value = std::uint64_t;
using Kernel = void (*)(Value* stack, std::uint64_t arguments, std::uint64_t results);

/// Makes `kernel` the CPU and CUDA implementation of an operation that is defined already.
void register_kernel(const std::string& library, const std::string& name, Kernel kernel);

std::string take_string(Value value);

class Tensor {
 public:
  explicit Tensor(Value value) noexcept : handle_(reinterpret_cast<void*>(value)) {}

  /// Gives up ownership.
  [[nodiscard]] Value release() noexcept { return reinterpret_cast<Value>(handle_.release()); }

  [[nodiscard]] Device device() const;
  [[nodiscard]] std::size_t count() const;
  /// Throws unless it is contiguous and of a type that can be reduced. `name` is for that error.
  [[nodiscard]] ArrayRef numbers(const char* name) const;
  [[nodiscard]] Tensor empty_like() const;

 private:
  struct Delete {
    void operator()(void* handle) const noexcept;
  };
  std::unique_ptr<void, Delete> handle_;
};

Stream current_stream(Device device);

}  // namespace symmem::torch
