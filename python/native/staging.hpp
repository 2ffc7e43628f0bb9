#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include <nanobind/ndarray.h>

#include <symmem/types.hpp>

#include "elements.hpp"

namespace symmem::python {

enum class Access : std::uint8_t {
  read,
  update,     ///< Some of it may be written.
  overwrite,  ///< All of it is written, and none read.
};

inline constexpr DLTensor kBlankTensor{nullptr, {kDLCPU, 0}, 0, {}, nullptr, nullptr, 0};

/// An array as its library describes it.
struct View {
  nb::handle object;
  DLTensor tensor;
  Device device;
  /// Torch may note these beside a tensor's memory, where DLPack does not see them.
  bool is_neg = false;
  bool is_conj = false;

  [[nodiscard]] std::byte* data() const noexcept;
  [[nodiscard]] std::size_t count() const noexcept;
  [[nodiscard]] std::size_t element_bytes() const noexcept;
  /// Whether its memory holds just its values, in order.
  [[nodiscard]] bool is_dense() const noexcept;
};

class Staging;

/// What must outlive a call. Destroying it needs the interpreter's lock.
struct Holdings {
  std::vector<nb::object> objects;
  std::vector<nb::ndarray<nb::ro>> imported;
  std::vector<std::shared_ptr<Staging>> stagings;
};

/// A dense copy that stands for arrays of any layout, one after another. On the host it is made
/// with no Python, so any thread may. On a GPU torch makes it, in the order of a stream.
class Staging {
 public:
  /// The views have one type and device. `name` is for errors.
  Staging(std::span<const View> views, const char* name, Access access, Stream stream,
          Holdings& holdings);

  [[nodiscard]] std::byte* data() const noexcept { return data_; }

  // All are called without the interpreter's lock.
  void before_call(Stream stream) const;
  void after_call(Stream stream) const;
  /// For a message, whose end several threads may notice.
  void after_message(Stream stream);

 private:
  /// One array's memory, in runs that have no gaps.
  struct Part {
    std::byte* data;
    std::size_t bytes;
    std::size_t run_bytes;
    /// Sizes, and strides in bytes, of the dimensions outside a run.
    std::vector<std::pair<std::int64_t, std::int64_t>> axes;
    /// Whether the real and the imaginary signs differ between memory and value.
    bool flips_real;
    bool flips_imaginary;
  };

  void flip_signs(const Part& part, std::byte* values) const noexcept;
  void ask_torch(const char* function, Stream stream) const;

  Access access_;
  DLDataType type_;
  std::byte* data_ = nullptr;
  std::once_flag message_;

  std::vector<Part> parts_;
  std::unique_ptr<std::byte[]> memory_;
  /// Or else these, which the Holdings own.
  nb::handle tensors_;
  nb::handle copy_;
};

}  // namespace symmem::python
