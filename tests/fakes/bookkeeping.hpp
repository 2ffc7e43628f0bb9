#pragma once

#include <string_view>

// The fakes' side of control.hpp.
namespace symmem::fake {

/// Counts a call; true if the test wants it to fail.
bool is_sabotaged(std::string_view function);

/// While one lives, this thread's calls are one fake's use of another: none is counted or failed.
class InnerCalls {
 public:
  InnerCalls();
  InnerCalls(const InnerCalls&) = delete;
  InnerCalls& operator=(const InnerCalls&) = delete;
  ~InnerCalls();
};

/// Aborts, for a mistake that the real library answers with a hang, a crash or wrong data.
void demand(bool rule_kept, std::string_view rule);

int variable(const char* name, int otherwise);

/// A member that makes its owner appear in live_objects().
class Counted {
 public:
  explicit Counted(const char* kind);
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted();

 private:
  const char* kind_;
};

/// Never destroyed, since the fakes' threads run on while the process exits.
template <class T>
T& singleton() {
  static T* const instance = new T();
  return *instance;
}

}  // namespace symmem::fake
