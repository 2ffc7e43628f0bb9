#include "selftest/reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <type_traits>

namespace symmem::selftest {
namespace {

using detail::NarrowFloat;

/// The bit fields of a real number. An integer has no exponent.
struct Layout {
  int width;
  int exponent_bits;

  [[nodiscard]] constexpr int fraction_bits() const { return width - 1 - exponent_bits; }
  [[nodiscard]] constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] constexpr std::uint64_t sign() const { return std::uint64_t{1} << (width - 1); }
  [[nodiscard]] constexpr std::uint64_t fraction() const { return (sign() >> exponent_bits) - 1; }
  /// With under five bits, the top exponent is spent on numbers too, and only its last is a NaN.
  [[nodiscard]] constexpr bool has_infinity() const { return exponent_bits >= 5; }
  /// The first magnitude that is not finite.
  [[nodiscard]] constexpr std::uint64_t infinity() const {
    return sign() - 1 - (has_infinity() ? fraction() : 0);
  }
};

template <class T>
constexpr Layout kLayoutOf = {8 * sizeof(T), detail::info_of(*kDataTypeOf<T>).exponent_bits};

template <class T>
auto widen(T value) {
  if constexpr (NarrowFloat<T>) {
    constexpr Layout kLayout = kLayoutOf<T>;
    static const std::vector<float> magnitudes = [&] {
      std::vector<float> all(kLayout.sign(), std::numeric_limits<float>::quiet_NaN());
      for (std::uint64_t bits = 0; bits < kLayout.infinity(); ++bits) {
        const auto exponent = static_cast<int>(bits >> kLayout.fraction_bits());
        const auto digits =
            (bits & kLayout.fraction()) + (exponent > 0 ? kLayout.fraction() + 1 : 0);
        all[bits] = std::ldexp(static_cast<float>(digits),
                               std::max(exponent, 1) - kLayout.bias() - kLayout.fraction_bits());
      }
      if (kLayout.has_infinity()) all[kLayout.infinity()] = std::numeric_limits<float>::infinity();
      return all;
    }();
    const float magnitude = magnitudes[value.bits & (kLayout.sign() - 1)];
    return (value.bits & kLayout.sign()) != 0 ? -magnitude : magnitude;
  } else {
    return value;
  }
}

template <class T, class Wide>
T narrow(Wide value) {
  if constexpr (NarrowFloat<T>) {
    using Bits = decltype(T::bits);
    constexpr Layout kLayout = kLayoutOf<T>;
    if (std::isnan(value)) return {static_cast<Bits>(kLayout.sign() - 1)};
    const double magnitude = std::min(std::fabs(double{value}), 0x1p128);
    const int exponent = std::max(std::ilogb(magnitude), 1 - kLayout.bias());
    // Rounded to nearest even. A carry out of the digits goes into the exponent.
    const auto digits = static_cast<std::uint64_t>(
        std::nearbyint(std::ldexp(magnitude, kLayout.fraction_bits() - exponent)));
    const std::uint64_t bits = (exponent + kLayout.bias() - 1) * (kLayout.fraction() + 1) + digits;
    const std::uint64_t largest = kLayout.infinity() - (sizeof(T) == 1 ? 1 : 0);
    return {
        static_cast<Bits>((std::signbit(value) ? kLayout.sign() : 0) | std::min(bits, largest))};
  } else if constexpr (std::is_same_v<T, float>) {
    return std::isnan(value) ? std::bit_cast<float>(~std::uint32_t{0} >> 1) : value;
  } else if constexpr (std::is_same_v<T, double>) {
    return std::isnan(value) ? std::bit_cast<double>(~std::uint64_t{0} >> 1) : value;
  } else {
    return value;
  }
}

bool combine(bool left, bool right, ReduceOp op) {
  if (op == ReduceOp::bit_xor) return left != right;
  const bool is_or = op == ReduceOp::sum || op == ReduceOp::max || op == ReduceOp::bit_or;
  return is_or ? left || right : left && right;
}

template <std::floating_point T>
T combine(T left, T right, ReduceOp op) {
  if (op == ReduceOp::sum || op == ReduceOp::avg) return left + right;
  if (op == ReduceOp::product) return left * right;
  if (std::isnan(left) || std::isnan(right)) return std::numeric_limits<T>::quiet_NaN();
  const bool left_is_less = left == right ? std::signbit(left) : left < right;
  return left_is_less == (op == ReduceOp::min) ? left : right;
}

template <std::integral T>
T combine(T left, T right, ReduceOp op) {
  const auto bits = [](T value) -> std::uint64_t { return std::make_unsigned_t<T>(value); };
  switch (op) {
    case ReduceOp::sum:
    case ReduceOp::avg: return static_cast<T>(bits(left) + bits(right));
    case ReduceOp::product: return static_cast<T>(bits(left) * bits(right));
    case ReduceOp::min: return std::min(left, right);
    case ReduceOp::max: return std::max(left, right);
    case ReduceOp::bit_and: return static_cast<T>(bits(left) & bits(right));
    case ReduceOp::bit_or: return static_cast<T>(bits(left) | bits(right));
    case ReduceOp::bit_xor: return static_cast<T>(bits(left) ^ bits(right));
  }
  throw std::invalid_argument("not a ReduceOp");
}

template <class T>
T load(std::span<const std::byte> array, std::size_t offset) {
  T value;
  std::memcpy(&value, &array[offset], sizeof(T));
  return value;
}

template <class T>
std::vector<std::byte> reduce_as(std::span<const std::vector<std::byte>> ranks, ReduceOp op,
                                 std::span<const int> hosts) {
  using Wide = decltype(widen(T{}));
  std::vector<std::vector<std::span<const std::byte>>> teams;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    const std::size_t host = hosts.empty() ? 0 : hosts[rank];
    teams.resize(std::max(teams.size(), host + 1));
    teams[host].emplace_back(ranks[rank]);
  }
  const auto total_of = [&](std::span<const std::span<const std::byte>> team, std::size_t offset) {
    Wide total = widen(load<T>(team.front(), offset));
    for (const auto& rank : team.subspan(1))
      total = combine(total, widen(load<T>(rank, offset)), op);
    return total;
  };
  std::vector<std::byte> result(ranks.front().size());
  for (std::size_t offset = 0; offset < result.size(); offset += sizeof(T)) {
    Wide total = total_of(teams.front(), offset);
    for (const auto& team : std::span(teams).subspan(1)) {
      total = combine(total, total_of(team, offset), op);
    }
    if (op == ReduceOp::avg) total = static_cast<Wide>(total / static_cast<Wide>(ranks.size()));
    const T element = narrow<T>(total);
    std::memcpy(&result[offset], &element, sizeof(T));
  }
  return result;
}

