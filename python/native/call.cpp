#include "call.hpp"

#include <bit>
#include <cstdint>

#include "memory.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace symmem::python {
namespace {

using detail::reject;

/// How the arrays of one Python type are read.
struct ArrayKind {
  /// DLPack's table of C functions, through which a library lends arrays with no copy of their
  /// description and no synchronisation.
  const DLPackExchangeAPI* table = nullptr;
  bool is_torchs = false;
  /// Such a tensor of torch's only wraps others, and would describe memory that it does not have.
  bool is_wrapper = false;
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
  const ArrayKind kind{
      exchange_table_of(type), nb::hasattr(type, "resolve_neg"),
      nb::hasattr(nb::getattr(type, "__torch_dispatch__", nb::none()), "__code__")};
  last_kind = kind;
  std::exchange(last_type, type.inc_ref()).dec_ref();
  return kind;
}

[[noreturn]] void explain_refusal(nb::handle tensor, const char* name) {
  nb::python_error refusal;
  const nb::str layout(nb::getattr(tensor, "layout", nb::none()));
  if (std::string_view(layout.c_str()).find("sparse") == std::string_view::npos) {
    refusal.restore();
    throw nb::python_error();
  }
  reject("the ", name, " is sparse; pass its to_dense()");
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

Operand::Operand(Call& call, const char* name, const View& view, Access access)
    : call_(&call),
      name_(name),
      view_(view),
      access_(access),
      data_(view.data()),
      device_(view.device),
      element_bytes_(view.element_bytes()),
      type_(from_dlpack(view.tensor.dtype)),
      rows_(view.tensor.ndim == 0 ? 1 : view.tensor.shape[0]),
      columns_(1),
      last_dimension_(view.tensor.ndim == 0 ? 1 : view.tensor.shape[view.tensor.ndim - 1]) {
  const DLTensor& tensor = view.tensor;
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
  if ((view.is_neg || view.is_conj) && rows_ * columns_ != 0) stride_.reset();
}

Operand Operand::staged() const {
  Operand dense = *this;
  dense.data_ = call_->stage({&view_, 1}, name_, access_);
  dense.stride_ = columns_;
  return dense;
}

void Operand::require_number() const {
  if (!type_) raise_type_error("the ", name_, "'s type can only be moved; convert it to float32");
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
  if (stride_ != columns_) return staged().data();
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

DataRef Operand::data_apart_from(const DataRef& output) const {
  DataRef input = data();
  const auto start = [](const DataRef& array) {
    return reinterpret_cast<std::uintptr_t>(array.data);
  };
  const auto end = [&](const DataRef& array) {
    return start(array) + array.count * size_of(array.type);
  };
  if (std::max(start(input), start(output)) < std::min(end(input), end(output))) {
    input.data = call_->stage({&view_, 1}, name_, access_);
  }
  return input;
}

MatrixRef Operand::number_rows() const {
  require_number();
  return data_rows();
}

MatrixRef Operand::data_rows() const {
  if (!stride_) return staged().data_rows();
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

std::byte* Call::stage(std::span<const View> views, const char* name, Access access) {
  if (!may_stage_) {
    const View& view = views.front();
    reject("the ", name,
           view.is_neg    ? " is a lazily negated view; pass its resolve_neg()"
           : view.is_conj ? " is a lazily conjugated view; pass its resolve_conj()"
                          : " is not contiguous; pass a contiguous copy");
  }
  for (const View& view : views) holdings_.objects.push_back(nb::borrow(view.object));
  return holdings_.stagings
      .emplace_back(std::make_shared<Staging>(views, name, access, options_.stream, holdings_))
      ->data();
}

Operand Call::borrow(ArrayLike array, const char* name, Access access) {
  if (PyList_Check(array.ptr())) return borrow_list(array, name, access);
  return {*this, name, view_of(array, name, access), access};
}

Operand Call::borrow_list(nb::handle list, const char* name, Access access) {
  // A list could change, and drop an array, while the call runs.
  const nb::tuple arrays(list);
  holdings_.objects.push_back(arrays);
  if (arrays.empty()) return Operand(name);
  std::vector<View> views;
  for (const nb::handle array : arrays) views.push_back(view_of(array, name, access));
  View whole = views.front();
  std::int64_t count = 0;
  for (const View& view : views) {
    if (view.device != whole.device || std::bit_cast<std::uint32_t>(view.tensor.dtype) !=
                                           std::bit_cast<std::uint32_t>(whole.tensor.dtype)) {
      reject("the arrays of the ", name, " differ in their type or device; give them one");
    }
    count += static_cast<std::int64_t>(view.count());
  }
  whole.tensor.data = stage(views, name, access);
  whole.tensor.byte_offset = 0;
  whole.tensor.ndim = 1;
  whole.tensor.shape = &count;
  whole.tensor.strides = nullptr;
  whole.is_neg = whole.is_conj = false;
  return {*this, name, whole, access};
}

View Call::view_of(nb::handle array, const char* name, Access access) {
  if (recording_ != nullptr) holdings_.objects.push_back(nb::borrow(array));
  DLTensor tensor = kBlankTensor;
  if (nb::isinstance<Array>(array)) {
    Array& own = *nb::inst_ptr<Array>(array);
    tensor.data = own.data;
    tensor.ndim = static_cast<std::int32_t>(own.layout.shape.size());
    tensor.dtype = to_dlpack(own.layout.type);
    tensor.shape = own.layout.shape.data();
    return {array, tensor, own.device};
  }
  const auto [table, is_torchs, is_wrapper] = kind_of(array.type());
  if (is_wrapper) {
    if (!nb::hasattr(array, "trigger_wait")) {
      raise_type_error("a ", nb::inst_name(array).c_str(),
                       " has no memory of its own; pass a plain tensor");
    }
    // The result of a functional collective.
    return view_of(holdings_.objects.emplace_back(array.attr("trigger_wait")()), name, access);
  }
  if (table == nullptr) return import_capsule(array, name, access);
  if (table->dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0)
    explain_refusal(array, name);
  const Device device = device_of(tensor.device, device_, name);
  if (!is_stream_chosen_ && device == device_) {
    void* stream = nullptr;
    if (table->current_work_stream(kDLCUDA, device.index(), &stream) != 0) {
      throw nb::python_error();
    }
    options_.stream = static_cast<Stream>(stream);
    is_stream_chosen_ = true;
  }
  if (recording_ != nullptr && is_torchs) {
    // Assigning to a tensor's `data` would free it.
    static const nb::handle storage = PyUnicode_InternFromString("untyped_storage");
    holdings_.objects.push_back(array.attr(storage)());
  }
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  const bool may_be_conj = is_torchs && tensor.dtype.code == kDLComplex;
  return {array, tensor, device, is_torchs && array.attr(is_neg)().ptr() == Py_True,
          may_be_conj && array.attr("is_conj")().ptr() == Py_True};
}

View Call::import_capsule(nb::handle array, const char* name, Access access) {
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
  } else if (access != Access::read) {
    reject("the ", name, " is read-only; pass an array that can be written");
  }
  holdings_.imported.push_back(imported);
  DLTensor tensor = kBlankTensor;
  tensor.data = const_cast<void*>(imported.data());
  tensor.ndim = static_cast<std::int32_t>(imported.ndim());
  tensor.dtype = std::bit_cast<DLDataType>(imported.dtype());
  tensor.shape = const_cast<std::int64_t*>(imported.shape_ptr());
  tensor.strides = const_cast<std::int64_t*>(imported.stride_ptr());
  tensor.device = {static_cast<DLDeviceType>(imported.device_type()), imported.device_id()};
  return {array, tensor, device_of(tensor.device, device_, name)};
}

}  // namespace symmem::python
