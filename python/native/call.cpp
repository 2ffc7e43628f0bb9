#include "call.hpp"

#include <bit>
#include <cstdint>

#include "memory.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace symmem::python {
namespace {

using detail::reject;

constexpr DLTensor kBlankTensor{nullptr, {kDLCPU, 0}, 0, {}, nullptr, nullptr, 0};

/// How the arrays of one Python type are read.
struct ArrayKind {
  /// DLPack's table of C functions, through which a library lends arrays with no copy of their
  /// description and no synchronisation.
  const DLPackExchangeAPI* table = nullptr;
  bool has_lazy_views = false;
};

const DLPackExchangeAPI* exchange_table_of(nb::handle type) {
  constexpr const char* kCapsule = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const DLPackExchangeAPIHeader* header = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), kCapsule) != 0) {
    header = static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), kCapsule));
  }
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return table != nullptr && table->dltensor_from_py_object_no_sync != nullptr ? table : nullptr;
}

ArrayKind kind_of(nb::handle type) {
  // Guarded by the interpreter's lock. The type is kept alive, so that its address stays its own.
  static nb::handle last_type;
  static ArrayKind last_kind;
  if (type.is(last_type)) return last_kind;
  // Such a tensor of torch's only wraps others, and would describe memory that it does not have.
  if (nb::hasattr(nb::getattr(type, "__torch_dispatch__", nb::none()), "__code__")) {
    throw nb::type_error(detail::concat("a ", nb::type_name(type).c_str(),
                                        " has no memory of its own; pass a plain tensor")
                             .c_str());
  }
  const ArrayKind kind{exchange_table_of(type), nb::hasattr(type, "resolve_neg")};
  last_kind = kind;
  std::exchange(last_type, type.inc_ref()).dec_ref();
  return kind;
}

/// Torch may note a negation or conjugation beside a tensor's memory, where DLPack does not see it.
void refuse_lazy_view(nb::handle tensor, bool may_be_complex, const char* name) {
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  if (tensor.attr(is_neg)().ptr() == Py_True) {
    reject("the ", name, " is a lazily negated view; pass its resolve_neg()");
  }
  if (may_be_complex && tensor.attr("is_conj")().ptr() == Py_True) {
    reject("the ", name, " is a lazily conjugated view; pass its resolve_conj()");
  }
}

/// Pinned and managed memory belong to whichever device asks.
Device device_of(DLDevice where, Device of_group, const char* name) {
  switch (where.device_type) {
    case kDLCPU: return Device::host();
    case kDLCUDA: return Device::cuda(where.device_id);
    case kDLCUDAHost:
    case kDLCUDAManaged: return of_group;
    default: reject("the ", name, " is on neither the CPU nor a CUDA device; copy it to one");
  }
}

}  // namespace

Operand::Operand(const char* name, const DLTensor& tensor, Device device)
    : name_(name),
      data_(static_cast<std::byte*>(tensor.data) + tensor.byte_offset),
      device_(device),
      element_bytes_((tensor.dtype.bits * tensor.dtype.lanes + 7) / 8),
      type_(from_dlpack(tensor.dtype)),
      rows_(tensor.ndim == 0 ? 1 : tensor.shape[0]),
      columns_(1),
      last_dimension_(tensor.ndim == 0 ? 1 : tensor.shape[tensor.ndim - 1]) {
  bool is_matrix = true;
  for (int axis = tensor.ndim - 1; axis > 0; --axis) {
    if (tensor.strides != nullptr && tensor.shape[axis] != 1) {
      is_matrix = is_matrix && std::cmp_equal(tensor.strides[axis], columns_);
    }
    columns_ *= tensor.shape[axis];
  }
  if (tensor.strides == nullptr || rows_ * columns_ == 0 || (is_matrix && rows_ == 1)) {
    stride_ = columns_;
  } else if (is_matrix && std::cmp_greater_equal(tensor.strides[0], columns_)) {
    stride_ = tensor.strides[0];
  } else {
    stride_.reset();
  }
}

void Operand::require_number() const {
  if (type_) return;
  throw nb::type_error(
      detail::concat("the ", name_, "'s type can only be moved; convert it to float32").c_str());
}

std::size_t Operand::count_of(std::size_t elements) const {
  const DataType type = type_.value_or(DataType::uint8);
  if (size_of(type) == element_bytes_) return elements;
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(elements, element_bytes_, &bytes) || bytes % size_of(type) != 0) {
    reject(elements, " elements of the ", name_, " make no whole number of ", to_string(type));
  }
  return bytes / size_of(type);
}

std::pair<Operand, Operand> matched(Operand input, Operand output) noexcept {
  const auto adopt = [](std::optional<DataType>& type, std::optional<DataType> other) {
    if (type == DataType::uint8 && other && detail::may_pair_with_bytes(*other)) type = other;
  };
  adopt(input.type_, output.type_);
  adopt(output.type_, input.type_);
  return {input, output};
}

ArrayRef Operand::numbers() const {
  require_number();
  return data();
}

