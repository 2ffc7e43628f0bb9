#include "abi.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <type_traits>
#include <vector>

#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::torch {
namespace {

using Status = std::int32_t;
/// For a tensor, the address of an at::Tensor, which is that of a TensorImpl and nothing more.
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
  SYMMEM_TORCH_FUNCTION(aoti_torch_new_tensor_handle, Handle, Handle*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_delete_tensor_object, Handle);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_data_ptr, Handle, void**);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_numel, Handle, std::int64_t*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_dim, Handle, std::int64_t*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_sizes, Handle, std::int64_t**);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_dtype, Handle, std::int32_t*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_layout, Handle, std::int32_t*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_device_type, Handle, std::int32_t*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_get_device_index, Handle, std::int32_t*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_is_contiguous, Handle, bool*);
  SYMMEM_TORCH_FUNCTION(aoti_torch_zero_, Handle);  // NOLINT(readability-identifier-naming)
  SYMMEM_TORCH_FUNCTION(aoti_torch_empty_strided, std::int64_t, const std::int64_t*,
                        const std::int64_t*, std::int32_t, std::int32_t, std::int32_t, Handle*);
  SYMMEM_TORCH_FUNCTION(torch_get_num_threads, std::uint32_t*);
  SYMMEM_TORCH_FUNCTION(torch_parallel_for, std::int64_t, std::int64_t, std::int64_t,
                        void (*)(std::int64_t, std::int64_t, void*), void*);
  bool (*is_grad_enabled)() = look_up<bool()>("aoti_torch_grad_mode_is_enabled");

  // What the stable ABI lacks.
  bool (*is_neg)(Handle) = look_up<bool(Handle)>("_ZN2at6native6is_negERKNS_6TensorE");
  bool (*is_conj)(Handle) = look_up<bool(Handle)>("_ZN2at6native7is_conjERKNS_6TensorE");
  bool (*is_inference)(Handle) = look_up<bool(Handle)>("_ZN2at6native12is_inferenceERKNS_6TensorE");
  bool (*is_subclass)(Handle) =
      look_up<bool(Handle)>("_ZN2at4impl19tensor_has_dispatchERKNS_6TensorE");
  bool (*is_mode_active)() = look_up<bool()>("_ZN3c104impl21dispatch_mode_enabledEv");
  bool (*requires_grad)(void* impl) = look_up<bool(void*)>("_ZNK3c1010TensorImpl13requires_gradEv");
  void (*bump_version)(Handle) =
      look_up<void(Handle)>("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE");
  bool (*equal)(Handle,
                Handle) = look_up<bool(Handle, Handle)>("_ZN2at4_ops5equal4callERKNS_6TensorES4_");
  PyObject* (*wrap)(Handle) = look_up<PyObject*(Handle)>("_Z16THPVariable_WrapRKN2at10TensorBaseE",
                                                         "libtorch_python.so");

  std::int32_t cpu = look_up<std::int32_t()>("aoti_torch_device_type_cpu")();
  std::int32_t cuda = look_up<std::int32_t()>("aoti_torch_device_type_cuda")();
  std::int32_t strided = look_up<std::int32_t()>("aoti_torch_layout_strided")();
  /// Torch's code for each DataType, or -1 if it has none.
  std::array<std::int32_t, detail::kTypeCount> types = [] {
    std::array<std::int32_t, detail::kTypeCount> codes{};
    for (std::size_t index = 0; index < codes.size(); ++index) {
      const auto type = static_cast<DataType>(index);
      const std::string name = detail::concat("aoti_torch_dtype_", to_string(type),
                                              type == DataType::float8_e4m3 ? "fn" : "");
      auto* const code = find<std::int32_t()>(name.c_str());
      codes[index] = code != nullptr ? code() : -1;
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

void register_kernel(const std::string& library, const std::string& name, const std::string& key,
                     Kernel kernel) {
  Handle registrations = nullptr;  // Never deleted: that would take the kernel away.
  check(abi().aoti_torch_library_init_impl(library.c_str(), key.c_str(), "symmem", 0,
                                           &registrations));
  check(abi().torch_library_impl(registrations, name.c_str(), kernel, kBuiltFor));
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

Tensor Tensor::from_python(nb::handle tensor) {
  auto impl = nb::cast<std::uintptr_t>(tensor.attr("_cdata"));
  return Tensor(reinterpret_cast<Value>(ask(abi().aoti_torch_new_tensor_handle, &impl)));
}

nb::object Tensor::to_python() const {
  return handle_ ? nb::steal(abi().wrap(handle_.get())) : nb::none();
}

Tensor Tensor::empty(Shape shape, DataType type, Device device) {
  const Abi& torch = abi();
  std::vector<std::int64_t> strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<std::int64_t>(shape[axis], 1);
  }
  Handle made = nullptr;
  torch.aoti_torch_empty_strided(
      std::ssize(shape), shape.data(), strides.data(), torch.types[static_cast<std::size_t>(type)],
      device.is_cuda() ? torch.cuda : torch.cpu, device.is_cuda() ? device.index() : -1, &made);
  return Tensor(reinterpret_cast<Value>(made));
}

Shape Tensor::shape() const {
  return {ask(abi().aoti_torch_get_sizes, handle_.get()),
          static_cast<std::size_t>(ask(abi().aoti_torch_get_dim, handle_.get()))};
}

bool Tensor::describe(ArrayRef& elements) const {
  const Abi& torch = abi();
  Handle self = handle_.get();
  if (self == nullptr) return true;
  const std::int32_t where = ask(torch.aoti_torch_get_device_type, self);
  const auto* type = std::ranges::find(torch.types, ask(torch.aoti_torch_get_dtype, self));
  if ((where != torch.cpu && where != torch.cuda) || type == torch.types.end() ||
      ask(torch.aoti_torch_get_layout, self) != torch.strided || torch.is_neg(self) ||
      torch.is_conj(self) || !ask(torch.aoti_torch_is_contiguous, self)) {
    return false;
  }
  elements.data = ask(torch.aoti_torch_get_data_ptr, self);
  elements.count = ask(torch.aoti_torch_get_numel, self);
  elements.type = static_cast<DataType>(type - torch.types.begin());
  elements.device = where == torch.cpu ? Device::host()
                                       : Device::cuda(ask(torch.aoti_torch_get_device_index, self));
  return elements.data != nullptr || elements.count == 0;
}

bool Tensor::is_watched() const {
  const Abi& torch = abi();
  return handle_ &&
         (torch.is_mode_active() || torch.is_subclass(handle_.get()) ||
          (torch.is_grad_enabled() && torch.requires_grad(*static_cast<void**>(handle_.get()))));
}

void Tensor::fill_with_zeros() const {
  check(abi().aoti_torch_zero_(handle_.get()));
}

void Tensor::bump_version() const {
  if (handle_ && !abi().is_inference(handle_.get())) abi().bump_version(handle_.get());
}

void Tensor::touch() const {
  abi().equal(handle_.get(), handle_.get());
}

CpuThreads intra_op_threads(int most) {
  const Abi& torch = abi();
  const auto parallel_for = [&torch](int tasks, const CpuThreads::Task& task) {
    const auto run_range = [](std::int64_t begin, std::int64_t end, void* context) {
      for (auto index = static_cast<int>(begin); index < end; ++index) {
        (*static_cast<const CpuThreads::Task*>(context))(index);
      }
    };
    check(torch.torch_parallel_for(0, tasks, 1, run_range, const_cast<CpuThreads::Task*>(&task)));
  };
  const auto available = [&torch] {
    std::uint32_t threads = 1;
    torch.torch_get_num_threads(&threads);
    return static_cast<int>(threads);
  };
  return {.count = most, .parallel_for = parallel_for, .available = available};
}

Stream current_stream(Device device) {
  if (!device.is_cuda()) return nullptr;
  static auto* const get = look_up<Status(std::int32_t, void**)>(
      "aoti_torch_get_current_cuda_stream", "libtorch_cuda.so");
  return static_cast<Stream>(ask(get, device.index()));
}

}  // namespace symmem::torch
