// Calls that end after they have returned.

#include <algorithm>
#include <chrono>
#include <iterator>
#include <list>
#include <memory>
#include <utility>

#include "api/bindings.hpp"
#include "arguments.hpp"
#include "group/group_access.hpp"
#include "module.hpp"
#include "recording.hpp"
#include "waiting.hpp"

namespace symmem::python {
namespace {

using namespace nb::literals;

bool is_same(const Group& one, const Group& other) {
  return &detail::GroupAccess::state(one) == &detail::GroupAccess::state(other);
}

/// A request, and the arrays that it works on.
class Pending {
 public:
  using Shared = std::shared_ptr<Pending>;

  Pending(const Request& request, Recording& recording)
      : request_(request),
        group_(*recording.group),
        stream_(recording.options.stream),
        receives_(!recording.receives.empty()),
        is_collective_(!receives_ && recording.sends.empty()),
        holdings_(std::move(recording.holdings)),
        selves_(std::move(recording.selves)) {}

  /// Keeps it until it is known to have ended, even if Python drops it.
  static Shared keep(const Request& request, Recording& recording) {
    const Shared pending = unsettled().emplace_back(std::make_shared<Pending>(request, recording));
    pending->place_ = std::prev(unsettled().end());
    if (pending->receives_ && !pending->holdings_.stagings.empty() && !pending->is_on_gpu()) {
      // For a receive that nobody waits for.
      pending->request_.on_completion(
          [request = pending->request_, stagings = pending->holdings_.stagings] {
            if (!has_succeeded(request)) return;
            for (const auto& staging : stagings) staging->after_message(nullptr);
          });
    }
    if (unsettled().size() > sweep_at) sweep();
    return pending;
  }

  /// Gives the group's collectives and sends that long to end.
  static void linger(const Group& group, Duration patience) {
    const auto end = std::chrono::steady_clock::now() + patience;
    for (const Shared& pending : std::vector(unsettled().begin(), unsettled().end())) {
      const Duration left = end - std::chrono::steady_clock::now();
      if (pending->receives_ || left.count() <= 0 || !is_same(pending->group_, group)) continue;
      try {
        pending->wait(left, std::nullopt);
      } catch (const Error&) {
        return;
      }
    }
  }

  /// Waits for the group's collectives. Whoever waits for one is told of its failure.
  static void drain(const Group& group, std::optional<Stream> stream) {
    for (const Shared& pending : std::vector(unsettled().begin(), unsettled().end())) {
      if (!pending->is_collective_ || !is_same(pending->group_, group)) continue;
      try {
        pending->wait(std::nullopt, stream);
      } catch (const Error&) {
        pending->settle();
      }
    }
  }

  bool test() {
    const bool has_ended = python::wait([&] {
      if (!request_.test()) return false;
      store_received(stream_);
      return true;
    });
    if (has_ended) settle();
    return has_ended;
  }

  void wait(std::optional<Duration> timeout, std::optional<Stream> stream) {
    Stream waiting = stream.value_or(stream_);
    python::wait([&] {
      timeout ? request_.wait(*timeout) : request_.wait(waiting);
      store_received(waiting);
    });
    // Whatever reuses the arrays' memory does so in the order of the stream that they came from.
    if (timeout || !is_on_gpu() || waiting == stream_) settle();
  }

  static void on_completion(const Shared& self, nb::callable callback) {
    // Emptied under the interpreter's lock. The request then keeps the group, whose end may wait.
    const auto held = std::make_shared<std::pair<Shared, nb::object>>(self, std::move(callback));
    python::wait([&] {
      self->request_.on_completion([held, request = self->request_] {
        const bool is_good = has_succeeded(request);
        if (is_good) held->first->store_received(held->first->stream_);
        const Locked lock;
        const auto [pending, function] = std::exchange(*held, {});
        pending->settle();
        try {
          function();
        } catch (nb::python_error& error) {
          error.discard_as_unraisable(function);
        }
      });
    });
  }

  [[nodiscard]] const Request& request() const noexcept { return request_; }

 private:
  /// Guarded by the interpreter's lock, and never destroyed, since that needs it too.
  static std::list<Shared>& unsettled() {
    static auto& all = *new std::list<Shared>;
    return all;
  }

  static bool has_succeeded(const Request& request) noexcept try {
    return request.test();
  } catch (const std::exception&) {
    return false;
  }

  static void sweep() {
    for (const Shared& pending : std::vector(unsettled().begin(), unsettled().end())) {
      if (pending.use_count() > 2) continue;  // Python still has it.
      try {
        pending->test();
      } catch (const Error&) {
        pending->settle();
      }
    }
    sweep_at = 2 * unsettled().size() - 1;
  }

  [[nodiscard]] bool is_on_gpu() const noexcept { return group_.device().is_cuda(); }

  void store_received(Stream stream) const {
    if (!receives_) return;
    for (const auto& staging : holdings_.stagings) staging->after_message(stream);
  }

  /// The caller holds it too.
  void settle() {
    if (place_) unsettled().erase(*std::exchange(place_, std::nullopt));
  }

  static inline std::size_t sweep_at = 1;

