#include "staging.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "waiting.hpp"

namespace symmem::python {
namespace {

using Axes = std::span<const std::pair<std::int64_t, std::int64_t>>;

/// Calls `copy(run, values)` for each run in order, and gives the end of the values.
template <class Copy>
std::byte* for_each_run(Axes axes, std::byte* start, std::byte* values, std::size_t run_bytes,
                        Copy copy) {
  const auto [size, stride] = axes.front();
  for (std::int64_t index = 0; index < size; ++index, start += stride) {
    if (axes.size() > 1) {
      values = for_each_run(axes.subspan(1), start, values, run_bytes, copy);
    } else {
      copy(start, values);
      values += run_bytes;
    }
  }
  return values;
}

template <bool kIsGather>
void copy_runs(Axes axes, std::byte* start, std::byte* values, std::size_t run_bytes) {
  const auto copy_each = [&](auto bytes) {
    for_each_run(axes, start, values, bytes, [bytes](std::byte* run, std::byte* value) {
      std::memcpy(kIsGather ? value : run, kIsGather ? run : value, bytes);
    });
  };
  // A size that the compiler knows is one move.
  switch (run_bytes) {
    case 2: return copy_each(std::integral_constant<std::size_t, 2>());
    case 4: return copy_each(std::integral_constant<std::size_t, 4>());
    case 8: return copy_each(std::integral_constant<std::size_t, 8>());
    default: return copy_each(run_bytes);
  }
}

/// How many leading dimensions lie outside a run, and the elements of one.
std::pair<int, std::int64_t> find_run(const DLTensor& tensor) noexcept {
  int outer = tensor.ndim;
  std::int64_t run = 1;
  for (; outer > 0; --outer) {
    const std::int64_t size = tensor.shape[outer - 1];
    if (tensor.strides != nullptr && size != 1 && tensor.strides[outer - 1] != run) break;
    run *= size;
  }
  return {outer, run};
}

void check_can_stage(const View& view, const char* name, Access access) {
  const DLTensor& tensor = view.tensor;
  for (int axis = 0; access != Access::read && axis < tensor.ndim && !view.is_dense(); ++axis) {
    if (tensor.shape[axis] <= 1 || tensor.strides == nullptr || tensor.strides[axis] != 0) continue;
    detail::reject("the ", name, " is expanded, so its elements share memory; pass a clone");
  }
  if (view.device.is_cuda() && !nb::hasattr(view.object, "resolve_neg")) {
    detail::reject("the ", name, " is not contiguous; pass a contiguous copy");
  }
}

}  // namespace

std::byte* View::data() const noexcept {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

std::size_t View::count() const noexcept {
  return std::reduce(tensor.shape, tensor.shape + tensor.ndim, std::size_t{1}, std::multiplies());
}

std::size_t View::element_bytes() const noexcept {
  return (tensor.dtype.bits * tensor.dtype.lanes + 7) / 8;
}

bool View::is_dense() const noexcept {
  return count() == 0 || (!is_neg && !is_conj && find_run(tensor).first == 0);
}

Staging::Staging(std::span<const View> views, const char* name, Access access, Stream stream,
                 Holdings& holdings)
    : access_(access), type_(views.front().tensor.dtype) {
  for (const View& view : views) check_can_stage(view, name, access);
  if (views.front().device.is_cuda()) {
    nb::list tensors;
    for (const View& view : views) tensors.append(view.object);
    tensors_ = holdings.objects.emplace_back(tensors);
    copy_ = holdings.objects.emplace_back(
        nb::module_::import_("symmem._staging")
            .attr("allocate")(tensors, reinterpret_cast<std::uintptr_t>(stream)));
    data_ = reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(copy_.attr("data_ptr")()));
    return;
  }
  std::size_t bytes = 0;
  for (const View& view : views) {
    if (view.count() == 0) continue;
    const auto [outer, run] = find_run(view.tensor);
    const std::size_t element = view.element_bytes();
    Part& part = parts_.emplace_back(Part{view.data(),
                                          view.count() * element,
                                          run * element,
                                          {},
                                          view.is_neg,
                                          view.is_neg != view.is_conj});
    for (int axis = 0; axis < outer; ++axis) {
      part.axes.emplace_back(view.tensor.shape[axis],
                             view.tensor.strides[axis] * static_cast<std::int64_t>(element));
    }
    if (outer == 0) part.axes.emplace_back(1, 0);
    bytes += part.bytes;
  }
  memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
  data_ = memory_.get();
}

void Staging::before_call(Stream stream) const {
  if (access_ == Access::overwrite) return;
  if (copy_) return ask_torch("gather", stream);
  std::byte* values = data_;
  for (const Part& part : parts_) {
    copy_runs<true>(part.axes, part.data, values, part.run_bytes);
    flip_signs(part, values);
    values += part.bytes;
  }
}

void Staging::after_call(Stream stream) const {
  if (access_ == Access::read) return;
  if (copy_) return ask_torch("scatter", stream);
  std::byte* values = data_;
  for (const Part& part : parts_) {
    flip_signs(part, values);
    copy_runs<false>(part.axes, part.data, values, part.run_bytes);
    values += part.bytes;
  }
}

void Staging::after_message(Stream stream) {
  std::call_once(message_, [&] {
    after_call(stream);
    if (copy_) ask_torch("keep_for", stream);
  });
}

void Staging::flip_signs(const Part& part, std::byte* values) const noexcept {
  if (!part.flips_real && !part.flips_imaginary) return;
  const bool is_complex = type_.code == kDLComplex;
  const bool is_integer = type_.code == kDLInt || type_.code == kDLUInt;
  const std::size_t scalar = type_.bits / (is_complex ? 16 : 8);
  for (std::size_t index = 0; index < part.bytes / scalar; ++index) {
    if (!(is_complex && index % 2 == 1 ? part.flips_imaginary : part.flips_real)) continue;
    std::uint64_t bits = 0;
    std::memcpy(&bits, values + index * scalar, scalar);
    bits = is_integer ? -bits : bits ^ std::uint64_t{1} << (8 * scalar - 1);
    std::memcpy(values + index * scalar, &bits, scalar);
  }
}

void Staging::ask_torch(const char* function, Stream stream) const {
  const Locked lock;
  nb::module_::import_("symmem._staging")
      .attr(function)(copy_, tensors_, reinterpret_cast<std::uintptr_t>(stream));
}

}  // namespace symmem::python
