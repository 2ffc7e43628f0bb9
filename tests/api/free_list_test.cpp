#include "memory/free_list.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace symmem::testing {
namespace {

using detail::FreeList;

// The reference is a string for each segment, with a dot for each free byte.
TEST(FreeLists, GiveTheFirstFitInOrderOfCreation) {
  std::minstd_rand random(1);
  FreeList list;
  std::vector<std::string> segments;
  std::vector<FreeList::Extent> taken;
  for (int turn = 0; turn < 40'000; ++turn) {
    // Phases of growth and of shrinking.
    if (!taken.empty() && random() % 100 < (turn / 4000 % 2 == 0 ? 35 : 65)) {
      std::swap(taken[random() % taken.size()], taken.back());
      const FreeList::Extent& extent = taken.back();
      std::string& segment = segments[extent.place.segment];
      if (!segment.empty()) {
        segment.replace(extent.place.offset, extent.bytes, extent.bytes, '.');
        list.give_back(extent);
      }
      taken.pop_back();
      continue;
    }
    if (turn % 500 == 499) {
      const std::size_t victim = random() % segments.size();
      segments[victim].clear();
      list.forget(victim);
    }
    const std::size_t bytes = 1 + random() % 12;
    std::optional<FreeList::Place> expected;
    for (std::size_t id = 0; id < segments.size() && !expected; ++id) {
      const std::size_t offset = segments[id].find(std::string(bytes, '.'));
      if (offset != std::string::npos) expected = {id, offset};
    }
    const FreeList::Extent* range = list.first_fit(bytes);
    ASSERT_EQ(range != nullptr ? std::optional(range->place) : std::nullopt, expected) << turn;
    if (range == nullptr) {
      list.give_back({{segments.size(), 0}, 200, nullptr});
      segments.emplace_back(200, '.');
      continue;
    }
    segments[range->place.segment].replace(range->place.offset, bytes, bytes, 'x');
    taken.push_back(list.take(*range, bytes));
  }
  EXPECT_GT(segments.size(), 20);
}

TEST(FreeLists, RememberTheStreamsOfAllThatTheyMerge) {
  char names[3];
  const auto stream = [&](std::size_t index) { return reinterpret_cast<Stream>(&names[index]); };
  FreeList list;
  for (const std::size_t offset : {0, 2, 1}) {
    list.give_back({{1, offset}, 1, nullptr, {stream(offset)}});
  }
  const FreeList::Extent* range = list.first_fit(3);
  ASSERT_NE(range, nullptr);
  EXPECT_TRUE(std::ranges::is_permutation(list.take(*range, 3).streams,
                                          std::vector{stream(0), stream(1), stream(2)}));
  EXPECT_EQ(list.first_fit(1), nullptr);
}

}  // namespace
}  // namespace symmem::testing
