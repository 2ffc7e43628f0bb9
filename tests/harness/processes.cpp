#include "harness/processes.hpp"

#include <execinfo.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <optional>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>

#include "support/unique_fd.hpp"

namespace symmem::testing {
namespace {

using ::testing::TestPartResult;

/// How long the other ranks may go on once one has crashed.
constexpr std::chrono::seconds kGraceAfterCrash{3};
constexpr int kPrintStackSignal = SIGUSR2;

struct Child {
  pid_t pid = -1;
  /// The signal that must end it, or 0.
  int fatal_signal = 0;
  /// A file, not a pipe: a child never blocks on it, and what it wrote outlives a SIGKILL.
  detail::UniqueFd reports;
  /// From waitpid; empty while the child runs, and if the watchdog ended it.
  std::optional<int> status;
};

/// Writes each result as four fields, each ended by a zero byte.
class ReportWriter : public ::testing::EmptyTestEventListener {
 public:
  explicit ReportWriter(int fd) : fd_(fd) {}

  void OnTestPartResult(const TestPartResult& result) override {
    if (result.passed()) return;
    std::ostringstream text;
    text << result.type() << '\0' << (result.file_name() != nullptr ? result.file_name() : "")
         << '\0' << result.line_number() << '\0' << result.message() << '\0';
    const std::string record = text.str();
    if (::write(fd_, record.data(), record.size()) < 0) ::_exit(EXIT_FAILURE);
  }

 private:
  int fd_;
};

void read_reports(const Child& child, const std::string& label,
                  std::vector<TestPartResult>& results) {
  std::stringstream text;
  std::array<char, 4096> chunk{};
  ::lseek(child.reports.get(), 0, SEEK_SET);
  for (ssize_t got = 0; (got = ::read(child.reports.get(), chunk.data(), chunk.size())) > 0;) {
    text.write(chunk.data(), got);
  }
  const auto next = [&](std::string& field) { return !std::getline(text, field, '\0').fail(); };
  std::string type;
  std::string file;
  std::string line;
  std::string message;
  while (next(type) && next(file) && next(line) && next(message)) {
    results.emplace_back(static_cast<TestPartResult::Type>(std::stoi(type)), file.c_str(),
                         std::stoi(line), (label + message).c_str());
  }
}

/// `addr2line -Cfe PROGRAM OFFSET...` turns the offsets into names.
void print_stack(int /*signal*/) {
  std::array<void*, 48> frames{};
  const int depth = ::backtrace(frames.data(), frames.size());
  ::dprintf(STDERR_FILENO, "Stack of thread %d of process %d:\n", ::gettid(), ::getpid());
  ::backtrace_symbols_fd(frames.data(), depth, STDERR_FILENO);
}

void print_stack_and_die(int signal) {
  print_stack(signal);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void install_stack_printers() {
  void* frame = nullptr;
  ::backtrace(&frame, 1);  // The first call loads a library, which a handler must not do.
  std::signal(kPrintStackSignal, print_stack);
  for (const int signal : {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE}) {
    struct sigaction current = {};
    ::sigaction(signal, nullptr, &current);
    // A sanitizer's handler says more.
    if (current.sa_handler == SIG_DFL) std::signal(signal, print_stack_and_die);
  }
}

void ask_for_stacks(pid_t process) {
  std::error_code ignored;
  const std::string threads = "/proc/" + std::to_string(process) + "/task";
  for (const auto& thread : std::filesystem::directory_iterator(threads, ignored)) {
    ::syscall(SYS_tgkill, process, std::stoi(thread.path().filename()), kPrintStackSignal);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

[[noreturn]] void become_rank(const RankBody& body, int rank, int reports) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  install_stack_printers();
  auto& listeners = ::testing::UnitTest::GetInstance()->listeners();
  delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new ReportWriter(reports));
  run_reporting_exceptions(body, rank);
  std::fflush(nullptr);
  ::_exit(EXIT_SUCCESS);
}

Child start(const RankBody& body, int rank) {
  Child child;
  child.reports = detail::UniqueFd(::memfd_create("test-reports", MFD_CLOEXEC));
  if (!child.reports) throw std::system_error(errno, std::generic_category(), "memfd_create");
  std::fflush(nullptr);
  child.pid = ::fork();
  if (child.pid < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (child.pid == 0) become_rank(body, rank, child.reports.get());
  return child;
}

void reap(std::vector<Child>& children, const ProcessOptions& options) {
  auto deadline = std::chrono::steady_clock::now() + options.watchdog;
  std::size_t running = children.size();
  while (running > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    for (Child& child : children) {
      int status = 0;
      if (child.status || ::waitpid(child.pid, &status, WNOHANG) != child.pid) continue;
      child.status = status;
      --running;
      if (WIFSIGNALED(status) && options.on_death) {
        options.on_death(static_cast<int>(&child - children.data()));
      }
      if (WIFSIGNALED(status) && WTERMSIG(status) != child.fatal_signal) {
        deadline = std::min(deadline, std::chrono::steady_clock::now() + kGraceAfterCrash);
      }
    }
  }
  for (const Child& child : children) {
    if (!child.status) ask_for_stacks(child.pid);
  }
  for (const Child& child : children) {
    if (!child.status) ::kill(child.pid, SIGKILL);
  }
  for (const Child& child : children) {
    if (!child.status) ::waitpid(child.pid, nullptr, 0);
  }
}

std::string exit_with(int status) {
  return "exited with status " + std::to_string(status);
}

std::string death_by(int signal) {
  return "died by signal " + std::to_string(signal);
}

std::string describe_end(const Child& child) {
  if (!child.status) return "hung until the watchdog killed it";
  const int status = *child.status;
  return WIFSIGNALED(status) ? death_by(WTERMSIG(status)) : exit_with(WEXITSTATUS(status));
}

}  // namespace

void run_reporting_exceptions(const RankBody& body, int rank) {
  try {
    body(rank);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "uncaught exception: " << error.what();
  } catch (...) {
    ADD_FAILURE() << "uncaught exception of unknown type";
  }
}

std::vector<TestPartResult> collect_from_processes(int count, const RankBody& body,
                                                   const ProcessOptions& options) {
  std::vector<Child> children;
  children.reserve(count);
  for (int rank = 0; rank < count; ++rank) children.push_back(start(body, rank));
  for (const auto& [rank, signal] : options.dies_by_signal) children[rank].fatal_signal = signal;
  reap(children, options);

  std::vector<TestPartResult> results;
  for (int rank = 0; rank < count; ++rank) {
    const std::string label = count > 1 ? "rank " + std::to_string(rank) + ": " : "";
    read_reports(children[rank], label, results);

    const int signal = children[rank].fatal_signal;
    const bool skips = std::ranges::any_of(results, &TestPartResult::skipped);
    const std::string expected = signal == 0 || skips ? exit_with(0) : death_by(signal);
    const std::string actual = describe_end(children[rank]);
    if (actual == expected) continue;
    std::ostringstream message;
    message << label << "the process " << actual << "; it should have " << expected;
    results.emplace_back(TestPartResult::kNonFatalFailure, __FILE__, __LINE__,
                         message.str().c_str());
  }
  return results;
}

void run_processes(int count, const RankBody& body, const ProcessOptions& options) {
  for (const TestPartResult& result : collect_from_processes(count, body, options)) {
    if (result.skipped()) {
      if (!::testing::Test::IsSkipped()) [&] { GTEST_SKIP() << result.message(); }();
    } else {
      ADD_FAILURE_AT(result.file_name(), result.line_number()) << result.message();
    }
  }
}

}  // namespace symmem::testing
