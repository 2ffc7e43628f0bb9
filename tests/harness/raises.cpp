#include "harness/raises.hpp"

#include <string_view>

namespace symmem::testing {
namespace {

const char* name_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument: return "invalid_argument";
    case ErrorCode::mismatch: return "mismatch";
    case ErrorCode::timeout: return "timeout";
    case ErrorCode::peer_lost: return "peer_lost";
    case ErrorCode::aborted: return "aborted";
    case ErrorCode::out_of_memory: return "out_of_memory";
    case ErrorCode::unavailable: return "unavailable";
    case ErrorCode::system: return "system";
  }
  return "an unknown code";
}

}  // namespace

::testing::AssertionResult matches(const Error& error, const ExpectedError& expected) {
  const auto differs = [&] {
    return ::testing::AssertionFailure()
           << name_of(error.code()) << " \"" << error.what() << "\" should ";
  };
  if (error.code() != expected.code) return differs() << "be " << name_of(expected.code);
  if (expected.rank && error.rank() != *expected.rank) {
    return differs() << "blame rank " << *expected.rank << ", not " << error.rank();
  }
  const std::string_view message = error.what();
  for (const std::string& text : expected.mentions) {
    if (message.find(text) == std::string_view::npos) {
      return differs() << "mention \"" << text << '"';
    }
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult raises(const std::function<void()>& call,
                                  const ExpectedError& expected) {
  try {
    call();
  } catch (const Error& error) {
    return matches(error, expected);
  }
  return ::testing::AssertionFailure() << "no error; expected " << name_of(expected.code);
}

::testing::AssertionResult rejects(const std::function<void()>& call,
                                   const std::vector<std::string>& mentions) {
  return raises(call, {.code = ErrorCode::invalid_argument, .mentions = mentions});
}

}  // namespace symmem::testing
