#include "cli/tune/table_file.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <filesystem>

#include "cli/output_file.hpp"
#include "exec/tuning_table.hpp"
#include "support/errors.hpp"
#include "support/unique_fd.hpp"

namespace symmem::cli {
namespace {

namespace fs = std::filesystem;
using detail::TuningTable;
using detail::UniqueFd;

TuningTable table_to_update(const std::string& path, const fs::path& target) {
  if (!fs::exists(target) || (fs::is_regular_file(target) && fs::is_empty(target))) return {};
  try {
    return TuningTable::read(path);
  } catch (const Error& error) {
    detail::reject(error.what(), ". The file is left as it is");
  }
}

}  // namespace

void check_can_save(const std::string& path) {
  table_to_update(path, writable_target(path));
}

void save_row(const std::string& path, detail::Site site, int ranks,
              const detail::Thresholds& thresholds) {
  const fs::path target = writable_target(path);
  // The folder is locked, since the file is about to be another. Not every file system has locks.
  const UniqueFd folder(::open(target.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) ::flock(folder.get(), LOCK_EX);
  replace_file(target, table_to_update(path, target).text_with(site, ranks, thresholds));
}

}  // namespace symmem::cli