/// The finaliser of SplitMix64.
constexpr std::uint64_t mix(std::uint64_t value) {
  value += 0x9E3779B97F4A7C15;
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

std::uint64_t ordinary_bits(Layout layout, std::uint64_t random) {
  if (layout.exponent_bits == 0) return random;
  // Magnitudes from 2^-12 to 2^4: so far apart that even float32 sums of 16-bit values round.
  const std::uint64_t least = std::max(layout.bias() - 12, 0);
  const std::uint64_t exponent = least + (random >> 56) % (layout.bias() + 4 - least);
  return (random & (layout.sign() | layout.fraction())) | exponent << layout.fraction_bits();
}

std::uint64_t summable_bits(Layout layout, std::uint64_t random) {
  if (layout.exponent_bits == 0) return random;
  const std::uint64_t two = layout.sign() >> 1;
  const std::uint64_t exponent_step = layout.fraction() + 1;
  const std::array magnitudes = {two - exponent_step, two, two + exponent_step / 2};
  return (random & layout.sign()) | magnitudes[mix(random) % magnitudes.size()];
}

/// All ranks share an element's `theme`, so that zeros meet zeros and subnormals meet subnormals.
std::uint64_t special_bits(Layout layout, std::uint64_t theme, std::uint64_t random) {
  const std::uint64_t sign = random & layout.sign();
  const std::uint64_t fraction = random & layout.fraction();
  if (layout.exponent_bits == 0) {
    const std::array<std::uint64_t, 5> extremes = {0, 1, ~std::uint64_t{0}, layout.sign(),
                                                   layout.sign() - 1};
    return theme % 2 == 0 ? extremes[mix(random) % extremes.size()] : random;
  }
  const std::array<std::uint64_t, 8> magnitudes = {
      0,
      fraction,                          // Subnormal.
      1 + fraction % 4,                  // The least subnormals, whose averages tie.
      layout.fraction() + 1,             // The least normal number.
      layout.infinity() - 1,             // The greatest finite number.
      layout.infinity(),                 //
      layout.infinity() | fraction | 1,  // NaN, quiet or signalling.
      ordinary_bits(layout, random)};
  const std::uint64_t choice = theme % (2 * magnitudes.size());
  if (choice < magnitudes.size()) return sign | magnitudes[choice];
  if (choice % 2 == 0) return sign | magnitudes[mix(random) % magnitudes.size()];
  return random;
}

template <class T>
std::vector<std::byte> generate_as(const Inputs& inputs, int rank) {
  constexpr Layout kLayout = kLayoutOf<T>;
  const std::uint64_t common = mix(inputs.seed);
  const std::uint64_t own = mix(common ^ mix(rank));
  std::vector<std::byte> result(inputs.count * size_of(inputs.type));
  for (std::size_t index = 0; index < result.size() / sizeof(T); ++index) {
    const std::uint64_t random = mix(own + index);
    const std::uint64_t bits = inputs.type == DataType::boolean ? random & 1
                               : inputs.values == Values::special
                                   ? special_bits(kLayout, mix(common + index), random)
                               : inputs.values == Values::summable ? summable_bits(kLayout, random)
                                                                   : ordinary_bits(kLayout, random);
    std::memcpy(&result[index * sizeof(T)], &bits, sizeof(T));
  }
  return result;
}

}  // namespace

