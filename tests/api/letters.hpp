#pragma once

#include <cstddef>

#include "api/fixture.hpp"

namespace symmem::testing {

/// Operands for messages, cut from memory that is allocated before any kernel waits.
class Letters {
 public:
  /// Ends by meeting the other ranks.
  Letters(const Member& member, const RankContext& context);

  /// So many words cannot be sent before they are received.
  [[nodiscard]] std::size_t long_count() const noexcept { return long_count_; }

  /// All three wait for the stream. The seed decides the words of a text.
  Buffer<Word> blank(std::size_t count);
  Buffer<Word> text(std::size_t count, int seed);
  [[nodiscard]] ::testing::AssertionResult has_text(const Buffer<Word>& buffer, int seed) const;

  /// Hands out the same memory again.
  void start_over() noexcept { used_ = 0; }
  /// Waits for the request and for the stream.
  void finish(const Request& request) const;

 private:
  const RankContext& context_;
  std::size_t long_count_;
  Buffer<Word> memory_;
  std::size_t used_ = 0;
};

/// Starts a sum in place.
Request start_sum(const Group& group, const Buffer<Word>& buffer, const Options& options);

}  // namespace symmem::testing
