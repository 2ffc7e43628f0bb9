#include "api/letters.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

namespace symmem::testing {
namespace {

Words words_of_text(std::size_t count, int seed) {
  Words words(count);
  std::iota(words.begin(), words.end(), 1 + seed % 1000 * 2'000'000);
  return words;
}

}  // namespace

Letters::Letters(const Member& member, const RankContext& context)
    : context_(context),
      long_count_(member.device().is_cuda() ? 1'100'003 : 140'003),
      memory_(allocate(context, 6 * long_count_ + kMiB / 2)) {
  member.meet();
}

Buffer<Word> Letters::blank(std::size_t count) {
  const Buffer<Word> buffer = memory_.slice(std::exchange(used_, used_ + count), count);
  write(context_, buffer, 0);
  return buffer;
}

Buffer<Word> Letters::text(std::size_t count, int seed) {
  const Buffer<Word> buffer = memory_.slice(std::exchange(used_, used_ + count), count);
  const Words words = words_of_text(count, seed);
  context_.upload(buffer.data(), std::as_bytes(std::span(words)));
  return buffer;
}

::testing::AssertionResult Letters::has_text(const Buffer<Word>& buffer, int seed) const {
  const Words found = read(context_, buffer);
  const Words expected = words_of_text(buffer.size(), seed);
  if (found == expected) return ::testing::AssertionSuccess();
  const auto [wrong, right] = std::ranges::mismatch(found, expected);
  return ::testing::AssertionFailure() << "word " << wrong - found.begin() << " of " << found.size()
                                       << " is " << *wrong << ", not " << *right;
}

void Letters::finish(const Request& request) const {
  request.wait();
  context_.synchronize();
}

Request start_sum(const Group& group, const Buffer<Word>& buffer, const Options& options) {
  const auto sum = [&group, buffer](const Options& given) {
    all_reduce(group, buffer, buffer, ReduceOp::sum, given);
  };
  return start(group, sum, options);
}

}  // namespace symmem::testing
