#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "backend/cuda/multicast.hpp"
#include "backend/cuda/vmm.hpp"

namespace symmem::detail::cu {

/// Knows a group's mappings, without keeping any alive, in order to make them anew at the same
/// addresses.
class Remapper final : public Suspender {
 public:
  /// With `shares_addresses`, the ranks use each other's MappedMemory, and import none.
  Remapper(const Gpu& gpu, int rank, int handle_type, bool shares_addresses) noexcept
      : gpu_(gpu), rank_(rank), handle_type_(handle_type), shares_addresses_(shares_addresses) {}

  /// Collective. The mapping's owners are MappedMemory and a MulticastBinding.
  void add(Step& step, const Mapping& mapping);

  void unmap() noexcept override;
  void remap(Step& step) override;

 private:
  /// A rank, and its number for one of its segments.
  using Name = std::pair<int, std::uint64_t>;
  using Segments = std::map<Name, std::shared_ptr<MappedMemory>>;

  /// Takes the imports that it has attached out of `imports`.
  void trade_handles(Step& step, const Segments& own, Segments& imports) const;

  const Gpu& gpu_;
  int rank_;
  int handle_type_;
  bool shares_addresses_;
  std::uint64_t mappings_made_ = 0;
  std::map<Name, std::weak_ptr<MappedMemory>> segments_;
  std::vector<std::weak_ptr<MulticastBinding>> bindings_;
  /// When to drop those that have expired.
  std::size_t crowded_size_ = 0;
};

}  // namespace symmem::detail::cu
