#pragma once

#include <functional>
#include <optional>
#include <string>

#include <symmem/store.hpp>

#include "bootstrap/meeting.hpp"

namespace symmem::detail {

struct StoreJob {
  /// Random. No other meeting gets it, whatever earlier ones left in the store.
  std::string id;
  /// Set if some ranks cannot reach each other over Unix sockets.
  std::optional<Error> why_apart;
  /// For the waits that follow, while the store lives. Throws once the meeting's own
  /// `while_waiting` has, or the process of a rank on this host has ended.
  std::function<void()> while_waiting = {};
};

/// The same on all ranks of the meeting.
StoreJob agree_on_job(Store& store, const Meeting& meeting);

}  // namespace symmem::detail
