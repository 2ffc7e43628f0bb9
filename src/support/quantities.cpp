#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "support/ascii.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

// Numbers are read as exact decimals: a double cannot tell 2^63 from its neighbours, nor whether
// "0.1K" is a whole number of bytes.
namespace symmem::detail {
namespace {

using Wide = __uint128_t;

/// The first spelling is the one that is printed.
struct Unit {
  std::uint64_t factor;
  std::array<std::string_view, 5> spellings;
};

constexpr Unit kSizeUnits[] = {
    {1, {"B", "byte", "bytes"}},
    {1ULL << 10, {"KiB", "K", "KB", "Ki"}},
    {1ULL << 20, {"MiB", "M", "MB", "Mi"}},
    {1ULL << 30, {"GiB", "G", "GB", "Gi"}},
    {1ULL << 40, {"TiB", "T", "TB", "Ti"}},
};

constexpr std::uint64_t kSecond = 1'000'000'000;
constexpr Unit kTimeUnits[] = {
    {1, {"ns"}},
    {1'000, {"us", "µs", "usec"}},
    {1'000'000, {"ms", "msec"}},
    {kSecond, {"s", "sec", "secs", "second", "seconds"}},
    {60 * kSecond, {"min", "m", "mins", "minute", "minutes"}},
    {3600 * kSecond, {"h", "hr", "hour", "hours"}},
};

/// The text being read, and what to say about it when it is wrong.
struct Input {
  std::string_view text;
  std::string_view what;
  std::string_view remedy;

  [[noreturn]] void refuse(std::string_view fault) const {
    reject(what, ": '", text, "' ", fault, "; ", remedy);
  }
};

/// A number, times its unit.
struct Quantity {
  bool negative = false;
  Wide whole = 0;  ///< Exact up to 2^64; beyond that, only known to be larger.
  bool has_fraction = false;
};

int take_digit(std::string_view& rest) {
  const int digit = rest.front() - '0';
  rest.remove_prefix(1);
  return digit;
}

bool starts_with_digit(std::string_view text) {
  return !text.empty() && is_digit(text.front());
}

/// Consumes a sign if there is one; true for a minus.
bool take_sign(std::string_view& rest) {
  return !consume(rest, "+") && consume(rest, "-");
}

/// Consumes "e3" or "e-3", but leaves an "e" that starts a unit.
int take_exponent(std::string_view& rest) {
  constexpr int kSaturated = 1000;
  std::string_view after = rest;
  if (!consume(after, "e")) return 0;
  const bool negative = take_sign(after);
  if (!starts_with_digit(after)) return 0;
  int exponent = 0;
  while (starts_with_digit(after))
    exponent = std::min(10 * exponent + take_digit(after), kSaturated);
  rest = after;
  return negative ? -exponent : exponent;
}

std::uint64_t factor_of(std::string_view name, std::span<const Unit> units, const Input& input) {
  for (const Unit& unit : units) {
    for (const std::string_view spelling : unit.spellings) {
      if (to_lower(spelling) == name) return unit.factor;
    }
  }
  input.refuse(units.empty() ? "is not a whole number" : "has an unknown unit");
}

Quantity read_quantity(const Input& input, std::span<const Unit> units,
                       std::uint64_t default_factor) {
  // Leaves room to multiply by the largest unit.
  constexpr Wide kMostDigits = Wide{1} << 80;
  const std::string lower = to_lower(trim(input.text));
  std::string_view rest = lower;
  if (rest.find(',') != std::string_view::npos) {
    input.refuse("has a comma, which could mark either thousands or decimals");
  }

  Quantity value{.negative = take_sign(rest)};
  const auto take_digits = [&] {
    int count = 0;
    for (; starts_with_digit(rest); ++count) {
      value.whole = 10 * value.whole + static_cast<Wide>(take_digit(rest));
      if (value.whole > kMostDigits) input.refuse("has too many digits");
    }
    return count;
  };
  const int whole_digits = take_digits();
  const int decimals = consume(rest, ".") ? take_digits() : 0;
  if (whole_digits + decimals == 0) input.refuse("is not a number");
  int exponent = take_exponent(rest) - decimals;

  value.whole *= rest.empty() ? default_factor : factor_of(trim(rest), units, input);
  for (; exponent > 0 && value.whole >> 64 == 0; --exponent) value.whole *= 10;
  for (; exponent < 0; ++exponent) {
    value.has_fraction |= value.whole % 10 != 0;
    value.whole /= 10;
  }
  return value;
}

/// In the largest unit that keeps the number at 1 or more, rounded to two decimals.
std::string format(std::uint64_t value, std::span<const Unit> units) {
  const Unit* best = &units.front();
  for (const Unit& unit : units) {
    if (value >= unit.factor) best = &unit;
  }
  const Wide hundredths = (Wide{value} * 100 + best->factor / 2) / best->factor;
  const auto decimals = static_cast<int>(hundredths % 100);
  std::string text = std::to_string(static_cast<std::uint64_t>(hundredths / 100));
  if (decimals != 0) text += concat('.', decimals / 10);
  if (decimals % 10 != 0) text += std::to_string(decimals % 10);
  return concat(text, ' ', best->spellings.front());
}

}  // namespace

std::size_t parse_size(std::string_view text, std::string_view what) {
  const Input input{text, what, "write a size such as 4096, 16K or 1.5M (units: B, K, M, G, T)"};
  const Quantity bytes = read_quantity(input, kSizeUnits, 1);
  if (bytes.negative) input.refuse("is negative");
  if (bytes.whole > std::numeric_limits<std::size_t>::max()) input.refuse("is too large");
  if (bytes.has_fraction) input.refuse("is not a whole number of bytes");
  return static_cast<std::size_t>(bytes.whole);
}

Duration parse_duration(std::string_view text, std::string_view what) {
  const Input input{text, what,
                    "write a time such as 30, 30s or 500ms (units: ns, us, ms, s, min, h)"};
  const Quantity time = read_quantity(input, kTimeUnits, kSecond);
  // Rounding up keeps a positive time positive.
  const Wide nanoseconds = time.whole + (time.has_fraction ? 1 : 0);
  if (time.negative || nanoseconds == 0) input.refuse("is not positive");
  if (nanoseconds > static_cast<Wide>(Duration::max().count())) input.refuse("is too long");
  return Duration(static_cast<Duration::rep>(nanoseconds));
}

std::int64_t parse_integer(std::string_view text, std::string_view what, std::int64_t least,
                           std::int64_t most) {
  const std::string remedy = concat("write a whole number from ", least, " to ", most);
  const Input input{text, what, remedy};
  const Quantity number = read_quantity(input, {}, 1);
  if (number.has_fraction) input.refuse("is not a whole number");
  const auto value = static_cast<__int128_t>(number.whole) * (number.negative ? -1 : 1);
  if (value < least || value > most) input.refuse("is out of range");
  return static_cast<std::int64_t>(value);
}

std::string format_size(std::size_t bytes) {
  return format(bytes, kSizeUnits);
}

std::string format_duration(Duration duration) {
  const auto nanoseconds = static_cast<std::uint64_t>(duration.count());
  if (duration.count() < 0) return concat('-', format(-nanoseconds, kTimeUnits));
  return format(nanoseconds, kTimeUnits);
}

}  // namespace symmem::detail
