// Group, and how Python's ranks form one.

#include <unistd.h>

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include <nanobind/stl/tuple.h>

#include "call.hpp"
#include "memory.hpp"
#include "module.hpp"
#include "network.hpp"
#include "support/text.hpp"

namespace symmem::python {
namespace {

using namespace nb::literals;

class PythonStore final : public Store, public detail::EngineSource {
 public:
  explicit PythonStore(nb::handle store) : store_(store) {
    const Locked lock;
    store_.inc_ref();
  }
  PythonStore(const PythonStore&) = delete;
  PythonStore& operator=(const PythonStore&) = delete;
  ~PythonStore() override {
    if (!nb::is_alive()) return;
    const Locked lock;
    store_.dec_ref();
  }

  void set(const std::string& key, const std::string& value) override {
    const Locked lock;
    store_.attr("set")(key, value);
  }

  std::optional<std::string> get(const std::string& key) override {
    const Locked lock;
    return nb::cast<std::optional<std::string>>(store_.attr("get")(key));
  }

  void* lend_communicator() override {
    const Locked lock;
    const nb::object lend = nb::getattr(store_, "_symmem_lend_communicator", nb::none());
    return lend.is_none() ? nullptr : reinterpret_cast<void*>(nb::cast<std::uintptr_t>(lend()));
  }

  std::shared_ptr<detail::Engine> open_engine(const std::string& job, int rank, int size,
                                              Duration timeout) override {
    return open_python_engine(store_, job, rank, size, timeout);
  }

  /// A destructor gets here with the interpreter's lock. Once Python is ending, no thread gets
  /// that.
  void await(const std::function<void()>& wait) noexcept override {
    if (Py_IsInitialized() == 0) return;
    const Locked lock;
    const Unlocked unlocked;
    wait();
  }

  /// The pool that symmem.torch's stores lend; null for any other.
  [[nodiscard]] const CpuThreads* lent_threads() const {
    const Locked lock;
    const nb::object lent = nb::getattr(store_, "_symmem_threads", nb::none());
    return lent.is_none() ? nullptr : static_cast<CpuThreads*>(nb::cast<nb::capsule>(lent).data());
  }

  std::optional<int> world_rank() override {
    const Locked lock;
    return nb::cast<std::optional<int>>(nb::getattr(store_, "_symmem_world_rank", nb::none()));
  }

  /// A group that has all the ranks already, and their numbers in it. symmem.torch's stores tell.
  [[nodiscard]] auto parent() const {
    const Locked lock;
    return nb::cast<std::optional<std::tuple<Group, std::vector<int>>>>(
        nb::getattr(store_, "_symmem_parent", nb::none()));
  }

