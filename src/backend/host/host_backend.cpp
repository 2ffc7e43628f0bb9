// Host memory: anonymous files, whose descriptors go to the peers.

#include "backend/host/host_backend.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <tuple>
#include <utility>

#include "backend/peer_mapping.hpp"
#include "support/errors.hpp"
#include "support/pages.hpp"
#include "support/resources.hpp"
#include "support/rounding.hpp"
#include "support/system.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

constexpr std::size_t kHugePage = 2 * kMiB;
// Newer than some C libraries. An older kernel refuses them, which costs only speed.
constexpr int kAdvisePopulateWrite = 23;
constexpr int kAdviseCollapse = 25;

/// Aligned to a huge page, so that the kernel can map huge pages whole.
std::byte* map_file(const UniqueFd& file, std::size_t bytes) {
  void* room = ::mmap(nullptr, bytes + kHugePage, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) fail_with_errno("reserve addresses");
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(room) % kHugePage;
  std::byte* start = static_cast<std::byte*>(room) + lead;
  if (::mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) ==
      MAP_FAILED) {
    const int number = errno;
    ::munmap(room, bytes + kHugePage);
    fail_with_errno("map shared memory", number);
  }
  if (lead != 0) ::munmap(room, lead);
  ::munmap(start + bytes, kHugePage - lead);
  ::madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

class MappedFile final : public Segment {
 public:
  MappedFile(const UniqueFd& file, std::size_t bytes) : Segment(map_file(file, bytes), bytes) {}
  ~MappedFile() override { ::munmap(data(), size()); }
};

/// The kernel does not refuse too much shared memory; it kills a process instead.
void require_memory(std::size_t bytes) {
  if (const std::size_t left = available_memory(); bytes > left) {
    fail(ErrorCode::out_of_memory, "cannot allocate ", format_size(bytes),
         " of host memory: ", format_size(left), " is available; free some, or ask for less");
  }
}

/// Its file stays the same, so the peers' mappings lose and regain their pages with this one.
class HostSegment final : public Reservation {
 public:
  HostSegment(std::shared_ptr<const UniqueFd> file, std::size_t bytes)
      : Reservation(map_file(*file, bytes), bytes), file_(std::move(file)) {
    prefer_own_node(data(), bytes);
  }
  ~HostSegment() override { ::munmap(data(), size()); }

  void detach() noexcept override {
    // MPI watches for this call, and drops what it has registered with a network card.
    ::madvise(data(), size(), MADV_DONTNEED);
    // Not a hole, which gVisor cannot punch.
    if (::ftruncate(file_->get(), 0) == 0) {
      std::ignore = ::ftruncate(file_->get(), static_cast<off_t>(size()));
    }
  }

  void attach() override {
    require_memory(size());
    try {
      take_pages();
    } catch (const Error&) {
      detach();
      throw;
    }
  }

  void take_pages() const {
    // The kernel makes a huge page only where a small one exists, and copies what it replaces.
    for (std::size_t at = 0; at + kHugePage <= size(); at += kHugePage) reserve(at, 1);
    ::madvise(data(), size(), kAdviseCollapse);
    // Taking every page now rules out SIGBUS later, and a peer's touching it first. In steps,
    // since a signal undoes a whole call.
    constexpr std::size_t kStep = 16 * kMiB;
    for (std::size_t at = 0; at < size(); at += kStep) reserve(at, std::min(kStep, size() - at));
    ::madvise(data(), size(), kAdvisePopulateWrite);
  }

  [[nodiscard]] const std::shared_ptr<const UniqueFd>& file() const noexcept { return file_; }

 private:
  void reserve(std::size_t offset, std::size_t bytes) const {
    while (::fallocate(file_->get(), 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) !=
           0) {
      if (errno != EINTR) fail_with_errno("reserve shared memory");
    }
  }

  std::shared_ptr<const UniqueFd> file_;
};

class HostAllocator final : public Allocator {
 public:
  [[nodiscard]] std::size_t granularity() const override {
    return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  }

  [[nodiscard]] std::size_t available() const override { return available_memory(); }

  [[nodiscard]] std::shared_ptr<Segment> allocate(std::size_t bytes) const override {
    require_memory(bytes);
    auto segment = std::make_shared<HostSegment>(
        std::make_shared<const UniqueFd>(create_shared_memory("symmem", bytes)), bytes);
    segment->take_pages();
    return segment;
  }
};

class HostMapper final : public Mapper {
 public:
  explicit HostMapper(int rank) noexcept : rank_(rank) {}

  [[nodiscard]] std::shared_ptr<const Mapping> map(
      Step& step, const std::shared_ptr<Segment>& segment) override {
    Message own;
    if (segment)
      own = {encode(segment->size()), static_cast<HostSegment&>(*segment).file(), segment};
    auto mapping = map_offers(step.gather(own), rank_, segment,
                              [](const Message& offer) -> std::shared_ptr<Segment> {
                                // Threads share one mapping, which lets ThreadSanitizer see their
                                // races.
                                if (offer.object)
                                  return std::static_pointer_cast<Segment>(offer.object);
                                std::size_t bytes = 0;
                                decode(offer.bytes, bytes);
                                return std::make_shared<MappedFile>(*offer.descriptor, bytes);
                              });
    mapping->multicast_reason = "host memory has no multicast";
    return mapping;
  }

 private:
  int rank_;
};

}  // namespace

constexpr BackendEntry kHostBackend{
    .backend = Backend::host,
    .on_gpu = false,
    .probe =
        [] {
          return BackendInfo{Backend::host, true, SYMMEM_VERSION};
        },
    .make_allocator = [](Device) -> std::unique_ptr<Allocator> {
      return std::make_unique<HostAllocator>();
    },
    .make_mapper = [](Step&, const MapperContext& context) -> std::unique_ptr<Mapper> {
      return std::make_unique<HostMapper>(context.team.rank());
    }};

}  // namespace symmem::detail
