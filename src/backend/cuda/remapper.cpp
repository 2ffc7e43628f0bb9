#include "backend/cuda/remapper.hpp"

#include <algorithm>

#include "bootstrap/agreement.hpp"
#include "support/wire.hpp"

namespace symmem::detail::cu {

void Remapper::add(Step& step, const Mapping& mapping) {
  if (segments_.size() >= crowded_size_) {
    std::erase_if(segments_, [](const auto& entry) { return entry.second.expired(); });
    std::erase_if(bindings_, [](const auto& weak) { return weak.expired(); });
    crowded_size_ = 2 * segments_.size();
  }
  if (const auto binding = std::const_pointer_cast<void>(mapping.multicast_owner)) {
    bindings_.push_back(std::static_pointer_cast<MulticastBinding>(binding));
  }
  // Ranks count differently after a mapping that has failed on some.
  const std::vector<std::uint64_t> numbers = gather_values(step, ++mappings_made_);
  for (int rank = 0; rank < std::ssize(numbers); ++rank) {
    const auto segment =
        std::static_pointer_cast<Segment>(std::const_pointer_cast<void>(mapping.owners[rank]));
    if (segment) segments_[{rank, numbers[rank]}] = std::static_pointer_cast<MappedMemory>(segment);
  }
}

void Remapper::unmap() noexcept {
  for (const std::weak_ptr<MulticastBinding>& weak : bindings_) {
    if (const auto binding = weak.lock()) binding->unbind();
  }
  if (shares_addresses_) return;
  for (const auto& [name, weak] : segments_) {
    if (const auto segment = weak.lock(); segment && name.first != rank_) segment->detach();
  }
}

void Remapper::remap(Step& step) {
  const ContextScope scope(gpu_);
  Segments own;
  Segments imports;
  for (const auto& [name, weak] : segments_) {
    if (auto segment = weak.lock())
      (name.first == rank_ ? own : imports)[name] = std::move(segment);
  }
  // A window keeps a peer's address valid after that has released the segment. So there must be
  // memory behind such a one too, here and below.
  for (const auto& [name, segment] : own) segment->attach();
  for (const std::weak_ptr<MulticastBinding>& weak : bindings_) {
    if (const auto binding = weak.lock()) binding->bind();
  }
  if (!shares_addresses_) {
    trade_handles(step, own, imports);
    for (const auto& [name, segment] : imports) segment->attach();
    return;
  }
  step.gather({});
  for (const auto& [name, segment] : imports) {
    if (&segment->gpu() != &gpu_) segment->grant_access(gpu_);
  }
}

/// A round for each segment, since a message has one descriptor.
void Remapper::trade_handles(Step& step, const Segments& own, Segments& imports) const {
  auto next = own.begin();
  for (std::size_t left = std::ranges::max(gather_values(step, own.size())); left > 0; --left) {
    Message offer;
    if (next != own.end()) {
      offer = next->second->physical().offer(handle_type_);
      offer.bytes += encode(next->first.second);
      ++next;
    }
    const std::vector<Message> offers = step.gather(offer);
    for (int rank = 0; rank < std::ssize(offers); ++rank) {
      if (offers[rank].bytes.empty()) continue;
      FabricHandle handle{};
      std::uint64_t number = 0;
      decode(offers[rank].bytes, handle, number);
      if (const auto found = imports.extract({rank, number})) {
        found.mapped()->attach(Physical::import(offers[rank]));
      }
    }
  }
}

}  // namespace symmem::detail::cu
