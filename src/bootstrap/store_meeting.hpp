#pragma once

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
};

/// The same on all ranks of the meeting.
StoreJob agree_on_job(Store& store, const Meeting& meeting);

}  // namespace symmem::detail
