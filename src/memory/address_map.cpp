#include "memory/address_map.hpp"

#include <algorithm>
#include <iterator>
#include <limits>

namespace symmem::detail {
namespace {

std::uintptr_t start_of(const Region& region) {
  return reinterpret_cast<std::uintptr_t>(region.local);
}

}  // namespace

void AddressMap::insert(Layer layer, const Region& region) {
  const std::scoped_lock lock(mutex_);
  layers_[static_cast<std::size_t>(layer)][start_of(region)] = &region;
  ++version_;
}

void AddressMap::erase(Layer layer, const Region& region) noexcept {
  const std::scoped_lock lock(mutex_);
  layers_[static_cast<std::size_t>(layer)].erase(start_of(region));
  ++version_;
}

void AddressMap::clear() noexcept {
  const std::scoped_lock lock(mutex_);
  for (auto& regions : layers_) regions.clear();
  ++version_;
}

const Region* AddressMap::search(std::uintptr_t at, Cache& cache) const {
  const std::scoped_lock lock(mutex_);
  if (cache.version_ != version_) cache = {};
  cache.version_ = version_;

  // Narrowed to the addresses around `at` that have the same answer.
  std::uintptr_t begin = 0;
  std::uintptr_t end = std::numeric_limits<std::uintptr_t>::max();
  const Region* found = nullptr;
  for (const auto& regions : layers_) {
    const auto next = regions.upper_bound(at);
    if (next != regions.end()) end = std::min(end, next->first);
    if (next == regions.begin()) continue;
    const auto& [start, region] = *std::prev(next);
    if (at - start < region->size) {
      begin = std::max(begin, start);
      end = std::min(end, start + region->size);
      found = region;
      break;
    }
    begin = std::max(begin, start + region->size);
  }
  cache.entries_[cache.next_++ % cache.entries_.size()] = {begin, end - begin, found};
  return found;
}

}  // namespace symmem::detail