std::vector<std::byte> generate(const Inputs& inputs, int rank) {
  return detail::visit_scalar(inputs.type,
                              [&]<class T>(T) { return generate_as<T>(inputs, rank); });
}

std::vector<std::byte> reduce(std::span<const std::vector<std::byte>> ranks, DataType type,
                              ReduceOp op, std::span<const int> hosts) {
  if (!has_operator(type, op)) throw std::invalid_argument("the type lacks that operator");
  if (type == DataType::boolean) return reduce_as<bool>(ranks, op, hosts);
  return detail::visit_scalar(type, [&]<class T>(T) { return reduce_as<T>(ranks, op, hosts); });
}

std::vector<std::byte> expected_reduction(const Inputs& inputs, std::span<const int> hosts,
                                          ReduceOp op) {
  const auto world_size = static_cast<int>(hosts.size());
  std::vector<std::vector<std::byte>> ranks;
  ranks.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) ranks.push_back(generate(inputs, rank));
  return reduce(ranks, inputs.type, op, hosts);
}

std::size_t count_differences(std::span<const std::byte> actual,
                              std::span<const std::byte> expected, std::size_t element_size) {
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) return 0;
  std::size_t differences = 0;
  for (std::size_t at = 0; at < actual.size(); at += element_size) {
    if (std::memcmp(&actual[at], &expected[at], element_size) != 0) ++differences;
  }
  return differences;
}

std::vector<float> to_floats(std::span<const std::byte> elements, DataType type) {
  return detail::visit_scalar(type, [&]<class T>(T) {
    using Float = std::conditional_t<NarrowFloat<T>, T, float>;
    std::vector<float> values(elements.size() / sizeof(Float));
    for (std::size_t index = 0; index < values.size(); ++index) {
      values[index] = widen(load<Float>(elements, index * sizeof(Float)));
    }
    return values;
  });
}

std::vector<std::byte> from_floats(std::span<const float> values, DataType type) {
  return detail::visit_scalar(type, [&]<class T>(T) {
    using Float = std::conditional_t<NarrowFloat<T>, T, float>;
    std::vector<std::byte> elements(values.size() * sizeof(Float));
    for (std::size_t index = 0; index < values.size(); ++index) {
      const auto element = narrow<Float>(values[index]);
      std::memcpy(&elements[index * sizeof(Float)], &element, sizeof(Float));
    }
    return elements;
  });
}

}  // namespace symmem::selftest