  Request request_;
  Group group_;
  Stream stream_;
  bool receives_;
  bool is_collective_;
  Holdings holdings_;
  std::vector<nb::object> selves_;
  std::optional<std::list<Shared>::iterator> place_;
};

struct PythonRequest {
  Pending::Shared pending;
};

PythonRequest py_start(const nb::callable& function, const nb::args& arguments,
                       const nb::kwargs& keywords) {
  if (Recording::current != nullptr) detail::reject("start() cannot be nested");
  Recording recording;
  Recording::current = &recording;
  const nb::object result =
      nb::steal(PyObject_Call(function.ptr(), arguments.ptr(), keywords.ptr()));
  Recording::current = nullptr;
  if (!result) {
    {
      const nb::error_scope keep_exception;
      recording.abandon();
    }
    throw nb::python_error();
  }
  if (!recording.group) detail::reject("start: the function made no call; pass one that does");

  // No signal handler may raise before the arrays are kept, since the work may be running.
  std::optional<Request> request;
  {
    const Unlocked unlocked;
    if (recording.steps.empty()) {
      for (const auto& staging : recording.holdings.stagings) {
        staging->before_call(recording.options.stream);
      }
      request =
          start_batch(*recording.group, recording.sends, recording.receives, recording.options);
    } else {
      const auto body = [steps = std::move(recording.steps)](const Options& options) {
        for (const Recording::Step& step : steps) step(options);
      };
      request = start(*recording.group, body, recording.options);
    }
  }
  return {Pending::keep(*request, recording)};
}

}  // namespace

std::optional<int> Messages::operator()(const Options& options) const {
  if ((send && send->tag != 0) || (receive && (receive->tag != 0 || !receive->from))) {
    const Request request =
        send ? start_send(*group, *send, options) : start_receive(*group, *receive, options);
    request.wait();
    return request.source();
  }
  if (!receive) {
    symmem::send(*group, send->input, send->to, options);
    return std::nullopt;
  }
  if (send) {
    send_receive(*group, send->input, send->to, receive->output, *receive->from, options);
  } else {
    symmem::receive(*group, receive->output, *receive->from, options);
  }
  return receive->from;
}

void count_rejection(const Group& group, detail::CallKind kind, const Options& options) {
  if (Recording::current != nullptr) Recording::current->has_counted_rejection = true;
  const Unlocked unlocked;
  detail::count_rejected_call(group, kind, options);
}

void Recording::abandon() {
  if (!group || has_counted_rejection) return;
  count_rejection(*group, steps.empty() ? detail::CallKind::message : detail::CallKind::collective,
                  options);
}

void Recording::add(const Group& of, const Options& given, Holdings held,
                    std::variant<Step, Messages> work) {
  const Messages* messages = std::get_if<Messages>(&work);
  if (!group) {
    group = of;
    options = given;
    holdings = std::move(held);
  } else if (is_same(of, *group) && given.lane == options.lane &&
             (messages != nullptr) == steps.empty()) {
    std::ranges::move(held.objects, std::back_inserter(holdings.objects));
    std::ranges::move(held.imported, std::back_inserter(holdings.imported));
    std::ranges::move(held.stagings, std::back_inserter(holdings.stagings));
  } else {
    detail::reject("start: a request is either collectives or messages, on one group and lane; ",
                   "start the others apart");
  }
  if (messages == nullptr) return steps.push_back(std::get<Step>(std::move(work)));
  if (messages->send) sends.push_back(*messages->send);
  if (messages->receive) receives.push_back(*messages->receive);
}

void bind_requests(nb::module_& module) {
  using Self = const PythonRequest&;
  nb::class_<PythonRequest>(module, "Request",
                            "Work that has been started. It keeps its arrays alive.")
      .def(
          "test", [](Self self) { return self.pending->test(); },
          "Whether the work has ended. Raises if it has failed.")
      .def(
          "wait",
          [](Self self, Timeout timeout, StreamLike stream) {
            self.pending->wait(read_timeout(timeout), read_stream(stream));
          },
          "timeout"_a = nb::none(), nb::kw_only(), "stream"_a = nb::none(),
          "Blocks, or on a GPU holds a stream back. With a timeout it always blocks.")
      .def(
          "cancel",
          [](Self self) { return wait([&] { return self.pending->request().cancel(); }); },
          "Whether it ended the work. Cancelling a collective fails the group.")
      .def_prop_ro(
          "source", [](Self self) { return self.pending->request().source(); },
          "Who sent the first message that was received.")
      .def(
          "on_completion",
          [](Self self, nb::callable callback) {
            Pending::on_completion(self.pending, std::move(callback));
          },
          "callback"_a, "Has it called once the work has ended, perhaps on the group's thread.",
          nb::sig(
              "def on_completion(self, callback: collections.abc.Callable[[], object]) -> None"));
  module.def(
      "start", py_start,
      nb::sig("def start(function: collections.abc.Callable[..., object], /, *arguments: object, "
              "**keywords: object) -> Request"),
      "Calls the function, and starts the collectives or messages that it makes as one request.");
  module.def(
      "_drain",
      [](const Group& group, StreamLike stream) { Pending::drain(group, read_stream(stream)); },
      "group"_a, "stream"_a.none());
  module.def(
      "_linger",
      [](const Group& group, Timeout patience) { Pending::linger(group, *read_timeout(patience)); },
      "group"_a, "patience"_a);
}

}  // namespace symmem::python
