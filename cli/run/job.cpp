#include "cli/run/job.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <system_error>

#include "bootstrap/launch/exit_notice.hpp"
#include "cli/run/process_tree.hpp"
#include "cli/run/signal_queue.hpp"
#include "cli/status.hpp"
#include "support/errors.hpp"
#include "support/system.hpp"
#include "support/unique_fd.hpp"

namespace symmem::cli {
namespace {

using namespace std::chrono_literals;

/// Long enough for the survivors to notice a lost peer and print their own errors.
constexpr auto kTimeToReport = 1500ms;
constexpr auto kTimeToCleanUp = 2s;
/// Grandchildren end without a signal to us.
constexpr auto kPollInterval = 20ms;

constexpr int kCannotExecute = 126;
constexpr int kNotFound = 127;
constexpr int kSignalBase = 128;

void set_variable(const char* name, const std::string& value) {
  if (::setenv(name, value.c_str(), 1) != 0) detail::fail_with_errno("set a variable");
}

/// The child's side of fork. If exec fails, errno goes to `errors`.
[[noreturn]] void become_rank(int rank, char* const* arguments, pid_t launcher, int errors) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != launcher) ::_exit(kFailure);
  // Ranks would race for the input, so only the first gets it.
  if (rank != 0) ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  ::execvp(arguments[0], arguments);
  const int number = errno;
  [[maybe_unused]] const auto written = ::write(errors, &number, sizeof(number));
  ::_exit(number == ENOENT ? kNotFound : kCannotExecute);
}

class Job {
 public:
  explicit Job(Report report) : report_(report) {}

  void start(std::vector<std::string> program, int ranks) {
    std::vector<char*> arguments(program.size() + 1);
    for (std::size_t i = 0; i < program.size(); ++i) arguments[i] = program[i].data();
    set_variable("SYMMEM_WORLD_SIZE", std::to_string(ranks));
    set_variable("SYMMEM_JOB", id_);
    for (int rank = 0; rank < ranks && status_ == kSuccess; ++rank) {
      start_rank(rank, arguments.data());
    }
  }

  int wait() {
    while (!running_.empty() && status_ == kSuccess) handle_next_signal(1h);
    if (status_ == kSuccess) return status_;

    wait_until(kTimeToReport, [&] { return running_.empty(); });
    ending_ = true;
    send_to_all(SIGTERM);
    wait_until(kTimeToCleanUp, [&] { return living().empty(); });
    // Repeated, since a process may fork between the listing and the signal.
    while (send_to_all(SIGKILL)) handle_next_signal(kPollInterval);
    if (interrupted_at_terminal_) {
      // A shell leaves its loop or script only if the command died of the Ctrl-C.
      std::signal(SIGINT, SIG_DFL);
      std::raise(SIGINT);
    }
    return status_;
  }

 private:
  void start_rank(int rank, char* const* arguments) {
    set_variable("SYMMEM_RANK", std::to_string(rank));
    std::array<int, 2> ends = {};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) detail::fail_with_errno("make a pipe");
    const detail::UniqueFd reader(ends[0]);
    {
      const detail::UniqueFd writer(ends[1]);
      const pid_t launcher = ::getpid();
      const pid_t pid = ::fork();
      if (pid < 0) detail::fail_with_errno("start a process");
      if (pid == 0) become_rank(rank, arguments, launcher, writer.get());
      running_[pid] = rank;
    }
    int number = 0;
    if (::read(reader.get(), &number, sizeof(number)) <= 0) return;
    say("cannot run '", arguments[0], "': ", std::generic_category().message(number),
        number == ENOENT ? "; give its path, or add its folder to PATH" : "");
    status_ = number == ENOENT ? kNotFound : kCannotExecute;
    ending_ = true;
  }

  template <class Condition>
  void wait_until(std::chrono::milliseconds limit, const Condition& done) {
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (!done() && std::chrono::steady_clock::now() < deadline) {
      handle_next_signal(kPollInterval);
    }
  }

  void handle_next_signal(std::chrono::milliseconds patience) {
    const auto signal = signals_.take(patience);
    if (!signal) return;
    if (signal->number != SIGCHLD) {
      if (status_ == kSuccess) status_ = kSignalBase + signal->number;
      ending_ = true;
      interrupted_at_terminal_ |= signal->from_terminal && signal->number == SIGINT;
      if (!signal->from_terminal) send_to_all(signal->number);
      return;
    }
    // Signals merge. The one that arrives is from the first to end: the cause, not a consequence.
    reap(signal->sender);
    while (reap(-1)) {
    }
  }

  bool reap(pid_t which) {
    int outcome = 0;
    const pid_t pid = ::waitpid(which, &outcome, WNOHANG);
    if (pid <= 0) return false;
    const auto rank = running_.extract(pid);
    if (rank) exit_notices_.push_back(detail::announce_end(id_, rank.mapped()));
    if (rank && outcome != 0 && !ending_) record_failure(rank.mapped(), outcome);
    return true;
  }

  /// Later failures are said too: a rank that is slow to die ends after those who noticed it.
  void record_failure(int rank, int outcome) {
    const int signal = WIFSIGNALED(outcome) ? WTERMSIG(outcome) : 0;
    const int status = signal != 0 ? kSignalBase + signal : WEXITSTATUS(outcome);
    if (status_ == kSuccess) status_ = status;
    if (signal != 0) {
      say("rank ", rank, " was killed by signal ", signal, " (", ::strsignal(signal), ")");
    } else if (report_ == Report::every_failure) {
      say("rank ", rank, " exited with status ", status);
    }
  }

  [[nodiscard]] std::set<pid_t> living() const {
    const std::vector<pid_t> members = tree_.members();
    std::set<pid_t> pids(members.begin(), members.end());
    for (const auto& [pid, rank] : running_) pids.insert(pid);
    return pids;
  }

  /// Whether any process was left to receive it.
  bool send_to_all(int number) {
    bool received = false;
    for (const pid_t pid : living()) received |= ::kill(pid, number) == 0;
    return received;
  }

  Report report_;
  std::string id_ = detail::random_id();
  std::vector<detail::UniqueFd> exit_notices_;
  SignalQueue signals_;
  ProcessTree tree_;
  std::map<pid_t, int> running_;
  int status_ = kSuccess;
  /// From then on, ranks fail through no fault of their own.
  bool ending_ = false;
  bool interrupted_at_terminal_ = false;
};

}  // namespace

int run_job(const std::vector<std::string>& program, int ranks, Report report) {
  Job job(report);
  job.start(program, ranks);
  return job.wait();
}

}  // namespace symmem::cli
