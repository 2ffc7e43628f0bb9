#include "traffic/machine.hpp"

#include <bit>
#include <cstring>
#include <utility>

#include "bootstrap/yielder.hpp"
#include "exec/cpu/simd/kernels.hpp"
#include "protocol/conversions.hpp"

namespace symmem::traffic {
namespace {

using Elements = std::array<BFloat16, 4>;
constexpr auto kType = static_cast<std::size_t>(DataType::bfloat16);

const detail::simd::Kernels& loops() {
  return *detail::simd::supported_levels().front();
}

}  // namespace

Machine::Reducer::Accumulator Machine::Reducer::start(std::uint64_t word) const {
  return add({-0.0F, -0.0F, -0.0F, -0.0F}, word);
}

Machine::Reducer::Accumulator Machine::Reducer::add(Accumulator total, std::uint64_t word) const {
  const auto elements = std::bit_cast<Elements>(word);
  for (std::size_t i = 0; i < total.size(); ++i) total[i] += detail::widen(elements[i]);
  return total;
}

std::uint64_t Machine::Reducer::finish(Accumulator total) const {
  Elements elements{};
  for (std::size_t i = 0; i < total.size(); i += 2)
    detail::narrow(total[i], total[i + 1], &elements[i]);
  return std::bit_cast<std::uint64_t>(elements);
}

void Machine::rest(std::uint64_t waited_ns) const {
  detail::rest_or_yield(waited_ns);
}

std::uint32_t Machine::add_relaxed(std::uint32_t* word, std::uint32_t value) const {
  links.note_update(word, sizeof(*word));
  return std::exchange(*word, *word + value);
}

std::uint64_t Machine::add_relaxed(std::uint64_t* word, std::uint64_t value) const {
  links.note_update(word, sizeof(*word));
  return std::exchange(*word, *word + value);
}

bool Machine::replace_acquire(std::uint32_t* word, std::uint32_t from, std::uint32_t to) const {
  links.note_update(word, sizeof(*word));
  return std::exchange(*word, *word == from ? to : *word) == from;
}

void Machine::copy(const std::byte* from, std::byte* to, std::size_t bytes, detail::Reuse) const {
  if (from != to)
    fan_out(
        from, [&](int) { return to; }, 1, bytes, detail::Reuse::soon);
}

void Machine::copy_to_all(const std::byte* from, const List<std::byte>& to, std::size_t bytes) {
  if (bytes == 0) return;
  links.note_read(from, bytes);
  for (std::byte* destination : to.all()) {
    links.note_write(destination, bytes);
    std::memcpy(destination, from, bytes);
  }
}

void Machine::sum(const List<const std::byte>& from, const List<std::byte>& to, std::size_t bytes) {
  if (bytes == 0) return;
  for (const std::byte* source : from.all()) links.note_read(source, bytes);
  for (const std::byte* destination : to.all()) links.note_write(destination, bytes);
  loops().reduce[kType][static_cast<std::size_t>(ReduceOp::sum)](from.all(), to.all(), bytes,
                                                                 detail::simd::Stores::cached);
}

void Machine::widen_sum(const List<const std::byte>& from, const List<std::byte>& to,
                        std::size_t count) {
  for (const std::byte* source : from.all()) links.note_read(source, count * sizeof(BFloat16));
  for (const std::byte* sums : to.all()) links.note_write(sums, count * sizeof(float));
  loops().rows[kType].sum_wide(from.all(), to.all(), count);
}

void Machine::sum_weighted(std::span<const std::byte* const> rows, const float* weights,
                           float start, std::byte* to, std::size_t bytes) const {
  for (const std::byte* row : rows) links.note_read(row, bytes);
  links.note_write(to, bytes);
  loops().rows[kType].sum_weighted(rows, weights, start, to, bytes / sizeof(BFloat16));
}

std::span<const float> Machine::trade(float value, int round, int parts) const {
  sync();
  std::vector<float>& values = row_sums_[block_ / parts * 2 + round];
  values.push_back(value);
  links.note_news();
  while (std::ssize(values) < parts) rest(0);
  return values;
}

}  // namespace symmem::traffic
