// An engine between hosts that is written in Python.

#include "network.hpp"

#include <nanobind/stl/string.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "support/errors.hpp"
#include "waiting.hpp"

namespace symmem::python {
namespace {

/// Python reports here, so that polling needs no interpreter's lock.
struct SharedProgress {
  std::mutex mutex;
  std::condition_variable has_ended;
  detail::BatchState state;
};

class PythonBatch final : public detail::Batch {
 public:
  PythonBatch(std::size_t size, std::shared_ptr<const void> memory)
      : size_(size), memory_(std::move(memory)) {}
  PythonBatch(const PythonBatch&) = delete;
  PythonBatch& operator=(const PythonBatch&) = delete;
  ~PythonBatch() override {
    if (poll().finished < size_) detail::keep_for_ever(std::move(memory_));
  }

  detail::BatchState poll() override {
    const std::scoped_lock lock(progress_->mutex);
    return progress_->state;
  }

  /// Sleeps, since Python's thread and gloo's may need this very core.
  void rest(std::uint64_t waited_ns) override {
    if (detail::Yielder::current != nullptr) return Batch::rest(waited_ns);
    std::unique_lock lock(progress_->mutex);
    progress_->has_ended.wait_for(lock, std::chrono::milliseconds(5), [&] {
      return progress_->state.finished == size_ || !progress_->state.failure.empty();
    });
  }

  /// `report(finished, failure)`, for any thread.
  [[nodiscard]] nb::object reporter() const {
    return nb::cpp_function(
        [progress = progress_, size = size_](std::size_t finished, std::string failure) {
          const bool has_ended = finished == size || !failure.empty();
          std::unique_lock lock(progress->mutex);
          progress->state = {finished, std::move(failure)};
          lock.unlock();
          if (has_ended) progress->has_ended.notify_one();
        });
  }

 private:
  std::size_t size_;
  std::shared_ptr<const void> memory_;
  std::shared_ptr<SharedProgress> progress_ = std::make_shared<SharedProgress>();
};

/// Runs Python code, and turns what it raises into an Error, which fails the group.
template <class Work>
auto call_python(ErrorCode code, const Work& work) {
  const Locked lock;
  try {
    return work();
  } catch (nb::python_error& raised) {
    if (raised.matches(PyExc_Exception)) {
      detail::fail(code, "gloo has failed: ", nb::str(raised.value()).c_str());
    }
    raised.restore();  // Such as KeyboardInterrupt, which wait() raises again.
    detail::fail(ErrorCode::aborted, "a rank was interrupted");
  }
}

class PythonEngine final : public detail::Engine {
 public:
  PythonEngine(nb::object engine, int rank) : Engine("gloo", rank, 0), engine_(std::move(engine)) {}
  PythonEngine(const PythonEngine&) = delete;
  PythonEngine& operator=(const PythonEngine&) = delete;

  ~PythonEngine() override {
    const nb::handle engine = engine_.release();
    if (!nb::is_alive()) return;
    const Locked lock;
    const nb::error_scope pending;
    Py_XDECREF(PyObject_CallMethod(engine.ptr(), "close", nullptr));
    PyErr_Clear();
    engine.dec_ref();
  }

  std::unique_ptr<detail::Batch> start(int channel, std::span<const detail::Transfer> transfers,
                                       std::shared_ptr<const void> memory) override {
    auto batch = std::make_unique<PythonBatch>(transfers.size(), std::move(memory));
    call_python(ErrorCode::system, [&] {
      nb::list list;
      for (const auto& [direction, peer, data, bytes, tag] : transfers) {
        const nb::object view = nb::steal(PyMemoryView_FromMemory(
            reinterpret_cast<char*>(data), static_cast<Py_ssize_t>(bytes), kWritableBuffer));
        list.append(nb::make_tuple(direction == detail::Direction::send, peer, tag, view));
      }
      engine_.attr("start")(channel, list, batch->reporter());
    });
    return batch;
  }

 private:
  /// PyBUF_WRITE, which the limited API has only from 3.11 on.
  static constexpr int kWritableBuffer = 0x200;

  nb::object engine_;
};

}  // namespace

std::shared_ptr<detail::Engine> open_python_engine(nb::handle store, const std::string& job,
                                                   int rank, int size, Duration timeout) {
  return call_python(ErrorCode::unavailable, [&]() -> std::shared_ptr<detail::Engine> {
    if (!nb::hasattr(store, "_open_engine")) return nullptr;
    const double seconds = std::chrono::duration<double>(timeout).count();
    return std::make_shared<PythonEngine>(store.attr("_open_engine")(job, rank, size, seconds),
                                          rank);
  });
}

}  // namespace symmem::python
