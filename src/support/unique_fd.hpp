#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <utility>

// A program may have closed its standard descriptors. If one of ours took such a number, whatever
// the program prints would land in shared memory or in a peer's socket.
namespace symmem::detail {

/// While it lives, no new descriptor gets the number of a closed standard one.
class StandardDescriptorGuard {
 public:
  StandardDescriptorGuard() noexcept {
    for (int& filler : fillers_) {
      filler = ::open("/", O_PATH | O_CLOEXEC);  // Reading and writing fail as on a closed one.
      if (filler > STDERR_FILENO) ::close(std::exchange(filler, -1));
      if (filler < 0) break;
    }
  }
  StandardDescriptorGuard(const StandardDescriptorGuard&) = delete;
  StandardDescriptorGuard& operator=(const StandardDescriptorGuard&) = delete;
  ~StandardDescriptorGuard() {
    for (const int filler : fillers_) {
      if (filler >= 0) ::close(filler);
    }
  }

 private:
  std::array<int, 3> fillers_ = {-1, -1, -1};
};

/// Never 0, 1 or 2.
class UniqueFd {
 public:
  UniqueFd() = default;
  /// Moves a standard number out of the way. If none is free, it is empty and errno says so.
  explicit UniqueFd(int fd) noexcept : fd_(fd) {
    if (fd < 0 || fd > STDERR_FILENO) return;
    fd_ = ::fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    ::close(fd);
  }
  /// What `open` returns. Another thread cannot print to it even before it has been moved.
  template <class Open>
  static UniqueFd opened_by(const Open& open) {
    const StandardDescriptorGuard guard;
    return UniqueFd(open());
  }

  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd() {
    if (fd_ >= 0) ::close(fd_);
  }

  [[nodiscard]] int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace symmem::detail
