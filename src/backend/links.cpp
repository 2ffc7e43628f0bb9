#include "backend/links.hpp"

#include <algorithm>

#include "support/errors.hpp"

namespace symmem::detail {

std::string GpuLinks::first_fault(std::span<const int> numbers) const {
  const auto is_broken = [](const GpuLink& link) { return !link.fault.empty(); };
  const auto first = std::ranges::find_if(links_, is_broken);
  if (first == links_.end()) return "";
  const auto number = [&](int place) { return numbers.empty() ? place : numbers[place]; };
  const auto index = static_cast<int>(first - links_.begin());
  const auto broken = std::ranges::count_if(links_, is_broken);
  return concat(
      "rank ", number(index / size_), " cannot write to the memory of rank ", number(index % size_),
      ": ", first->fault,
      broken == 1 ? "" : concat(" (", broken, " of ", size_ * (size_ - 1), " links fail)"));
}

std::vector<int> GpuLinks::parts() const {
  std::vector<int> parts;
  for (int rank = 0; rank < size_; ++rank) {
    // A part is closed to a rank if a link fails to or from any of its members.
    std::vector<bool> is_closed(rank);
    for (int member = 0; member < rank; ++member) {
      if (!at(rank, member).fault.empty() || !at(member, rank).fault.empty()) {
        is_closed[parts[member]] = true;
      }
    }
    int first = 0;
    while (first < rank && (parts[first] != first || is_closed[first])) ++first;
    parts.push_back(first);
  }
  return parts;
}

std::string_view name_of(const GpuLink& link) {
  if (!link.has_peer_access) return "no peer access";
  switch (link.kind) {
    case LinkKind::same_gpu: return "same GPU";
    case LinkKind::nvlink: return "NVLink";
    case LinkKind::pcie: return "PCIe";
    case LinkKind::unknown: break;
  }
  return "unknown";
}

}  // namespace symmem::detail
