#pragma once

#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include <symmem/symmem.hpp>

#include "api/bindings.hpp"
#include "staging.hpp"

namespace symmem::python {

/// The work of a call that sends or receives.
struct Messages {
  const Group* group;
  std::optional<Send> send;
  std::optional<Receive> receive;

  /// Blocks on the host. Gives the sender of what was received.
  std::optional<int> operator()(const Options& options) const;
};

/// The calls that a function makes inside start(), which become one request.
struct Recording {
  using Step = std::function<void(const Options&)>;

  /// This thread's, or null.
  static inline thread_local Recording* current = nullptr;

  void add(const Group& of, const Options& given, Holdings held, std::variant<Step, Messages> work);

  /// Counts one rejection for what was recorded, unless one has been counted.
  void abandon();

  bool has_counted_rejection = false;
  std::optional<Group> group;
  /// The first call's.
  Options options;
  Holdings holdings;
  /// The groups and exchanges that the steps refer to.
  std::vector<nb::object> selves;
  std::vector<Step> steps;
  std::vector<Send> sends;
  std::vector<Receive> receives;
};

/// Keeps the peers from pairing their call with this rank's next.
void count_rejection(const Group& group, detail::CallKind kind, const Options& options);

}  // namespace symmem::python