 private:
  nb::handle store_;
};

/// A child of multiprocessing leaves through os._exit(), after no hook but this.
void hook_end_of_child() {
  static pid_t hooked = 0;
  const nb::module_ sys = nb::module_::import_("sys");
  const nb::object util = sys.attr("modules").attr("get")("multiprocessing.util");
  if (util.is_none() || std::exchange(hooked, ::getpid()) == ::getpid()) return;
  const auto at_end = [] {
    const nb::object raised = nb::module_::import_("sys").attr("exc_info")()[1];
    const bool exits = PyErr_GivenExceptionMatches(raised.ptr(), PyExc_SystemExit) != 0;
    if (raised.is_none() || (exits && !nb::bool_(raised.attr("code")))) detail::note_normal_exit();
  };
  util.attr("Finalize")(nb::none(), nb::cpp_function(at_end), "exitpriority"_a = 0);
}

/// Queued calls must finish, and Python need not destroy what is alive at its exit.
Group close_at_exit(const Group& group) {
  hook_end_of_child();
  static auto& groups = *new std::vector<detail::WeakGroup>;
  if (groups.empty()) {
    nb::module_::import_("atexit").attr("register")(nb::cpp_function([] {
      for (const detail::WeakGroup& weak : std::vector(groups)) {
        if (const std::optional<Group> open = weak.lock()) wait([&] { open->close(); });
      }
    }));
  }
  std::erase_if(groups, [](const detail::WeakGroup& weak) { return weak.expired(); });
  groups.emplace_back(group);
  return group;
}

using FailureCallback = nb::typed<nb::callable, nb::object(nb::any)>;

/// The callback gets a thread of its own. The group's monitor must not wait for the interpreter's
/// lock, since a thread that holds it may be waiting for the monitor to end.
std::function<void(const Error&)> call_on_new_thread(std::optional<FailureCallback> callback) {
  if (!callback) return {};
  const std::shared_ptr<PyObject> held(callback->release().ptr(), [](PyObject* object) {
    if (!nb::is_alive()) return;
    const Locked lock;
    Py_DECREF(object);
  });
  return [held](const Error& error) {
    std::thread([held, cause = std::make_exception_ptr(error)] {
      const Locked lock;
      try {
        nb::handle(held.get())(translate(cause));
      } catch (nb::python_error& raised) {
        raised.discard_as_unraisable(held.get());
      }
    }).detach();
  };
}

/// Defines a static method that calls `form(arguments..., options)`.
template <class... Arguments, class Form, class... Names>
void define_factory(nb::class_<Group>& type, const char* name, Form form, const char* doc,
                    const Names&... arguments) {
  const auto method = [form](Arguments... values, DeviceLike device, std::string_view backend,
                             Timeout timeout, int lanes, std::size_t signal_pad_bytes,
                             std::string group_name, std::uintptr_t nccl_communicator,
                             std::optional<FailureCallback> on_failure, int cpu_threads,
                             std::optional<std::string_view> sum_algorithm) {
    GroupOptions options{.device = read_device(device),
                         .backend = detail::parse_backend(backend, "backend"),
                         .timeout = read_timeout(timeout),
                         .lanes = lanes,
                         .signal_pad_bytes = signal_pad_bytes,
                         .name = std::move(group_name),
                         .on_failure = call_on_new_thread(std::move(on_failure)),
                         .nccl_communicator = reinterpret_cast<void*>(nccl_communicator),
                         .cpu_threads = {.count = cpu_threads}};
    if (sum_algorithm)
      options.sum_algorithm = detail::parse_algorithm(*sum_algorithm, "sum_algorithm");
    return close_at_exit(wait([&] { return form(values..., options); }));
  };
  type.def_static(name, method, arguments..., nb::kw_only(), "device"_a = "cpu",
                  "backend"_a = "auto", "timeout"_a = nb::none(), "lanes"_a = 1,
                  "signal_pad_bytes"_a = GroupOptions().signal_pad_bytes, "name"_a = "",
                  "nccl_communicator"_a = 0, "on_failure"_a = nb::none(), "cpu_threads"_a = 1,
                  "sum_algorithm"_a = nb::none(), doc);
}

/// Anything but this rank's own buffer fails the step, so that the peers raise too.
ArrayWindow rendezvous(const Group& group, nb::handle buffer, StreamLike stream, Timeout timeout) {
  const Options options{.stream = read_stream(stream).value_or(nullptr),
                        .timeout = read_timeout(timeout)};
  const Array* array = nb::isinstance<Array>(buffer) ? nb::inst_ptr<Array>(buffer) : nullptr;
  const Buffer<std::byte> own = array != nullptr ? array->own : Buffer<std::byte>();
  try {
    const Window<std::byte> window = wait([&] { return group.rendezvous(own, options); });
    return {group, window, array->layout};
  } catch (const Error&) {
    if (array == nullptr) reject_type("buffer", "a Buffer from allocate()", buffer);
    throw;
  }
}

/// The function that nanobind binds for a set-up step, with a timeout in place of its options.
template <class... Arguments>
auto with_timeout(auto step) {
  return [step](const Group& self, const Pool& pool, Arguments... arguments, Timeout timeout) {
    const Options options{.timeout = read_timeout(timeout)};
    wait([&] { std::invoke(step, self, pool, arguments..., options); });
  };
}

void register_pool(const Group& group, const Pool& pool, std::string_view mode,
                   std::string_view new_segments, const Options& options) {
  const auto registration =
      static_cast<Registration>(read_choice(mode, {"symmetric", "local"}, "mode"));
  const auto when = static_cast<NewSegments>(
      read_choice(new_segments, {"deferred", "immediate"}, "new_segments"));
  group.register_pool(pool, registration, when, options);
}

void bind_registration(nb::class_<Group>& type) {
  const auto timeout = "timeout"_a = nb::none();
  type.def("register_pool", with_timeout<std::string_view, std::string_view>(register_pool),
           "pool"_a, "mode"_a, "new_segments"_a = "deferred", nb::kw_only(), timeout,
           "Collective. Registers the pool's segments as 'symmetric' or 'local', later ones too.")
      .def("deregister_pool", with_timeout(&Group::deregister_pool), "pool"_a, nb::kw_only(),
           timeout, "Collective. Undoes register_pool().")
      .def("sync_pool", with_timeout(&Group::sync_pool), "pool"_a, nb::kw_only(), timeout,
           "Collective. Registers the segments that a registered pool has made since.")
      .def("reserve", with_timeout<std::size_t>(&Group::reserve), "pool"_a, "nbytes"_a,
           nb::kw_only(), timeout, "Collective. Gives a registered pool that much registered room.")
      .def(
          "registration_of",
          [](const Group& self, std::uintptr_t address) -> std::optional<std::string_view> {
            const auto mode = self.registration_of(reinterpret_cast<const void*>(address));
            if (!mode) return std::nullopt;
            return mode == Registration::symmetric ? "symmetric" : "local";
          },
          "address"_a, "How the segment that holds the address is registered, if it is.");
}

void bind_suspension(nb::class_<Group>& type) {
  const auto timeout = "timeout"_a = nb::none();
  type.def(
          "suspend",
          [](const Group& self, bool keep_contents, Timeout limit) {
            const Options options{.timeout = read_timeout(limit)};
            wait(
                [&] { self.suspend(keep_contents ? Contents::keep : Contents::discard, options); });
          },
          nb::kw_only(), "keep_contents"_a = false, timeout,
          "Collective. Gives the group's memory back, and keeps its addresses for resume().")
      .def(
          "resume",
          [](const Group& self, Timeout limit) {
            const Options options{.timeout = read_timeout(limit)};
            wait([&] { self.resume(options); });
          },
          nb::kw_only(), timeout,
          "Collective. Every buffer, window and graph works again. If it raises, try again.")
      .def_prop_ro("is_suspended", &Group::is_suspended);
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(detail::note_coming_exit));
  nb::class_<ThreadWorld>(module, "ThreadWorld", "Where threads meet, each as one rank.")
      .def(nb::init<int>(), "size"_a);

