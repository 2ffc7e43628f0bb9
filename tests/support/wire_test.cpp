#include "support/wire.hpp"

#include <gtest/gtest.h>

namespace symmem::detail {
namespace {

TEST(Wire, ValuesSurviveARoundTrip) {
  const std::vector<std::string> sent = {"", std::string("a\0b", 3)};
  int number = 0;
  std::vector<std::string> received = {"stale"};
  decode(encode(-7, sent), number, received);
  EXPECT_EQ(number, -7);
  EXPECT_EQ(received, sent);
}

TEST(Wire, EveryTruncationIsNoticed) {
  const std::string message = encode(std::vector<std::string>{"one", "two"});
  for (std::size_t length = 0; length < message.size(); ++length) {
    std::vector<std::string> received;
    EXPECT_THROW(decode(message.substr(0, length), received), Error) << length;
  }
}

}  // namespace
}  // namespace symmem::detail
