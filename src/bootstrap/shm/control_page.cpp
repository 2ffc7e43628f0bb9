#include "bootstrap/shm/control_page.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <string_view>
#include <thread>

#include "bootstrap/shm/normal_exit.hpp"
#include "bootstrap/team.hpp"
#include "support/errors.hpp"
#include "support/system.hpp"

namespace symmem::detail {
namespace {

/// Two lines, since some processors fetch them in pairs.
constexpr std::size_t kApart = 128;
constexpr std::size_t kErrorTextBytes = 8192;

// The bits of a rank's fate. None is ever cleared. A normal exit sets the first two.
constexpr std::uint32_t kLeft = 1;
constexpr std::uint32_t kEnded = 2;
constexpr std::uint32_t kFailed = 4;

}  // namespace

/// All zero is a rank that is present.
struct ControlPage::Slot {
  /// Release and acquire: whoever sees that the rank is gone also sees its error, and all else that
  /// it wrote before, such as the last flags of a collective that it completed.
  void add_fate(std::uint32_t bit) noexcept { fate.fetch_or(bit, std::memory_order_release); }
  [[nodiscard]] std::uint32_t load_fate() const noexcept {
    return fate.load(std::memory_order_acquire);
  }

  std::atomic<std::uint32_t> fate;
  std::atomic<bool> is_error_claimed;
  ErrorCode error_code;
  int error_rank;
  std::array<char, kErrorTextBytes> error_text;

  /// Apart from the fate, which waiting ranks poll: every probe writes to the mutex.
  alignas(kApart) pthread_mutex_t liveness_lock;
  std::atomic<bool> has_liveness_lock;
  std::atomic<bool> has_lost_liveness;
  std::atomic<bool> is_exiting;

  Membership::Page membership;
  alignas(kApart) ShmTransport::Page mail;

  alignas(kApart) std::array<std::byte, Team::kNoteBytes> notes;
};

ControlPage::ControlPage(int size, int flags, int file) : size_(size) {
  const std::size_t bytes = size * sizeof(Slot);
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
  if (memory == MAP_FAILED) fail_with_errno("map the group's control page");
  slots_.reset(static_cast<Slot*>(memory), [bytes](Slot* slots) { ::munmap(slots, bytes); });
}

ControlPage ControlPage::in_memory(int size) {
  return {size, MAP_PRIVATE | MAP_ANONYMOUS, -1};
}

UniqueFd ControlPage::create_file(int size) {
  UniqueFd file = create_shared_memory("symmem-control", size * sizeof(Slot));
  // Reserved now, so that no later write can raise SIGBUS.
  int status = EINTR;
  while (status == EINTR) {
    status = ::posix_fallocate(file.get(), 0, static_cast<off_t>(size * sizeof(Slot)));
  }
  if (status != 0) fail_with_errno("reserve the group's control page", status);
  return file;
}

ControlPage ControlPage::in_file(const UniqueFd& file, int size) {
  return {size, MAP_SHARED, file.get()};
}

ControlPage::Slot& ControlPage::slot(int rank) const noexcept {
  return slots_.get()[rank];
}

bool ControlPage::is_gone(int rank) const noexcept {
  return slot(rank).load_fate() != 0;
}

bool ControlPage::has_left(int rank) const noexcept {
  return (slot(rank).load_fate() & kLeft) != 0;
}

bool ControlPage::has_died(int rank) const noexcept {
  return (slot(rank).load_fate() & (kLeft | kEnded)) == kEnded;
}

std::optional<Error> ControlPage::failure_of(int rank) const {
  const Slot& theirs = slot(rank);
  if ((theirs.load_fate() & kFailed) == 0) return std::nullopt;
  return Error(theirs.error_code, theirs.error_text.data(), theirs.error_rank);
}

Error ControlPage::why_gone(int rank) const {
  if (std::optional<Error> failure = failure_of(rank)) return *failure;
  const bool has_ended = (slot(rank).load_fate() & kEnded) != 0;
  const char* fate = has_died(rank) ? " has died, or exited without closing the group"
                     : has_ended    ? " has exited without closing the group"
                                    : " has left the group";
  return {ErrorCode::peer_lost, concat("rank ", rank, fate), rank};
}

std::byte* ControlPage::notes(int rank) const noexcept {
  return slot(rank).notes.data();
}

Membership::Page& ControlPage::membership(int rank) const noexcept {
  return slot(rank).membership;
}

ShmTransport::Page& ControlPage::inbox(int rank) const noexcept {
  return slot(rank).mail;
}

void ControlPage::mark_failed(int rank, const Error& error) const noexcept {
  Slot& own = slot(rank);
  // Relaxed: this only picks the writer, and the fate publishes what it writes.
  if (own.is_error_claimed.exchange(true, std::memory_order_relaxed)) {
    // Another thread is copying its error. Every caller may rely on finding one afterwards.
    while ((own.load_fate() & kFailed) == 0) std::this_thread::yield();
    return;
  }
  own.error_code = error.code();
  own.error_rank = error.rank();
  std::string_view(error.what()).copy(own.error_text.data(), kErrorTextBytes - 1);
  own.add_fate(kFailed);
}

void ControlPage::mark_left(int rank) const noexcept {
  slot(rank).add_fate(kLeft);
}

void ControlPage::mark_exiting(int rank) const noexcept {
  slot(rank).is_exiting = true;
}

void ControlPage::mark_ended(int rank, int socket, Duration patience) const noexcept {
  Slot& theirs = slot(rank);
  std::uint32_t fate = theirs.load_fate();
  const auto is_settled = [&] { return (fate & (kLeft | kEnded)) != 0; };
  if (is_settled()) return;
  const bool is_normal = has_exited_normally(socket, patience).value_or(theirs.is_exiting.load());
  const std::uint32_t verdict = is_normal ? kLeft | kEnded : kEnded;
  while (!is_settled() && !theirs.fate.compare_exchange_weak(fate, fate | verdict)) {
  }
}

bool ControlPage::lock_liveness(int rank) const noexcept {
  Slot& own = slot(rank);
  pthread_mutexattr_t attributes;
  ::pthread_mutexattr_init(&attributes);
  const bool is_held = ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED) == 0 &&
                       ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST) == 0 &&
                       ::pthread_mutex_init(&own.liveness_lock, &attributes) == 0 &&
                       ::pthread_mutex_lock(&own.liveness_lock) == 0;
  ::pthread_mutexattr_destroy(&attributes);
  // Release: a probe must find the mutex initialised and locked.
  own.has_liveness_lock.store(is_held, std::memory_order_release);
  return is_held;
}

void ControlPage::unlock_liveness(int rank) const noexcept {
  ::pthread_mutex_unlock(&slot(rank).liveness_lock);
}

bool ControlPage::has_lost_liveness(int rank) const noexcept {
  Slot& theirs = slot(rank);
  // Acquire: pairs with lock_liveness().
  if (!theirs.has_liveness_lock.load(std::memory_order_acquire)) return false;
  const int status = ::pthread_mutex_trylock(&theirs.liveness_lock);
  if (status == EOWNERDEAD) {
    theirs.has_lost_liveness = true;  // The mutex tells only the first who asks.
    ::pthread_mutex_consistent(&theirs.liveness_lock);
  }
  if (status == EOWNERDEAD || status == 0) ::pthread_mutex_unlock(&theirs.liveness_lock);
  return theirs.has_lost_liveness;
}

}  // namespace symmem::detail
