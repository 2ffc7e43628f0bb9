#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include <symmem/export.hpp>

#include "exec/thresholds.hpp"

// The file in which `symmem tune` saves thresholds; docs/how-to/tuning.md has its format. Users
// keep these files, so version 1 must stay readable.
namespace symmem::detail {

inline constexpr const char* kTuningVariable = "SYMMEM_TUNING";

struct TuningColumn {
  std::string_view name;
  std::size_t Thresholds::*threshold;
};

inline constexpr std::array<TuningColumn, 6> kTuningColumns{{
    {"packet_symmetric", &Thresholds::packet_if_symmetric},
    {"packet_ordinary", &Thresholds::packet_otherwise},
    {"one_shot_symmetric", &Thresholds::one_shot_if_symmetric},
    {"one_shot_ordinary", &Thresholds::one_shot_otherwise},
    {"norm_packet", &Thresholds::norm_packet},
    {"norm_one_shot", &Thresholds::norm_one_shot},
}};

SYMMEM_API std::string_view name_of(Site site);
/// Exactly, in one word: "1000", "16K", "2M" or "always".
SYMMEM_API std::string format_threshold(std::size_t bytes);
/// "packet_symmetric 2K, packet_ordinary 32K, ...".
std::string describe(const Thresholds& thresholds);

class SYMMEM_API TuningTable {
 public:
  struct Row {
    Site site;
    int ranks;
    Thresholds thresholds;
    /// Of the text, from 0.
    std::size_t line;
  };

  /// Has no rows.
  TuningTable() = default;
  /// Both throw invalid_argument, with the line, its fault and the remedy.
  static TuningTable parse(const std::string& text, std::string_view source);
  static TuningTable read(const std::string& path);

  /// By site, then by rank count.
  [[nodiscard]] const std::vector<Row>& rows() const noexcept { return rows_; }
  /// Null if there is no such row.
  [[nodiscard]] const Thresholds* find(Site site, int ranks) const noexcept;
  /// The table's text with that row replaced or added. Other lines stay as they were written.
  [[nodiscard]] std::string text_with(Site site, int ranks, const Thresholds& thresholds) const;

 private:
  std::vector<std::string> lines_;
  std::vector<Row> rows_;
};

}  // namespace symmem::detail
