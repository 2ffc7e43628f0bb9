#include "cli/tune/table_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <string_view>
#include <system_error>

#include "exec/tuning_table.hpp"
#include "support/errors.hpp"
#include "support/system.hpp"
#include "support/unique_fd.hpp"

namespace symmem::cli {
namespace {

namespace fs = std::filesystem;
using detail::TuningTable;
using detail::UniqueFd;

/// A link stays a link, and what it points to is replaced.
fs::path target_of(const std::string& path) {
  if (path.empty()) detail::reject("-o: the name is empty; name a file");
  std::error_code error;
  fs::path target = fs::weakly_canonical(fs::absolute(path), error);
  if (error)
    detail::reject("cannot write '", path, "': ", error.message(), "; name another with -o");
  return target;
}

TuningTable table_to_update(const std::string& path, const fs::path& target) {
  const bool exists = fs::exists(target);
  if (::access(target.parent_path().c_str(), W_OK) != 0 ||
      (exists && ::access(target.c_str(), W_OK) != 0)) {
    detail::reject("cannot write '", path, "': ", std::generic_category().message(errno),
                   "; name another with -o");
  }
  if (!exists || (fs::is_regular_file(target) && fs::is_empty(target))) return {};
  try {
    return TuningTable::read(path);
  } catch (const Error& error) {
    detail::reject(error.what(), ". The file is left as it is");
  }
}

bool write_all(const UniqueFd& file, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = ::write(file.get(), text.data(), text.size());
    if (count < 0) return false;
    text.remove_prefix(count);
  }
  return ::fsync(file.get()) == 0;
}

void replace_file(const fs::path& target, std::string_view text) {
  const fs::path draft = target.parent_path() / (".symmem-tune-" + detail::random_id());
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

}  // namespace

void check_can_save(const std::string& path) {
  table_to_update(path, target_of(path));
}

void save_row(const std::string& path, detail::Site site, int ranks,
              const detail::Thresholds& thresholds) {
  const fs::path target = target_of(path);
  // The folder is locked, since the file is about to be another. Not every file system has locks.
  const UniqueFd folder(::open(target.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) ::flock(folder.get(), LOCK_EX);
  replace_file(target, table_to_update(path, target).text_with(site, ranks, thresholds));
}

}  // namespace symmem::cli
