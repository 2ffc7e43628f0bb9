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

float widen(BFloat16 value) {
  return std::bit_cast<float>(std::uint32_t{value.bits} << 16);
}

float widen(Float16 value) {
  const std::uint32_t exponent = (value.bits >> 10) & 0x1F;
  const std::uint32_t fraction = value.bits & 0x3FF;
  const std::uint32_t wide_exponent = exponent == 0x1F ? 0xFF : exponent + (127 - 15);
  const float magnitude = exponent == 0
                              ? static_cast<float>(fraction) * 0x1p-24F
                              : std::bit_cast<float>(wide_exponent << 23 | fraction << 13);
  return (value.bits & 0x8000) != 0 ? -magnitude : magnitude;
}

template <class T>
T widen(T value) {
  return value;
}

/// `bits` without its last `dropped` bits, rounded to nearest even.
std::uint32_t round_off(std::uint32_t bits, int dropped) {
  const std::uint32_t kept = bits >> dropped;
  const std::uint32_t rest = bits - (kept << dropped);
  const std::uint32_t half = 1U << (dropped - 1);
  return kept + static_cast<std::uint32_t>(rest > half || (rest == half && kept % 2 == 1));
}

std::uint32_t float16_magnitude(float magnitude) {
  if (magnitude >= 0x1p16F) return 0x7C00;
  if (magnitude < 0x1p-14F) return static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  return round_off(std::bit_cast<std::uint32_t>(magnitude) - ((127U - 15) << 23), 13);
}

