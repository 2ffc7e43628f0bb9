#pragma once

#include <cxxabi.h>
#include <unistd.h>

#include <exception>

#include <nanobind/nanobind.h>

#include <symmem/error.hpp>
#include <symmem/interruption.hpp>

namespace symmem::python {

namespace nb = nanobind;

/// Before 3.14, Python ends a thread that asks for its lock at exit by unwinding its stack, which
/// would abort the process in any destructor. Such a thread stays here instead.
template <class Acquire>
auto acquire_or_park(Acquire acquire) noexcept {
  try {
    return acquire();
  } catch (const abi::__forced_unwind&) {
    while (true) ::pause();
  }
}

/// Lets other Python threads run.
class Unlocked {
 public:
  Unlocked() noexcept : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() {
    acquire_or_park([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

/// Holds the interpreter's lock, on any thread.
class Locked {
 public:
  Locked() noexcept : state_(acquire_or_park([] { return PyGILState_Ensure(); })) {}
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

/// The exception that Python would see. Needs the interpreter's lock.
inline nb::object translate(const std::exception_ptr& error) {
  try {
    nb::cpp_function([&] { std::rethrow_exception(error); })();
  } catch (const nb::python_error& translated) {
    return nb::borrow(translated.value());
  }
  return nb::none();
}

/// Runs Python's signal handlers. If one raises, its exception is left set.
inline bool has_handler_raised() noexcept {
  if (::gettid() != ::getpid()) return false;  // Python runs them on the main thread alone.
  const Locked lock;
  return PyErr_CheckSignals() != 0;
}

/// Runs `work` without the interpreter's lock, until it ends or a signal handler raises.
template <class Work>
auto wait(const Work& work) {
  const auto raise_from_handler = [] {
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
  };
  const auto run = [&] {
    try {
      const Unlocked unlocked;
      const InterruptScope scope(has_handler_raised);
      return work();
    } catch (const Error&) {
      raise_from_handler();
      throw;
    }
  };
  // The peers may have arrived just as the handler raised.
  if constexpr (std::is_void_v<decltype(work())>) {
    run();
    raise_from_handler();
  } else {
    auto result = run();
    raise_from_handler();
    return result;
  }
}

}  // namespace symmem::python
