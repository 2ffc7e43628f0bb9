// Everything that the library parses: values that people type, launchers' variables, the frames of
// the bootstrap, what it finds in a store, and tuning tables.

#include "fuzz/target.hpp"

#include <sys/socket.h>

#include <array>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bootstrap/launch/launcher.hpp"
#include "bootstrap/shm/control_page.hpp"
#include "bootstrap/socket/handshake.hpp"
#include "bootstrap/socket/socket_transport.hpp"
#include "bootstrap/step_protocol.hpp"
#include "bootstrap/store_meeting.hpp"
#include "exec/tuning_table.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace symmem::testing {
namespace {

using namespace detail;

void require(bool holds, std::string_view promise) {
  if (holds) return;
  std::cerr << "It is not true that " << promise << '\n';
  std::abort();
}

void allowing_refusal(const std::function<void()>& parse) {
  try {
    parse();
  } catch (const Error&) {
    return;
  }
}

void fuzz_values(std::string_view text) {
  allowing_refusal([&] {
    const std::size_t bytes = parse_size(text, "");
    require(parse_size(std::to_string(bytes), "") == bytes, "a size reads back");
    require(!format_size(bytes).empty(), "a size prints");
  });
  allowing_refusal([&] {
    const Duration time = parse_duration(text, "");
    require(time.count() > 0 && !format_duration(time).empty(), "a time is positive");
  });
  allowing_refusal([&] {
    const std::int64_t number = parse_integer(text, "", -5, 72);
    require(number >= -5 && number <= 72, "an integer is in its range");
  });
  const auto try_name = [&](auto parse) {
    allowing_refusal([&] {
      const auto value = parse(text, "");
      require(parse(to_string(value), "") == value, "a name reads back");
    });
  };
  try_name(parse_data_type);
  try_name(parse_reduce_op);
  try_name(parse_algorithm);
  try_name(parse_backend);
  allowing_refusal(
      [&] { require(parse_log_level(text, "") <= LogLevel::debug, "a level exists"); });
}

/// Each line is a variable, as NAME=value.
void fuzz_launcher(std::string_view text) {
  std::vector<std::string> lines;
  std::istringstream stream{std::string(text)};
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  std::vector<char*> variables(lines.size() + 1);
  for (std::size_t index = 0; index < lines.size(); ++index) variables[index] = lines[index].data();
  char** const original = std::exchange(environ, variables.data());
  allowing_refusal([] {
    const Launch launch = detect_launcher().value_or(Launch{});
    require(launch.rank >= 0 && launch.rank < launch.size && launch.local_rank >= 0,
            "a launcher's rank is in its job");
  });
  environ = original;
}

/// A link on which `bytes` have arrived, and its other end.
std::pair<Link, UniqueFd> link_with(std::string_view bytes) {
  std::array<int, 2> ends{};
  require(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "sockets can be made");
  ::send(ends[1], bytes.data(), bytes.size(), MSG_DONTWAIT);
  return {Link(UniqueFd(ends[0])), UniqueFd(ends[1])};
}

/// The bytes are all that a peer sends: first as a stranger, then as a member in a step.
void fuzz_frames(std::string_view bytes) {
  if (const std::optional<Frame> frame = link_with(bytes).first.receive(8192)) {
    const Handshake handshake = Handshake::in(*frame).value_or(Handshake{.size = 1});
    require(handshake.rank >= 0 && handshake.rank < handshake.size && handshake.size <= kMaxRanks,
            "a handshake's rank is in its group");
  }
  auto [link, peer] = link_with(bytes);
  SocketTransport transport(2);
  transport.attach(1, std::move(link));
  const ControlPage control = ControlPage::in_memory(2);
  StepContext context{&transport, control, 0};
  allowing_refusal([&] {
    run_step(context, "step", {.position = 1}, [](Step& step) {
      int number = 0;
      std::vector<std::string> texts;
      decode(step.gather({}).back().bytes, number, texts);
    });
  });
}

/// Gives one text for each key that its rank has not written. In it, "@" becomes that rank's own
/// nonce, which no fuzzer could guess.
class ForgedStore final : public Store {
 public:
  explicit ForgedStore(std::string_view text) : text_(text) {}

  void set(const std::string& key, const std::string& value) override {
    own_key_ = key;
    own_value_ = value;
  }
  std::optional<std::string> get(const std::string& key) override {
    if (key == own_key_) return own_value_;
    std::string text = text_;
    if (const std::size_t at = text.find('@'); at != std::string::npos) {
      text.replace(at, 1, own_value_.substr(0, own_value_.find(' ')));
    }
    return text;
  }

 private:
  std::string text_;
  std::string own_key_;
  std::string own_value_;
};

void fuzz_store(std::string_view text) {
  for (const int rank : {0, 1}) {
    ForgedStore store(text);
    // A rank first publishes, and only after a nap can it be answered. Few inputs get that time.
    const Duration timeout = std::chrono::milliseconds(text.find('@') == std::string::npos ? 0 : 1);
    allowing_refusal([&] { agree_on_job(store, {.rank = rank, .size = 2, .timeout = timeout}); });
  }
}

void fuzz_tuning(std::string_view text) {
  std::optional<TuningTable> table;
  allowing_refusal([&] { table = TuningTable::parse(std::string(text), ""); });
  if (!table) return;
  const Thresholds row = {0, 1000, 3 * kMiB, kAlways, text.size(), kAlways - 1};
  const TuningTable edited = TuningTable::parse(table->text_with(Site::host, 2, row), "");
  const Thresholds* found = edited.find(Site::host, 2);
  require(found != nullptr && *found == row, "a row reads back");
  for (const TuningTable::Row& other : table->rows()) {
    if (other.site == Site::host && other.ranks == 2) continue;
    found = edited.find(other.site, other.ranks);
    require(found != nullptr && *found == other.thresholds, "other rows are kept");
  }
}

}  // namespace
}  // namespace symmem::testing

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace symmem::testing;
  constexpr std::array kParsers = {fuzz_values, fuzz_launcher, fuzz_frames, fuzz_store,
                                   fuzz_tuning};
  static_assert(kParsers.size() == static_cast<std::size_t>(Parser::count));
  if (size == 0) return 0;
  kParsers[data[0] % kParsers.size()]({reinterpret_cast<const char*>(data) + 1, size - 1});
  return 0;
}
