#include "exec/tuning_table.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <sstream>
#include <system_error>
#include <utility>

#include "support/ascii.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "support/unique_fd.hpp"

namespace symmem::detail {
namespace {

using Cells = std::vector<std::string>;

constexpr std::string_view kTuningMark = "symmem-tuning";
constexpr int kTuningVersion = 1;
constexpr std::array<std::string_view, 4> kSiteNames = {"host", "shared_gpu", "separate_gpus",
                                                        "pcie"};
/// Far more than all possible rows take.
constexpr std::size_t kLargestTuningFile = kMiB;

Cells heading_cells() {
  Cells cells = {"kind", "ranks"};
  for (const TuningColumn& column : kTuningColumns) cells.emplace_back(column.name);
  return cells;
}

/// In lower case, up to any comment.
Cells cells_of(std::string_view line) {
  consume(line, "\xEF\xBB\xBF");  // The byte order mark of Windows editors.
  std::istringstream words(to_lower(line.substr(0, line.find('#'))));
  words.imbue(std::locale::classic());
  Cells cells;
  for (std::string word; words >> word;) cells.push_back(word);
  return cells;
}

/// The kind is flush left, and each number flush right under its heading.
std::string line_of(const Cells& cells) {
  const Cells heading = heading_cells();
  std::string line = cells.front();
  std::size_t end = name_of(Site::separate_gpus).size();
  for (std::size_t index = 1; index < cells.size(); ++index) {
    end += 2 + heading[index].size();
    line.resize(std::max(line.size() + 1, end - std::min(end, cells[index].size())), ' ');
    line += cells[index];
  }
  return line;
}

void check_tuning_version(const Cells& cells, const std::string& where) {
  if (cells.size() != 2 || cells[0] != kTuningMark) {
    reject(where, ": a tuning table is UTF-8 text that starts with '", kTuningMark, ' ',
           kTuningVersion, "'; name a file that `symmem tune` wrote");
  }
  const std::int64_t version = parse_integer(cells[1], where, 1, std::numeric_limits<int>::max());
  if (version > kTuningVersion) {
    reject(where, ": the table has version ", version, ", and symmem " SYMMEM_VERSION " reads ",
           kTuningVersion, "; upgrade symmem, or tune into another file");
  }
}

TuningTable::Row parse_tuning_row(const Cells& cells, std::size_t line, const std::string& where) {
  const auto* site = std::ranges::find(kSiteNames, cells[0]);
  if (site == kSiteNames.end()) {
    reject(where, ": '", cells[0], "' is not a kind; use host, shared_gpu, separate_gpus or pcie");
  }
  if (cells.size() != 2 + kTuningColumns.size()) {
    reject(where, ": the row has ", cells.size(), " values; give ", 2 + kTuningColumns.size(),
           ", with blanks between them and none within, as in 16K");
  }
  TuningTable::Row row{
      .site = static_cast<Site>(site - kSiteNames.begin()),
      .ranks = static_cast<int>(parse_integer(cells[1], where + ", ranks", 1, kMaxRanks)),
      .thresholds = {},
      .line = line};
  // For any threshold that has no column.
  row.thresholds = built_in_thresholds(row.site, row.ranks);
  auto cell = cells.begin() + 2;
  for (const auto& [name, threshold] : kTuningColumns) {
    row.thresholds.*threshold =
        *cell == "always" ? kAlways : parse_size(*cell, concat(where, ", ", name));
    ++cell;
  }
  return row;
}

}  // namespace

std::string_view name_of(Site site) {
  return kSiteNames[static_cast<std::size_t>(site)];
}

std::string format_threshold(std::size_t bytes) {
  if (bytes == kAlways) return "always";
  if (bytes == 0 || bytes % kKiB != 0) return std::to_string(bytes);
  return bytes % kMiB == 0 ? concat(bytes / kMiB, 'M') : concat(bytes / kKiB, 'K');
}

std::string describe(const Thresholds& thresholds) {
  std::string text;
  for (const auto& [name, threshold] : kTuningColumns) {
    text += concat(text.empty() ? "" : ", ", name, ' ', format_threshold(thresholds.*threshold));
  }
  return text;
}

TuningTable TuningTable::parse(const std::string& text, std::string_view source) {
  TuningTable table;
  int lines_with_cells = 0;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    table.lines_.push_back(line);
    const Cells cells = cells_of(line);
    if (cells.empty()) continue;
    const std::string where = concat(source, ", line ", table.lines_.size());
    if (++lines_with_cells == 1) {
      check_tuning_version(cells, where);
    } else if (lines_with_cells == 2) {
      if (cells == heading_cells()) continue;
      reject(where, ": the heading must be '", line_of(heading_cells()), "'");
    } else {
      const Row row = parse_tuning_row(cells, table.lines_.size() - 1, where);
      if (table.find(row.site, row.ranks) != nullptr) {
        reject(where, ": a second row for ", name_of(row.site), " with ", row.ranks,
               " ranks; keep one");
      }
      table.rows_.push_back(row);
    }
  }
  if (lines_with_cells < 2) {
    reject(source, lines_with_cells == 0 ? " holds no table" : " ends before its heading",
           "; name a file that `symmem tune` wrote");
  }
  std::ranges::sort(table.rows_, {}, [](const Row& row) { return std::pair(row.site, row.ranks); });
  return table;
}

TuningTable TuningTable::read(const std::string& path) {
  const auto refuse = [&](const std::string& cause) {
    reject("cannot read '", path, "': ", cause, "; name a file that `symmem tune` wrote");
  };
  // Opening a fifo must not wait for its writer.
  const UniqueFd file(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status = {};
  if (!file || ::fstat(file.get(), &status) != 0) refuse(std::generic_category().message(errno));
  if (!S_ISREG(status.st_mode)) refuse("it is not a regular file");

  std::string text;
  std::array<char, 4096> chunk{};
  while (const ssize_t count = ::read(file.get(), chunk.data(), chunk.size())) {
    if (count < 0 && errno != EINTR) refuse(std::generic_category().message(errno));
    if (count > 0) text.append(chunk.data(), count);
    if (text.size() > kLargestTuningFile) refuse("it is too large for a tuning table");
  }
  return parse(text, path);
}

const Thresholds* TuningTable::find(Site site, int ranks) const noexcept {
  for (const Row& row : rows_) {
    if (row.site == site && row.ranks == ranks) return &row.thresholds;
  }
  return nullptr;
}

std::string TuningTable::text_with(Site site, int ranks, const Thresholds& thresholds) const {
  std::vector<std::string> lines = lines_;
  if (lines.empty()) {
    lines = {concat(kTuningMark, ' ', kTuningVersion),
             concat("# The largest sizes at which symmem chooses each algorithm, if ",
                    kTuningVariable, " names this file."),
             line_of(heading_cells())};
  }
  Cells cells = {std::string(name_of(site)), std::to_string(ranks)};
  for (const TuningColumn& column : kTuningColumns) {
    cells.push_back(format_threshold(thresholds.*column.threshold));
  }
  const auto old = std::ranges::find_if(
      rows_, [&](const Row& row) { return row.site == site && row.ranks == ranks; });
  (old != rows_.end() ? lines[old->line] : lines.emplace_back()) = line_of(cells);

  std::string text;
  for (const std::string& line : lines) text += line + '\n';
  return text;
}

}  // namespace symmem::detail
