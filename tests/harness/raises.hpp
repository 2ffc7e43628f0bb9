#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <symmem/error.hpp>

namespace symmem::testing {

struct ExpectedError {
  ErrorCode code = ErrorCode::invalid_argument;
  /// What Error::rank() must be; anything if unset.
  std::optional<int> rank = std::nullopt;
  /// Texts that the message must all contain.
  std::vector<std::string> mentions = {};
};

::testing::AssertionResult matches(const Error& error, const ExpectedError& expected);

/// EXPECT_TRUE(raises([&] { barrier(group); }, {.code = ErrorCode::timeout, .rank = 1}));
::testing::AssertionResult raises(const std::function<void()>& call, const ExpectedError& expected);

/// Whether the call raises invalid_argument, with all of `mentions` in the message.
::testing::AssertionResult rejects(const std::function<void()>& call,
                                   const std::vector<std::string>& mentions = {});

}  // namespace symmem::testing
