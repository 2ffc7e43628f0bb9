#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <symmem/export.hpp>

#include "backend/backend.hpp"

// What joins two GPUs, as the driver describes it and as a real write finds it.
namespace symmem::detail {

/// The driver tells the two kinds of link apart by their atomics.
enum class LinkKind : std::uint8_t { same_gpu, nvlink, pcie, unknown };

/// The way from one GPU to the memory of another.
struct GpuLink {
  LinkKind kind = LinkKind::unknown;
  bool has_peer_access = true;
  /// Whether the memory could be mapped, and a write still did not arrive.
  bool loses_writes = false;
  /// Why it cannot be used, for people; empty if it can.
  std::string fault = {};

  [[nodiscard]] bool has_native_atomics() const noexcept {
    return has_peer_access && (kind == LinkKind::same_gpu || kind == LinkKind::nvlink);
  }
};

/// The links among a team's ranks. The same on all of them.
class GpuLinks {
 public:
  GpuLinks() = default;
  explicit GpuLinks(int size) : size_(size), links_(static_cast<std::size_t>(size) * size) {}

  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] GpuLink& at(int from, int to) { return links_[from * size_ + to]; }
  [[nodiscard]] const GpuLink& at(int from, int to) const { return links_[from * size_ + to]; }
  [[nodiscard]] const std::vector<GpuLink>& all() const noexcept { return links_; }

  /// Names the first pair that cannot be used, and why; empty if all can. `numbers` are what the
  /// ranks are called, if not their places.
  [[nodiscard]] SYMMEM_API std::string first_fault(std::span<const int> numbers = {}) const;
  /// Splits the ranks into parts within which every link works, and gives the first rank of each
  /// rank's part.
  [[nodiscard]] std::vector<int> parts() const;

 private:
  int size_ = 0;
  std::vector<GpuLink> links_;
};

/// "same GPU", "NVLink", "PCIe", "unknown", or "no peer access".
SYMMEM_API std::string_view name_of(const GpuLink& link);

// These are defined by the vendor's folder that the build takes.

/// What the driver claims of two of this process's devices. It makes no context on either.
SYMMEM_API GpuLink describe_link(int from, int to);
/// Collective. Each rank maps a segment of every peer and writes to it. A link that fails is a
/// result, and no error.
GpuLinks try_links(Step& step, const MapperContext& context);

}  // namespace symmem::detail
