#pragma once

#include <cstddef>
#include <exception>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <nanobind/ndarray.h>

#include <symmem/symmem.hpp>

#include "api/bindings.hpp"
#include "elements.hpp"
#include "recording.hpp"
#include "staging.hpp"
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

class Call;

/// An array from Python, borrowed for the length of a call. Where the call cannot work on its
/// layout, a Staging takes its place; so ask for its elements once.
class Operand {
 public:
  Operand(Call& call, const char* name, const View& view, Access access);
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

  /// data(), in a copy if `output` overlaps it.
  [[nodiscard]] DataRef data_apart_from(const DataRef& output) const;

  /// How many of data()'s elements that many of the array's make.
  [[nodiscard]] std::size_t count_of(std::size_t elements) const;
  [[nodiscard]] std::size_t last_dimension() const noexcept { return last_dimension_; }

  /// The two ends of an operation that only moves data. Bytes that stand for the other end's type
  /// count as that, so that the ranks compare it.
  friend std::pair<Operand, Operand> matched(Operand input, Operand output) noexcept;

 private:
  void require_number() const;
  [[nodiscard]] Operand staged() const;

  Call* call_ = nullptr;
  const char* name_;
  View view_ = {{}, kBlankTensor, {}};
  Access access_ = Access::read;
  void* data_ = nullptr;
  std::optional<Device> device_;
  std::size_t element_bytes_ = 1;
  /// Nothing if the library's table lacks it.
  std::optional<DataType> type_ = DataType::uint8;
  std::size_t rows_ = 0;
  std::size_t columns_ = 0;
  std::size_t last_dimension_ = 0;
  /// Nothing unless its memory holds a matrix of its values.
  std::optional<std::size_t> stride_ = 0;
};

/// One call from Python: reads its arguments, and keeps its arrays alive.
class Call {
 public:
  Call(const Group& group, const Keywords& keywords, bool may_stage)
      : device_(group.device()), keywords_(keywords), may_stage_(may_stage) {}

  // A list of arrays stands for their elements, one after another.
  Operand read(ArrayLike array, const char* name) { return borrow(array, name, Access::read); }
  Operand write(ArrayLike array, const char* name) { return borrow(array, name, Access::update); }
  // None has no elements.
  Operand read_if_any(ArrayLike array, const char* name) {
    return array.is_none() ? Operand(name) : read(array, name);
  }
  Operand write_if_any(ArrayLike array, const char* name) {
    return array.is_none() ? Operand(name) : write(array, name);
  }
  /// The two ends of an operation that only moves data.
  std::pair<Operand, Operand> move(ArrayLike input, ArrayLike output,
                                   Access access = Access::update) {
    const Operand source = read(input, "input");
    return matched(source, borrow(output, "output", access));
  }
  /// Gives the memory of a dense copy.
  std::byte* stage(std::span<const View> views, const char* name, Access access);

  /// Runs `prepare(call)`, which reads the arguments and returns the work, and then that work
  /// without the interpreter's lock. With a `kind`, the peers learn of arguments that are refused.
  /// Inside start() the work is only recorded, so it must not refer to the caller's stack.
  template <class Prepare>
  static auto run(const Group& group, std::optional<detail::CallKind> kind,
                  const Keywords& keywords, Prepare prepare) {
    Call call(group, keywords, kind.has_value());
    const auto work = [&] {
      try {
        call.read_options();
        return prepare(call);
      } catch (const std::exception&) {
        if (kind) count_rejection(group, *kind, call.options_);
        throw;
      }
    }();
    using Result = decltype(work(call.options_));
    if (call.recording_ == nullptr) {
      return wait([&] { return run_staged(work, call.holdings_.stagings, call.options_); });
    }
    if (!kind) detail::reject("start: only collectives and messages can be started");
    if constexpr (std::is_same_v<decltype(work), const Messages>) {
      call.recording_->add(group, call.options_, std::move(call.holdings_), work);
    } else {
      Recording::Step step = [work, stagings = call.holdings_.stagings,
                              own = call.options_](const Options& given) mutable {
        own.stream = given.stream;
        run_staged(work, stagings, own);
      };
      call.recording_->add(group, call.options_, std::move(call.holdings_), std::move(step));
    }
    return Result();
  }

 private:
  template <class Work>
  static auto run_staged(const Work& work, std::span<const std::shared_ptr<Staging>> stagings,
                         const Options& options) {
    const auto store = [&] {
      for (const auto& staging : stagings) staging->after_call(options.stream);
    };
    for (const auto& staging : stagings) staging->before_call(options.stream);
    if constexpr (std::is_void_v<decltype(work(options))>) {
      work(options);
      store();
    } else {
      const auto result = work(options);
      store();
      return result;
    }
  }

  void read_options();
  Operand borrow(ArrayLike array, const char* name, Access access);
  Operand borrow_list(nb::handle list, const char* name, Access access);
  View view_of(nb::handle array, const char* name, Access access);
  View import_capsule(nb::handle array, const char* name, Access access);

  Device device_;
  const Keywords& keywords_;
  /// A one-sided call's arrays must be the memory itself.
  bool may_stage_;
  Recording* recording_ = Recording::current;
  Options options_;
  /// Until it is, the first array that knows its library's current stream supplies it.
  bool is_stream_chosen_ = false;
  Holdings holdings_;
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
    if (Recording* recording = Recording::current) recording->selves.push_back(nb::find(self));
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
