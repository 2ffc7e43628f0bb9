#include "fakes/bookkeeping.hpp"

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "fakes/control.hpp"

namespace symmem::fake {
namespace {

struct Books {
  Books() {
    const char* wish = std::getenv("SYMMEM_FAKE_FAIL");
    if (wish == nullptr) return;
    const std::string text = wish;
    const std::size_t colon = text.find(':');
    prefix = text.substr(0, colon);
    countdown = colon == std::string::npos ? 1 : std::stoi(text.substr(colon + 1));
  }

  std::mutex mutex;
  std::string prefix;
  int countdown = 0;
  std::string failed;
  std::map<std::string, int, std::less<>> calls;
  std::map<std::string, std::function<void()>, std::less<>> actions;
  std::map<std::string, int> live;
};

thread_local int inner_depth = 0;

Books& books() {
  return singleton<Books>();
}

}  // namespace

void fail_call(std::string_view prefix, int nth) {
  const std::lock_guard lock(books().mutex);
  books().prefix = prefix;
  books().countdown = nth;
  books().failed.clear();
}

std::string failed_call() {
  const std::lock_guard lock(books().mutex);
  return books().failed;
}

void on_call(std::string_view function, std::function<void()> action) {
  const std::lock_guard lock(books().mutex);
  books().actions[std::string(function)] = std::move(action);
}

int calls_to(std::string_view function) {
  const std::lock_guard lock(books().mutex);
  return books().calls[std::string(function)];
}

std::map<std::string, int> live_objects() {
  const std::lock_guard lock(books().mutex);
  return books().live;
}

InnerCalls::InnerCalls() {
  ++inner_depth;
}

InnerCalls::~InnerCalls() {
  --inner_depth;
}

bool is_sabotaged(std::string_view function) {
  if (inner_depth > 0) return false;
  std::unique_lock lock(books().mutex);
  if (const auto found = books().actions.find(function); found != books().actions.end()) {
    const std::function<void()> action = found->second;
    lock.unlock();
    action();
    lock.lock();
  }
  ++books().calls[std::string(function)];
  if (books().countdown == 0 || !function.starts_with(books().prefix)) return false;
  if (--books().countdown > 0) return false;
  books().failed = function;
  return true;
}

void demand(bool rule_kept, std::string_view rule) {
  if (rule_kept) return;
  std::fprintf(stderr, "a vendor's rule was broken: %s\n", std::string(rule).c_str());
  std::abort();
}

int variable(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoi(text);
}

Counted::Counted(const char* kind) : kind_(kind) {
  const std::lock_guard lock(books().mutex);
  ++books().live[kind_];
}

Counted::~Counted() {
  const std::lock_guard lock(books().mutex);
  if (--books().live[kind_] == 0) books().live.erase(kind_);
}

}  // namespace symmem::fake
