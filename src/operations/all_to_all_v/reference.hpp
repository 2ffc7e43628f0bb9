#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "support/rounding.hpp"

namespace symmem::selftest {

/// Where one rank keeps the rows that it exchanges, by `peer * experts + expert`.
struct SplitLayout {
  /// Packed in the order of the index.
  static SplitLayout by_peer(const std::vector<std::size_t>& sizes) {
    SplitLayout layout{sizes, {}, {}};
    std::size_t row = 0;
    for (const std::size_t size : sizes) {
      layout.starts.push_back(row);
      layout.table.push_back(static_cast<std::int64_t>(size));
      row += size;
    }
    layout.table.insert(layout.table.end(), layout.starts.begin(), layout.starts.end());
    return layout;
  }

  /// By expert and then peer. An expert takes a positive multiple of `align` rows.
  static SplitLayout by_expert(const std::vector<std::size_t>& sizes, std::size_t ranks,
                               std::size_t align) {
    const std::size_t experts = sizes.size() / ranks;
    SplitLayout layout{sizes, sizes, std::vector<std::int64_t>(2 * sizes.size())};
    std::size_t row = 0;
    for (std::size_t expert = 0; expert < experts; ++expert) {
      const std::size_t first = row;
      for (std::size_t peer = 0; peer < ranks; ++peer) {
        const std::size_t size = sizes[peer * experts + expert];
        layout.starts[peer * experts + expert] = row;
        layout.table[expert * ranks + peer] = static_cast<std::int64_t>(size);
        layout.table[sizes.size() + expert * ranks + peer] = static_cast<std::int64_t>(row);
        row += size;
      }
      row = first + std::max(align, detail::round_up(row - first, align));
    }
    return layout;
  }

  std::vector<std::size_t> sizes;
  std::vector<std::size_t> starts;
  /// Both, as the operations take and give them.
  std::vector<std::int64_t> table;
};

/// From every rank's sizes as a sender, those of one receiver.
inline std::vector<std::size_t> sizes_sent_to(const std::vector<std::vector<std::size_t>>& sent,
                                              std::size_t receiver) {
  const std::size_t experts = sent.front().size() / sent.size();
  std::vector<std::size_t> received;
  for (const auto& sizes : sent) {
    for (std::size_t expert = 0; expert < experts; ++expert) {
      received.push_back(sizes[receiver * experts + expert]);
    }
  }
  return received;
}

}  // namespace symmem::selftest