template <class T, class Wide>
T narrow(Wide value) {
  if constexpr (std::is_same_v<T, Float16>) {
    if (std::isnan(value)) return {0x7FFF};
    const std::uint32_t sign = std::signbit(value) ? 0x8000 : 0;
    return {static_cast<std::uint16_t>(sign | float16_magnitude(std::fabs(value)))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    if (std::isnan(value)) return {0x7FFF};
    return {static_cast<std::uint16_t>(round_off(std::bit_cast<std::uint32_t>(value), 16))};
  } else if constexpr (std::is_same_v<T, float>) {
    return std::isnan(value) ? std::bit_cast<float>(~std::uint32_t{0} >> 1) : value;
  } else if constexpr (std::is_same_v<T, double>) {
    return std::isnan(value) ? std::bit_cast<double>(~std::uint64_t{0} >> 1) : value;
  } else {
    return value;
  }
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

template <class T>
std::vector<float> widen_all(std::span<const std::byte> elements) {
  std::vector<float> values(elements.size() / sizeof(T));
  for (std::size_t index = 0; index < values.size(); ++index) {
    values[index] = widen(load<T>(elements, index * sizeof(T)));
  }
  return values;
}

template <class T>
std::vector<std::byte> narrow_all(std::span<const float> values) {
  std::vector<std::byte> elements(values.size() * sizeof(T));
  for (std::size_t index = 0; index < values.size(); ++index) {
    const T element = narrow<T>(values[index]);
    std::memcpy(&elements[index * sizeof(T)], &element, sizeof(T));
  }
  return elements;
}

/// The finaliser of SplitMix64.
constexpr std::uint64_t mix(std::uint64_t value) {
  value += 0x9E3779B97F4A7C15;
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

/// The bit fields of an element. An integer has no exponent.
struct Layout {
  int width;
  int exponent_bits;

  [[nodiscard]] constexpr int fraction_bits() const { return width - 1 - exponent_bits; }
  [[nodiscard]] constexpr std::uint64_t sign() const { return std::uint64_t{1} << (width - 1); }
  [[nodiscard]] constexpr std::uint64_t fraction() const { return (sign() >> exponent_bits) - 1; }
  [[nodiscard]] constexpr std::uint64_t infinity() const { return sign() - 1 - fraction(); }
};

std::uint64_t ordinary_bits(Layout layout, std::uint64_t random) {
  if (layout.exponent_bits == 0) return random;
  // Magnitudes from 2^-12 to 2^4: so far apart that even float32 sums of 16-bit values round.
  const std::uint64_t bias = (std::uint64_t{1} << (layout.exponent_bits - 1)) - 1;
  const std::uint64_t exponent = bias - 12 + (random >> 56) % 16;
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

template <class Bits, int kExponentBits>
std::vector<std::byte> generate_as(const Inputs& inputs, int rank) {
  constexpr Layout kLayout = {8 * sizeof(Bits), kExponentBits};
  const std::uint64_t common = mix(inputs.seed);
  const std::uint64_t own = mix(common ^ mix(rank));
  std::vector<std::byte> result(inputs.count * sizeof(Bits));
  for (std::size_t index = 0; index < inputs.count; ++index) {
    const std::uint64_t random = mix(own + index);
    const auto bits = static_cast<Bits>(
        inputs.values == Values::special    ? special_bits(kLayout, mix(common + index), random)
        : inputs.values == Values::summable ? summable_bits(kLayout, random)
                                            : ordinary_bits(kLayout, random));
    std::memcpy(&result[index * sizeof(Bits)], &bits, sizeof(Bits));
  }
  return result;
}

}  // namespace

std::vector<std::byte> generate(const Inputs& inputs, int rank) {
  switch (inputs.type) {
    case DataType::float32: return generate_as<std::uint32_t, 8>(inputs, rank);
    case DataType::float64: return generate_as<std::uint64_t, 11>(inputs, rank);
    case DataType::float16: return generate_as<std::uint16_t, 5>(inputs, rank);
    case DataType::bfloat16: return generate_as<std::uint16_t, 8>(inputs, rank);
    case DataType::int8:
    case DataType::uint8: return generate_as<std::uint8_t, 0>(inputs, rank);
    case DataType::int32: return generate_as<std::uint32_t, 0>(inputs, rank);
    case DataType::int64: return generate_as<std::uint64_t, 0>(inputs, rank);
  }
  throw std::invalid_argument("not a DataType");
}

std::vector<std::byte> reduce(std::span<const std::vector<std::byte>> ranks, DataType type,
                              ReduceOp op, std::span<const int> hosts) {
  if (!is_defined(type, op)) throw std::invalid_argument("a bitwise operator needs integers");
  switch (type) {
    case DataType::float32: return reduce_as<float>(ranks, op, hosts);
    case DataType::float64: return reduce_as<double>(ranks, op, hosts);
    case DataType::float16: return reduce_as<Float16>(ranks, op, hosts);
    case DataType::bfloat16: return reduce_as<BFloat16>(ranks, op, hosts);
    case DataType::int8: return reduce_as<std::int8_t>(ranks, op, hosts);
    case DataType::uint8: return reduce_as<std::uint8_t>(ranks, op, hosts);
    case DataType::int32: return reduce_as<std::int32_t>(ranks, op, hosts);
    case DataType::int64: return reduce_as<std::int64_t>(ranks, op, hosts);
  }
  throw std::invalid_argument("not a DataType");
}

std::vector<std::byte> expected_reduction(const Inputs& inputs, std::span<const int> hosts,
                                          ReduceOp op) {
  const auto world_size = static_cast<int>(hosts.size());
  std::vector<std::vector<std::byte>> ranks;
  ranks.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) ranks.push_back(generate(inputs, rank));
  return reduce(ranks, inputs.type, op, hosts);
}

std::vector<float> to_floats(std::span<const std::byte> elements, DataType type) {
  if (type == DataType::float16) return widen_all<Float16>(elements);
  return type == DataType::bfloat16 ? widen_all<BFloat16>(elements) : widen_all<float>(elements);
}

std::vector<std::byte> from_floats(std::span<const float> values, DataType type) {
  if (type == DataType::float16) return narrow_all<Float16>(values);
  return type == DataType::bfloat16 ? narrow_all<BFloat16>(values) : narrow_all<float>(values);
}

}  // namespace symmem::selftest
