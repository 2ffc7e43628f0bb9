#pragma once

#include <cstddef>
#include <exception>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <nanobind/ndarray.h>

#include <symmem/symmem.hpp>

#include "api/bindings.hpp"
#include "elements.hpp"
#include "waiting.hpp"

namespace symmem::python {

/// The keywords that end every operation's signature.
struct Keywords {
  StreamLike stream;
  Late<int> lane;
  Timeout timeout;
  Late<std::string_view> algorithm;
  Late<int> max_blocks;
};

/// An array from Python, borrowed for the length of a call.
class Operand {
 public:
  Operand(const char* name, const DLTensor& tensor, Device device);
  explicit Operand(const char* name) noexcept : name_(name) {}

  /// Contiguous, and of a type that can be computed with.
  [[nodiscard]] ArrayRef numbers() const;
  /// Contiguous. Any other type counts as its bytes.
  [[nodiscard]] DataRef data() const;
  /// data(), to copy to or from a window of that type.
  [[nodiscard]] DataRef data_for(std::string_view action, DataType window) const;
  /// The first dimension makes the rows, and the rest, which are contiguous, the columns.
  [[nodiscard]] MatrixRef number_rows() const;
  [[nodiscard]] MatrixRef data_rows() const;

  /// How many of data()'s elements that many of the array's make.
  [[nodiscard]] std::size_t count_of(std::size_t elements) const;
  [[nodiscard]] std::size_t last_dimension() const noexcept { return last_dimension_; }

  /// The two ends of an operation that only moves data. Bytes that stand for the other end's type
  /// count as that, so that the ranks compare it.
  friend std::pair<Operand, Operand> matched(Operand input, Operand output) noexcept;

 private:
  void require_number() const;

  const char* name_;
  void* data_ = nullptr;
  std::optional<Device> device_;
  std::size_t element_bytes_ = 1;
  /// Nothing if the library's table lacks it.
  std::optional<DataType> type_ = DataType::uint8;
  std::size_t rows_ = 0;
  std::size_t columns_ = 0;
  std::size_t last_dimension_ = 0;
  /// Nothing if the layout is no matrix.
  std::optional<std::size_t> stride_ = 0;
};

/// One call from Python: reads its arguments, and keeps its arrays alive.
class Call {
 public:
  Call(const Group& group, const Keywords& keywords)
      : device_(group.device()), keywords_(keywords) {}

  Operand read(ArrayLike array, const char* name) { return borrow(array, name, false); }
  Operand write(ArrayLike array, const char* name) { return borrow(array, name, true); }
  // None has no elements.
  Operand read_if_any(ArrayLike array, const char* name) {
    return array.is_none() ? Operand(name) : read(array, name);
  }
  Operand write_if_any(ArrayLike array, const char* name) {
    return array.is_none() ? Operand(name) : write(array, name);
  }
  /// The two ends of an operation that only moves data.
  std::pair<Operand, Operand> move(ArrayLike input, ArrayLike output) {
    const Operand source = read(input, "input");
    return matched(source, write(output, "output"));
  }

  /// Runs `prepare(call)`, which reads the arguments and returns the work, and then that work
  /// without the interpreter's lock. With a `kind`, the peers learn of arguments that are refused.
  template <class Prepare>
  static auto run(const Group& group, std::optional<detail::CallKind> kind,
                  const Keywords& keywords, Prepare prepare) {
    Call call(group, keywords);
    const auto work = [&] {
      try {
        call.read_options();
        return prepare(call);
      } catch (const std::exception&) {
        if (kind) detail::count_rejected_call(group, *kind, call.options_);
        throw;
      }
    }();
    return wait([&] { return work(call.options_); });
  }

 private:
  void read_options();
  Operand borrow(ArrayLike array, const char* name, bool is_written);
  Operand import_capsule(ArrayLike array, const char* name, bool is_written);

  Device device_;
  const Keywords& keywords_;
  Options options_;
  /// Until it is, the first array that knows its library's current stream supplies it.
  bool is_stream_chosen_ = false;
  std::vector<nb::ndarray<nb::ro>> imported_;
};

/// Call::run for a collective. Gives the name of the algorithm that ran.
template <class Prepare>
std::string_view run_collective(const Group& group, const Keywords& keywords, Prepare prepare) {
  return to_string(Call::run(group, detail::CallKind::collective, keywords, prepare));
}

/// The function that nanobind binds for `function(self, keywords, arguments...)`.
template <class Function, class Self, class... Arguments>
auto with_keywords(Function function) {
  return [function](Self self, Arguments... arguments, StreamLike stream, Late<int> lane,
                    Timeout timeout, Late<std::string_view> algorithm, Late<int> max_blocks) {
    return function(self, Keywords{stream, lane, timeout, algorithm, max_blocks}, arguments...);
  };
}

template <class T>
inline constexpr bool kIsReadLate = std::is_same_v<T, ArrayLike>;
template <class T>
inline constexpr bool kIsReadLate<Late<T>> = true;

/// nanobind would refuse None itself, which the peers would not learn of. A name that has a default
/// must say `none()` before it.
template <class T, class Name>
auto admitting_none(Name name) {
  if constexpr (kIsReadLate<T> && requires { name.none(); }) {
    return name.none();
  } else {
    return name;
  }
}

/// Defines `name` in a module or class, with the options as keywords after the named `arguments`.
template <class Scope, class Result, class Self, class... Arguments, class... Names>
void define(Scope& scope, const char* name, Result (*function)(Self, const Keywords&, Arguments...),
            const char* doc, const Names&... arguments) {
  const auto bind = [&]<class... Named>(std::type_identity<Named>...) {
    scope.def(name, with_keywords<decltype(function), Self, Arguments...>(function),
              admitting_none<Named>(arguments)..., nb::kw_only(), nb::arg("stream") = nb::none(),
              nb::arg("lane").none() = 0, nb::arg("timeout") = nb::none(),
              nb::arg("algorithm").none() = "auto", nb::arg("max_blocks").none() = 0, doc);
  };
  // A method's `self` has no name.
  if constexpr (sizeof...(Names) == sizeof...(Arguments)) {
    bind(std::type_identity<Arguments>()...);
  } else {
    bind(std::type_identity<Self>(), std::type_identity<Arguments>()...);
  }
}

}  // namespace symmem::python
