#include "stable_abi.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "support/errors.hpp"

namespace symmem::torch {
namespace {

using Status = std::int32_t;
using Handle = void*;

/// The release whose conventions for values the kernels follow.
constexpr std::uint64_t kBuiltFor = std::uint64_t{2} << 56 | std::uint64_t{11} << 48;

template <class Function>
Function* find(const char* name, const char* file = "libtorch_cpu.so") {
  void* library = ::dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(library != nullptr ? ::dlsym(library, name) : nullptr);
}

template <class Function>
Function* look_up(const char* name, const char* file = "libtorch_cpu.so") {
  Function* function = find<Function>(name, file);
  if (function == nullptr) {
    detail::fail(ErrorCode::unavailable, file, " is not loaded or lacks ", name,
                 "; install torch 2.11 or newer");
  }
  return function;
}

#define SYMMEM_TORCH_FUNCTION(name, ...) \
  Status (*name)(__VA_ARGS__) = look_up<Status(__VA_ARGS__)>(#name)

struct Abi {
  SYMMEM_TORCH_FUNCTION(aoti_torch_library_init_impl, const char*, const char*, const char*,
                        std::uint32_t, Handle*);
  SYMMEM_TORCH_FUNCTION(torch_library_impl, Handle, const char*, Kernel, std::uint64_t);
  SYMMEM_TORCH_FUNCTION(torch_string_c_str, Handle, const char**);
  SYMMEM_TORCH_FUNCTION(torch_delete_string, Handle);
  SYMMEM_TORCH_FUNCTION(aoti_torch_delete_tensor_object, Handle);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_data_ptr, Handle, void**);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_numel, Handle, std::int64_t*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_dim, Handle, std::int64_t*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_sizes, Handle, std::int64_t**);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_strides, Handle, std::int64_t**);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_dtype, Handle, std::int32_t*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_device_type, Handle, std::int32_t*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_device_index, Handle, std::int32_t*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_is_contiguous, Handle, bool*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_empty_strided, std::int64_t, const std::int64_t*,
                        const std::int64_t*, std::int32_t, std::int32_t, std::int32_t, Handle*);

  std::int32_t cuda = look_up<std::int32_t()>("aoti_torch_device_type_cuda")();
  /// Torch's code for each DataType, or -1 if it has none.
  std::array<std::int32_t, detail::kTypeCount> types = [] {
    std::array<std::int32_t, detail::kTypeCount> codes{};
    for (std::size_t type = 0; type < codes.size(); ++type) {
      const std::string name =
          detail::concat("aoti_torch_dtype_", to_string(static_cast<DataType>(type)));
      auto* const code = find<std::int32_t()>(name.c_str());
      codes[type] = code != nullptr ? code() : -1;
    }
    return codes;
  }();
};

#undef SYMMEM_TORCH_FUNCTION

const Abi& abi() {
  static const Abi functions;
  return functions;
}

void check(Status status) {
  if (status != 0) detail::fail(ErrorCode::system, "torch refused a call; its log says why");
}

template <class Result, class Subject>
Result ask(Status (*function)(Subject, Result*), std::type_identity_t<Subject> subject) {
  Result result{};
  check(function(subject, &result));
  return result;
}

}  // namespace

void register_kernel(const std::string& library, const std::string& name, Kernel kernel) {
  for (const char* key : {"CPU", "CUDA"}) {
    Handle registrations = nullptr;  // Never deleted: that would take the kernel away.
    check(abi().aoti_torch_library_init_impl(library.c_str(), key, "symmem", 0, &registrations));
    check(abi().torch_library_impl(registrations, name.c_str(), kernel, kBuiltFor));
  }
}

std::string take_string(Value value) {
  const auto handle = reinterpret_cast<Handle>(value);
  std::string text = ask(abi().torch_string_c_str, handle);
  abi().torch_delete_string(handle);
  return text;
}

void Tensor::Delete::operator()(void* handle) const noexcept {
  abi().aoti_torch_delete_tensor_object(handle);
}

Device Tensor::device() const {
  if (ask(abi().aoti_torch_get_device_type, handle_.get()) != abi().cuda) return Device::host();
  return Device::cuda(ask(abi().aoti_torch_get_device_index, handle_.get()));
}

std::size_t Tensor::count() const {
  return ask(abi().aoti_torch_get_numel, handle_.get());
}

ArrayRef Tensor::numbers(const char* name) const {
  const Abi& torch = abi();
  if (!ask(torch.aoti_torch_is_contiguous, handle_.get())) {
    detail::reject("the ", name, " is not contiguous; pass a contiguous copy");
  }
  const auto* type = std::ranges::find(torch.types, ask(torch.aoti_torch_get_dtype, handle_.get()));
  if (type == torch.types.end()) {
    detail::reject("the ", name, "'s type can only be moved; convert it to float32");
  }
  ArrayRef array(ask(torch.aoti_torch_get_data_ptr, handle_.get()), count(),
                 static_cast<DataType>(type - torch.types.begin()));
  array.device = device();
  return array;
}

Tensor Tensor::empty_like() const {
  const Abi& torch = abi();
  Handle like = handle_.get();
  Handle made = nullptr;
  if (torch.aoti_torch_empty_strided(
          ask(torch.aoti_torch_get_dim, like), ask(torch.aoti_torch_get_sizes, like),
          ask(torch.aoti_torch_get_strides, like), ask(torch.aoti_torch_get_dtype, like),
          ask(torch.aoti_torch_get_device_type, like), ask(torch.aoti_torch_get_device_index, like),
          &made) != 0) {
    detail::fail(ErrorCode::out_of_memory, "torch cannot allocate the output; free some memory");
  }
  return Tensor(reinterpret_cast<Value>(made));
}

Stream current_stream(Device device) {
  if (!device.is_cuda()) return nullptr;
  static auto* const get = look_up<Status(std::int32_t, void**)>(
      "aoti_torch_get_current_cuda_stream", "libtorch_cuda.so");
  return static_cast<Stream>(ask(get, device.index()));
}

}  // namespace symmem::torch
