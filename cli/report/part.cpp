#include "cli/report/part.hpp"

#include <fcntl.h>
#include <pwd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <optional>
#include <sstream>
#include <string_view>
#include <thread>

#include "bootstrap/deadline.hpp"
#include "cli/run/process_tree.hpp"
#include "cli/status.hpp"
#include "support/ascii.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "support/unique_fd.hpp"

namespace symmem::cli {
namespace {

using detail::concat;
using detail::UniqueFd;

/// A process that is stuck in a driver may never end.
constexpr std::chrono::seconds kTimeToDie{2};
constexpr int kErrorLinesKept = 3;

UniqueFd make_capture() {
  UniqueFd file(::memfd_create("symmem-report", MFD_CLOEXEC));
  if (!file || ::fcntl(file.get(), F_SETFL, O_APPEND) != 0) detail::fail_with_errno("make a file");
  return file;
}

std::string captured_in(const UniqueFd& file) {
  std::string text;
  std::array<char, 4096> chunk{};
  for (ssize_t count = 0;
       (count = ::pread(file.get(), chunk.data(), chunk.size(), std::ssize(text))) > 0;) {
    text.append(chunk.data(), count);
  }
  return text;
}

/// The first few that are this command's errors, and not a vendor's log or news of progress.
std::string errors_in(const std::string& printed) {
  constexpr std::string_view kOurs = "symmem: ";
  std::string errors;
  std::istringstream lines(printed);
  int kept = 0;
  for (std::string line; kept < kErrorLinesKept && std::getline(lines, line);) {
    if (!line.starts_with(kOurs)) continue;
    line.erase(0, kOurs.size());
    if (line.starts_with("measured ") || line.starts_with("The ranks are ")) continue;
    errors += concat(kept++ == 0 ? "" : ". ", line);
  }
  return errors;
}

std::vector<std::string> private_names() {
  std::vector<std::string> names;
  if (utsname system{}; ::uname(&system) == 0) names.emplace_back(system.nodename);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the report has one thread.
  if (const passwd* user = ::getpwuid(::geteuid())) names.emplace_back(user->pw_name);
  for (const char* variable : {"HOSTNAME", "USER", "LOGNAME", "SUDO_USER"}) {
    if (const auto name = detail::environment(variable)) names.push_back(*name);
  }
  for (std::string& name : names) name = detail::to_lower(name.substr(0, name.find('.')));
  std::erase(names, "");
  return names;
}

bool is_letter(char c) {
  return c >= 'a' && c <= 'z';
}

/// "ann" is in "ann@node" and "ann2", but not in "cannot".
bool has_name(const std::string& word, const std::string& name) {
  for (std::size_t at = 0; (at = word.find(name, at)) != std::string::npos; ++at) {
    const std::size_t end = at + name.size();
    if ((at == 0 || !is_letter(word[at - 1])) && !is_letter(word[end])) return true;
  }
  return false;
}

std::string word_without_names(const std::string& word, const std::vector<std::string>& names) {
  const std::string lower = detail::to_lower(word);
  const bool is_path = word.find('/') != std::string::npos;
  if (std::ranges::any_of(names, [&](const auto& name) { return has_name(lower, name); })) {
    return is_path ? "PATH" : "NAME";
  }
  for (const char* system : {"/dev/nvidia", "/proc/sys/", "/sys/kernel/"}) {
    if (word.starts_with(system)) return word;
  }
  if (is_path) return "PATH";
  const std::string bare = word.substr(0, word.find_last_not_of(".:") + 1);
  const bool is_address = std::ranges::count(bare, '.') >= 3 || std::ranges::count(bare, ':') >= 2;
  return is_address ? "ADDRESS" : word;
}

}  // namespace

PartOutcome run_part(std::vector<std::string> arguments, Duration limit) {
  arguments.insert(arguments.begin(), std::filesystem::read_symlink("/proc/self/exe").string());
  std::vector<char*> words(arguments.size() + 1);
  std::ranges::transform(arguments, words.begin(), [](std::string& word) { return word.data(); });
  const UniqueFd output = make_capture();
  const UniqueFd errors = make_capture();
  const ProcessTree tree;
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, there would be no status to wait for.
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) detail::fail_with_errno("start a process");
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() == parent && ::dup2(output.get(), STDOUT_FILENO) >= 0 &&
        ::dup2(errors.get(), STDERR_FILENO) >= 0) {
      ::execv(words[0], words.data());
    }
    ::_exit(kFailure);
  }

  int status = 0;
  bool has_ended = false;
  for (const detail::Deadline deadline(limit); !has_ended && !deadline.has_passed();) {
    std::this_thread::sleep_for(detail::kPollInterval);
    has_ended = ::waitpid(child, &status, WNOHANG) == child;
  }
  // Before the end, at which the ranks blame each other.
  const std::string said = without_names(errors_in(captured_in(errors)));
  for (const detail::Deadline deadline(kTimeToDie); !deadline.has_passed();) {
    const std::vector<pid_t> living = tree.members();
    if (living.empty()) break;
    for (const pid_t process : living) ::kill(process, SIGKILL);
    std::this_thread::sleep_for(detail::kPollInterval);
  }

  const std::string also = said.empty() ? "" : ". " + said;
  std::string failure;
  if (!has_ended) {
    failure = concat("it was stopped after ", detail::format_duration(limit),
                     "; if it was only slow, raise --time-limit", also);
  } else if (WIFSIGNALED(status)) {
    failure = concat("it was killed by signal ", WTERMSIG(status), " (",
                     ::strsignal(WTERMSIG(status)), ')', also);
  } else if (status != 0) {
    failure = said.empty() ? concat("it exited with status ", WEXITSTATUS(status)) : said;
  }
  return {captured_in(output), failure};
}

std::string without_names(std::string text) {
  // First, since it may have blanks in it.
  const std::string home = detail::environment("HOME").value_or("");
  for (std::size_t at = 0; home.size() > 1 && (at = text.find(home, at)) != std::string::npos;) {
    text.replace(at++, home.size(), "/");
  }
  const std::vector<std::string> names = private_names();
  std::string result;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t end = std::min(text.find_first_of(" \t\n,;()<>[]'\"`", at), text.size());
    result += word_without_names(text.substr(at, end - at), names) + text.substr(end, 1);
    at = end + 1;
  }
  return result;
}

}  // namespace symmem::cli
