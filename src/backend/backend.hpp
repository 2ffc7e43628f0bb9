#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <symmem/backend.hpp>
#include <symmem/types.hpp>

#include "bootstrap/team.hpp"

// A backend obtains memory and maps it on the peers, nothing else.
namespace symmem::detail {

/// A range of this rank's memory that can be mapped. Destroying it never waits for a peer.
class Segment {
 public:
  Segment(std::byte* data, std::size_t size) noexcept : data_(data), size_(size) {}
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  virtual ~Segment() = default;

  [[nodiscard]] std::byte* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

 private:
  std::byte* data_;
  std::size_t size_;
};

/// A segment whose addresses outlast the memory behind them. Both calls are local.
class Reservation : public Segment {
 public:
  using Segment::Segment;
  /// Gives the memory back. Nothing may be using it.
  virtual void detach() noexcept = 0;
  /// Puts new memory behind the addresses, or throws and leaves none.
  virtual void attach() = 0;
};

/// The local half of a backend. It needs no group, and is safe to use from several threads.
class Allocator {
 public:
  virtual ~Allocator() = default;
  [[nodiscard]] virtual std::size_t granularity() const = 0;
  /// About how many more bytes could be had now.
  [[nodiscard]] virtual std::size_t available() const = 0;
  /// `bytes` is a positive multiple of granularity(). The contents are unspecified.
  [[nodiscard]] virtual std::shared_ptr<Segment> allocate(std::size_t bytes) const = 0;
};

/// One segment of every rank, at addresses of this rank. Destroying it never waits for a peer, and
/// may happen on any thread, also after the Mapper's end.
struct Mapping {
  /// By rank; this rank's own is its segment's address. Null for a rank that gave none.
  std::vector<std::byte*> peers = {};
  /// Reaches the same offset of all the segments; null without multicast.
  std::byte* multicast = nullptr;
  /// Why `multicast` is null, for people.
  std::string multicast_reason = {};
  /// By rank, what keeps that address valid. Each may be dropped without the others.
  std::vector<std::shared_ptr<const void>> owners = {};
  std::shared_ptr<const void> multicast_owner = {};
};

/// A vendor's communicator, whose own collectives gain from knowing a group's memory.
class Registry {
 public:
  [[nodiscard]] virtual void* communicator() const noexcept = 0;
  /// Whether the caller lent it, and so runs the vendor's collectives on the group's memory.
  [[nodiscard]] virtual bool is_borrowed() const noexcept = 0;
  /// The number of the vendor's window that holds the segment; 0 if there is none.
  [[nodiscard]] virtual std::uint64_t window_of(const Segment& segment) const = 0;
  /// Local. The registration lasts while the result lives, and until the next collect() or map().
  [[nodiscard]] virtual std::shared_ptr<const void> register_locally(
      const std::shared_ptr<Segment>& segment) = 0;
  /// Collective. Undoes the registrations, of either kind, that no rank uses any more.
  virtual void collect(Step& step) = 0;
  /// The lender may destroy it before give_back(), which must then leave it alone.
  virtual void expect_sudden_end() noexcept = 0;
  /// Local. Lets go of a communicator that the caller lent.
  virtual void give_back() noexcept = 0;

 protected:
  ~Registry() = default;
};

/// For a Mapper whose mappings hold on to the memory that they were made of.
class Suspender {
 public:
  /// Local. All its mappings let go of the peers' memory, and keep their addresses.
  virtual void unmap() noexcept = 0;
  /// Collective. Undoes that, with the memory that the segments have now.
  virtual void remap(Step& step) = 0;

 protected:
  ~Suspender() = default;
};

/// The collective half of a backend, for one group.
class Mapper {
 public:
  virtual ~Mapper() = default;
  /// Each rank gives a segment from this backend's Allocator. Their sizes may differ, and a rank
  /// may give null.
  [[nodiscard]] virtual std::shared_ptr<const Mapping> map(
      Step& step, const std::shared_ptr<Segment>& segment) = 0;
  /// Null if the backend has none.
  [[nodiscard]] virtual Registry* registry() noexcept { return nullptr; }
  /// Null if a mapping follows its segments through detach() and attach() by itself.
  [[nodiscard]] virtual Suspender* suspender() noexcept { return nullptr; }
};

struct MapperContext {
  const Team& team;
  Device device;
  Duration timeout;
  /// The caller's ncclComm_t, or null.
  void* nccl_communicator = nullptr;
};

struct BackendEntry {
  Backend backend;
  bool on_gpu;
  /// Cheap, free of side effects, and never throws.
  BackendInfo (*probe)();
  std::unique_ptr<Allocator> (*make_allocator)(Device device);
  /// Collective.
  std::unique_ptr<Mapper> (*make_mapper)(Step& step, const MapperContext& context);
  /// For people. Empty if its groups can be suspended, and then its segments are Reservations.
  std::string_view why_no_suspension = {};
};

}  // namespace symmem::detail
