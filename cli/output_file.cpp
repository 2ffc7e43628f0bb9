#include "cli/output_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "support/errors.hpp"
#include "support/system.hpp"
#include "support/unique_fd.hpp"

namespace symmem::cli {
namespace {

namespace fs = std::filesystem;
using detail::UniqueFd;

bool write_all(const UniqueFd& file, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = ::write(file.get(), text.data(), text.size());
    if (count < 0) return false;
    text.remove_prefix(count);
  }
  return ::fsync(file.get()) == 0;
}

}  // namespace

fs::path writable_target(const std::string& path) {
  if (path.empty()) detail::reject("-o: the name is empty; name a file");
  std::error_code error;
  fs::path target = fs::weakly_canonical(fs::absolute(path), error);
  if (!error && (::access(target.parent_path().c_str(), W_OK) != 0 ||
                 (fs::exists(target) && ::access(target.c_str(), W_OK) != 0))) {
    error.assign(errno, std::generic_category());
  }
  if (error)
    detail::reject("cannot write '", path, "': ", error.message(), "; name another with -o");
  return target;
}

void replace_file(const fs::path& target, std::string_view text) {
  const fs::path draft = target.parent_path() / (".symmem-draft-" + detail::random_id());
  const UniqueFd file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  struct stat old = {};
  const bool is_replaced =
      file && (::stat(target.c_str(), &old) != 0 || ::fchmod(file.get(), old.st_mode) == 0) &&
      write_all(file, text) && ::rename(draft.c_str(), target.c_str()) == 0;
  if (is_replaced) return;
  const int cause = errno;
  ::unlink(draft.c_str());
  detail::fail_with_errno("write " + target.string(), cause);
}

}  // namespace symmem::cli