DataRef Operand::data() const {
  if (stride_ != columns_) reject("the ", name_, " is not contiguous; pass a contiguous copy");
  DataRef flat(data_, count_of(rows_ * columns_), type_.value_or(DataType::uint8));
  flat.device = device_;
  return flat;
}

DataRef Operand::data_for(std::string_view action, DataType window) const {
  if (type_) {
    detail::check_window_type(action, *type_, window);
  } else if (window != DataType::uint8) {
    reject(action, ": the ", name_, " is not ", to_string(window),
           "; convert it, or view the window as uint8");
  }
  return data();
}

MatrixRef Operand::number_rows() const {
  require_number();
  return data_rows();
}

MatrixRef Operand::data_rows() const {
  if (!stride_) reject("the ", name_, "'s rows are not contiguous; pass a contiguous copy");
  const std::size_t extent = rows_ * columns_ == 0 ? 0 : (rows_ - 1) * *stride_ + columns_;
  ArrayRef elements(data_, count_of(extent), type_.value_or(DataType::uint8));
  elements.device = device_;
  return {elements, rows_, count_of(columns_), count_of(*stride_)};
}

void Call::read_options() {
  options_.lane = keywords_.lane.get("lane");
  const std::optional<Stream> stream = read_stream(keywords_.stream);
  options_.stream = stream.value_or(nullptr);
  is_stream_chosen_ = stream || !device_.is_cuda();
  options_.timeout = read_timeout(keywords_.timeout);
  options_.max_blocks = keywords_.max_blocks.get("max_blocks");
  if (const std::string_view algorithm = keywords_.algorithm.get("algorithm");
      algorithm != "auto") {
    options_.algorithm = detail::parse_algorithm(algorithm, "algorithm");
  }
}

Operand Call::borrow(ArrayLike array, const char* name, bool is_written) {
  DLTensor tensor = kBlankTensor;
  if (nb::isinstance<Array>(array)) {
    Array& own = *nb::inst_ptr<Array>(array);
    tensor.data = own.data;
    tensor.ndim = static_cast<std::int32_t>(own.layout.shape.size());
    tensor.dtype = to_dlpack(own.layout.type);
    tensor.shape = own.layout.shape.data();
    return {name, tensor, own.device};
  }
  const auto [table, has_lazy_views] = kind_of(array.type());
  if (table != nullptr && table->dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0) {
    throw nb::python_error();
  }
  if (has_lazy_views) {
    refuse_lazy_view(array, table == nullptr || tensor.dtype.code == kDLComplex, name);
  }
  if (table == nullptr) return import_capsule(array, name, is_written);
  const Device device = device_of(tensor.device, device_, name);
  if (!is_stream_chosen_ && device == device_) {
    void* stream = nullptr;
    if (table->current_work_stream(kDLCUDA, device.index(), &stream) != 0) {
      throw nb::python_error();
    }
    options_.stream = static_cast<Stream>(stream);
    is_stream_chosen_ = true;
  }
  return {name, tensor, device};
}

Operand Call::import_capsule(ArrayLike array, const char* name, bool is_written) {
  nb::object source = nb::borrow(array);
  if (device_.is_cuda() && nb::hasattr(array, "__cuda_array_interface__") &&
      nb::hasattr(array, "__dlpack__")) {
    if (!is_stream_chosen_) {
      const nb::object current = array.attr("__cuda_array_interface__").attr("get")("stream");
      options_.stream = read_stream({current}).value_or(nullptr);
      is_stream_chosen_ = true;
    }
    // The array's library makes this stream wait for its own. DLPack calls the default one 1.
    const auto stream = reinterpret_cast<std::uintptr_t>(options_.stream);
    source = array.attr("__dlpack__")(nb::arg("stream") = stream == 0 ? 1 : stream);
  } else if (PyObject_CheckBuffer(array.ptr()) != 0 && !nb::hasattr(array, "__dlpack__")) {
    // A memoryview fills in the strides, which nanobind reads and ctypes leaves null.
    source = nb::steal(PyMemoryView_FromObject(array.ptr()));
    if (!source) throw nb::python_error();
  }
  nb::ndarray<nb::ro> imported;
  if (nb::ndarray<> writable; nb::try_cast(source, writable, false)) {
    imported = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(source, imported, false)) {
    reject_type(name, "an array of numbers that has DLPack or the buffer protocol", array);
  } else if (is_written) {
    reject("the ", name, " is read-only; pass an array that can be written");
  }
  imported_.push_back(imported);
  DLTensor tensor = kBlankTensor;
  tensor.data = const_cast<void*>(imported.data());
  tensor.ndim = static_cast<std::int32_t>(imported.ndim());
  tensor.dtype = std::bit_cast<DLDataType>(imported.dtype());
  tensor.shape = const_cast<std::int64_t*>(imported.shape_ptr());
  tensor.strides = const_cast<std::int64_t*>(imported.stride_ptr());
  tensor.device = {static_cast<DLDeviceType>(imported.device_type()), imported.device_id()};
  return {name, tensor, device_of(tensor.device, device_, name)};
}

}  // namespace symmem::python
