#pragma once

#include <memory>
#include <vector>

#include "backend/backend.hpp"
#include "support/errors.hpp"

namespace symmem::detail {

/// Builds a Mapping from every rank's offer. `import(offer)` gives a peer's segment at an address
/// of this rank. An offer with no bytes stands for no segment.
template <class Import>
std::shared_ptr<Mapping> map_offers(const std::vector<Message>& offers, int rank,
                                    const std::shared_ptr<Segment>& own, Import import) {
  auto mapping = std::make_shared<Mapping>();
  for (int peer = 0; peer < std::ssize(offers); ++peer) {
    try {
      std::shared_ptr<Segment> segment = peer == rank                 ? own
                                         : offers[peer].bytes.empty() ? nullptr
                                                                      : import(offers[peer]);
      mapping->peers.push_back(segment ? segment->data() : nullptr);
      mapping->owners.push_back(std::move(segment));
    } catch (const Error& error) {
      fail(error.code(), "rank ", rank, " cannot map the memory of rank ", peer, ": ",
           error.what());
    }
  }
  return mapping;
}

}  // namespace symmem::detail
