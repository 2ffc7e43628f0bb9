#pragma once

#include <cerrno>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>

#include <symmem/error.hpp>

namespace symmem::detail {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

/// Throws an Error that blames no rank. Kept out of line, so that checks cost hot paths little.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(const Parts&... parts) {
  fail(ErrorCode::invalid_argument, parts...);
}

/// Throws for a system call that has just set errno.
[[noreturn]] inline void fail_with_errno(std::string_view action, int number = errno) {
  const bool no_memory = number == ENOMEM || number == ENOSPC;
  fail(no_memory ? ErrorCode::out_of_memory : ErrorCode::system, "cannot ", action, ": ",
       std::generic_category().message(number),
       number == EMFILE ? "; raise the limit with `ulimit -n`" : "");
}

}  // namespace symmem::detail