  nb::class_<Group> type(module, "Group", "Ranks that share memory. Forming one is collective.");
  define_factory<>(type, "from_environment", Group::from_environment,
                   "The ranks of `symmem run`, torchrun, mpirun or srun; one without a launcher.");
  define_factory<nb::handle, int, int>(
      type, "from_store",
      [](nb::handle store, int rank, int size, GroupOptions options) {
        const auto adapter = std::make_shared<PythonStore>(store);
        if (const CpuThreads* lent = adapter->lent_threads()) options.cpu_threads = *lent;
        if (const auto parent = adapter->parent()) {
          const auto& [group, ranks] = *parent;
          return detail::from_store_within(group, ranks, adapter, rank, options);
        }
        return Group::from_store(adapter, rank, size, options);
      },
      "Ranks that share a store: `set(key, text)`, and `get(key)`, which gives None at once if "
      "unset.",
      "store"_a, "rank"_a, "size"_a);
  define_factory<const ThreadWorld&, int>(type, "from_threads", Group::from_threads,
                                          "Threads that share a ThreadWorld.", "world"_a, "rank"_a);

  using Self = const Group&;
  type.def(
          "subgroup",
          [](Self self, const std::vector<int>& ranks) {
            return close_at_exit(wait([&] { return self.subgroup(ranks); }));
          },
          "ranks"_a, "A group of those ranks, in that order. Only they call it.")
      .def(
          "shrink",
          [](Self self, Timeout patience) {
            const std::optional<Duration> limit = read_timeout(patience);
            return close_at_exit(wait([&] { return self.shrink(limit); }));
          },
          "patience"_a = nb::none(), "How survivors go on: a group of the ranks that call this.")
      .def(
          "local_team",
          [](Self self) { return close_at_exit(wait([&] { return self.local_team(); })); },
          "The subgroup of the ranks on this rank's host.")
      .def(
          "cross_team",
          [](Self self) { return close_at_exit(wait([&] { return self.cross_team(); })); },
          "The subgroup of the ranks that have this rank's place on their hosts.")
      .def_prop_ro(
          "hosts", [](Self self) { return std::vector(self.hosts().begin(), self.hosts().end()); },
          "Each rank's host, numbered from 0.")
      .def_prop_ro("engine", &Group::engine, "What joins the hosts; empty on one host.")
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("global_ranks",
                   [](Self self) {
                     return std::vector(self.global_ranks().begin(), self.global_ranks().end());
                   })
      .def_prop_ro("device", [](Self self) { return name_of(self.device()); })
      .def_prop_ro("backend", [](Self self) { return to_string(self.backend()); })
      .def_prop_ro("backend_reason", &Group::backend_reason)
      .def_prop_ro(
          "nccl_communicator",
          [](Self self) { return reinterpret_cast<std::uintptr_t>(self.nccl_communicator()); })
      .def_prop_ro("pool", &Group::pool, "The pool behind allocate().")
      .def(
          "allocate",
          [](Self self, nb::handle shape, DTypeLike dtype, StreamLike stream) {
            return allocate(self.pool(), shape, dtype, stream);
          },
          "shape"_a, "dtype"_a = "float32", nb::kw_only(), "stream"_a = nb::none(),
          "Local. The contents start unspecified.")
      .def("rendezvous", &rendezvous, "buffer"_a.none(), nb::kw_only(), "stream"_a = nb::none(),
           "timeout"_a = nb::none(), "Collective once for each allocation; a repeat is local.")
      .def("check", &Group::check, "Raises the group's failure, if it has one. Does not wait.")
      .def(
          "synchronize",
          [](Self self, StreamLike stream) {
            Stream on = read_stream(stream).value_or(nullptr);
            wait([&] { self.synchronize(on); });
          },
          "stream"_a = nb::none(), "Waits for the stream. GPU results are valid once this returns.")
      .def("abort", &Group::abort, "reason"_a = "",
           "Fails the group and ends its waits on every rank. Safe from any thread.")
      .def(
          "close", [](Self self) { wait([&] { self.close(); }); },
          "Waits for this rank's queued calls and leaves the group.")
      .def(
          "__enter__", [](nb::handle_t<Group> self) { return nb::borrow(self); },
          nb::sig("def __enter__(self) -> Group"))
      .def(
          "__exit__", [](Self self, const nb::args&) { wait([&] { self.close(); }); },
          nb::sig("def __exit__(self, *details: object) -> None"))
      .def("__repr__", [](Self self) {
        return detail::concat("<Group: rank ", self.rank(), " of ", self.size(), " on ",
                              name_of(self.device()), ", backend ", to_string(self.backend()), ">");
      });
  bind_registration(type);
  bind_suspension(type);
}

}  // namespace symmem::python
