#include "bootstrap/shm/normal_exit.hpp"

#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "bootstrap/deadline.hpp"
#include "bootstrap/socket/abstract_socket.hpp"
#include "support/errors.hpp"
#include "support/fork.hpp"
#include "support/system.hpp"
#include "support/unique_fd.hpp"

namespace symmem::detail {
namespace {

/// To others, /proc shows an exit status of 0.
bool may_inspect(pid_t process) {
  char first = 0;
  return ::readlink(concat("/proc/", process, "/cwd").c_str(), &first, 1) >= 0 || errno == ENOENT;
}

std::optional<bool> was_reaped_with_success(int socket) {
  // SO_PEERPIDFD, struct pidfd_info and PIDFD_GET_INFO, which are newer than most C libraries.
  constexpr int kPeerPidFd = 77;
  constexpr std::uint64_t kExitInfo = 8;
  struct Info {
    std::uint64_t mask = kExitInfo;
    std::array<std::uint32_t, 13> ids = {};
    int exit_status = 0;
  } info;
  const UniqueFd process = UniqueFd::opened_by([&] {
    int number = -1;
    socklen_t length = sizeof(number);
    return ::getsockopt(socket, SOL_SOCKET, kPeerPidFd, &number, &length) == 0 ? number : -1;
  });
  if (::ioctl(process.get(), _IOWR(0xFF, 11, Info), &info) != 0) return std::nullopt;
  return (info.mask & kExitInfo) != 0 ? std::optional(info.exit_status == 0) : std::nullopt;
}

struct ExitHooks {
  ExitHooks() {
    ::on_exit([](int status, void*) { status == 0 ? note_normal_exit() : void(); }, nullptr);
  }

  OncePerFork emptying;
  std::mutex mutex;
  std::vector<std::weak_ptr<const std::function<void(bool)>>> all;
};

ExitHooks& exit_hooks() {
  static auto& hooks = *new ExitHooks;  // Groups in static objects outlive it otherwise.
  hooks.emptying.run([] { abandon(hooks.mutex, hooks.all); });
  return hooks;
}

void call_exit_hooks(bool is_normal) noexcept {
  ExitHooks& hooks = exit_hooks();
  std::unique_lock lock(hooks.mutex);
  const auto all = hooks.all;
  lock.unlock();  // A hook may wait.
  for (const auto& weak : all) {
    if (const auto hook = weak.lock()) (*hook)(is_normal);
  }
}

}  // namespace

std::optional<bool> has_exited_normally(int socket, Duration patience) noexcept try {
  const std::optional<ucred> peer = peer_of(socket);
  if (!peer) return std::nullopt;
  for (const Deadline deadline(patience); may_inspect(peer->pid);) {
    const std::optional<Process> process = find_process(peer->pid);
    if (!process) break;
    if (process->exit_status) return *process->exit_status == 0;
    if (process->is_zombie || deadline.has_passed()) return std::nullopt;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return was_reaped_with_success(socket);
} catch (const std::exception&) {
  return std::nullopt;
}

void note_normal_exit() noexcept {
  call_exit_hooks(true);
}

void note_coming_exit() noexcept {
  call_exit_hooks(false);
}

std::shared_ptr<const void> at_exit(std::function<void(bool)> hook) {
  auto kept = std::make_shared<const std::function<void(bool)>>(std::move(hook));
  ExitHooks& hooks = exit_hooks();
  const std::scoped_lock lock(hooks.mutex);
  std::erase_if(hooks.all, [](const auto& weak) { return weak.expired(); });
  hooks.all.push_back(kept);
  return kept;
}

}  // namespace symmem::detail
