#include "harness/processes.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <exception>
#include <optional>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>

#include "support/unique_fd.hpp"

namespace symmem::testing {
namespace {

using ::testing::TestPartResult;

struct Child {
  pid_t pid = -1;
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

[[noreturn]] void become_rank(const RankBody& body, int rank, int reports) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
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

void reap(std::vector<Child>& children, std::chrono::milliseconds watchdog) {
  const auto deadline = std::chrono::steady_clock::now() + watchdog;
  std::size_t running = children.size();
  while (running > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    for (Child& child : children) {
      int status = 0;
      if (child.status || ::waitpid(child.pid, &status, WNOHANG) != child.pid) continue;
      child.status = status;
      --running;
    }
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
  reap(children, options.watchdog);

  std::vector<TestPartResult> results;
  for (int rank = 0; rank < count; ++rank) {
    const std::string label = count > 1 ? "rank " + std::to_string(rank) + ": " : "";
    read_reports(children[rank], label, results);

    const auto signal = options.dies_by_signal.find(rank);
    const std::string expected =
        signal == options.dies_by_signal.end() ? exit_with(0) : death_by(signal->second);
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
