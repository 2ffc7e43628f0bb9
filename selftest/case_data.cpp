#include "selftest/case_data.hpp"

#include <algorithm>
#include <cstring>
#include <ios>
#include <stdexcept>
#include <utility>

#include "support/errors.hpp"
#include "support/rounding.hpp"

namespace symmem::selftest {
namespace {

/// Before and after each operand. A multiple of every alignment that matters, so that an operand is
/// as aligned as its shift.
constexpr std::size_t kGuardBytes = 256;

/// It differs by rank, so that a copy which overruns into a peer's guard changes it.
std::vector<std::byte> guard_of(int rank) {
  return std::vector(kGuardBytes, static_cast<std::byte>(0xA0 + rank));
}

std::span<std::byte> part_of(std::span<std::byte> whole, std::size_t offset, std::size_t bytes) {
  if (offset + bytes > whole.size()) throw std::length_error("a test case outgrows its memory");
  return whole.subspan(offset, bytes);
}

}  // namespace

Verdict compare(std::span<const std::byte> actual, std::span<const std::byte> expected,
                std::size_t element_size) {
  if (actual.size() != expected.size()) {
    return detail::concat(actual.size(), " bytes, not ", expected.size());
  }
  const std::size_t wrong = count_differences(actual, expected, element_size);
  if (wrong == 0) return {};
  const std::size_t first = std::ranges::mismatch(actual, expected).in1 - actual.begin();
  // Of a complex number, the part that differs.
  const std::size_t size = std::min(element_size, sizeof(std::uint64_t));
  const auto bits_of = [&](std::span<const std::byte> array) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &array[first - first % size], size);
    return bits;
  };
  return detail::concat(wrong, " of ", actual.size() / element_size, " elements differ; element ",
                        first / element_size, " is 0x", std::hex, bits_of(actual), ", not 0x",
                        bits_of(expected));
}

std::vector<std::byte> Pattern::elements(std::size_t first, std::size_t count) const {
  const std::size_t bytes = count * size_of(type);
  std::vector<std::byte> result;
  result.reserve(bytes);
  for (std::size_t at = first * size_of(type) % period.size(); result.size() < bytes; at = 0) {
    const std::byte* run = period.data() + at;
    result.insert(result.end(), run, run + std::min(period.size() - at, bytes - result.size()));
  }
  return result;
}

void Operand::give(std::size_t first, std::span<const std::byte> elements) {
  is_given = true;
  std::ranges::copy(elements, part_of(before, first * size_of(type), elements.size()).begin());
  expect(first, elements);
}

void Operand::expect(std::size_t first, std::span<const std::byte> elements) {
  const std::size_t offset = first * size_of(type);
  std::ranges::copy(elements, part_of(after, offset, elements.size()).begin());
  // Wrong in every bit, so that no unwritten element passes by chance.
  if (!is_given) std::ranges::transform(elements, before.data() + offset, std::bit_not());
}

void OperandTile::give(const Pattern& pattern, std::size_t start, std::size_t pitch) const {
  for (std::size_t row = 0; row < rows && columns != 0; ++row) {
    operand->give(first + row * stride, pattern.elements(start + row * pitch, columns));
  }
}

void OperandTile::expect(const Pattern& pattern, std::size_t start, std::size_t pitch) const {
  for (std::size_t row = 0; row < rows && columns != 0; ++row) {
    operand->expect(first + row * stride, pattern.elements(start + row * pitch, columns));
  }
}

Operand& CaseData::add(const char* name, Memory memory, DataType type, std::size_t count,
                       std::size_t shift) {
  const bool is_symmetric =
      memory == Memory::symmetric && (arrangement_ != Arrangement::mixed || rank() != ranks() - 1);
  const std::size_t apart = is_symmetric && arrangement_ == Arrangement::alike ? 0 : rank();
  const std::size_t index = is_symmetric ? (symmetric_operands_++ + apart) % 2 : 2;
  const std::span<std::byte> region =
      is_symmetric ? regions_->symmetric[index].peer(rank()) : regions_->ordinary;
  const std::size_t start = used_[index] + kGuardBytes * (1 + apart % 3) +
                            detail::info_of(type).alignment * shift * (apart + 1);
  const std::size_t bytes = count * size_of(type);
  used_[index] = detail::round_up(start + bytes + kGuardBytes, kGuardBytes);
  // Differs by rank, so that a copy of a peer's padding is noticed.
  std::vector<std::byte> filler(bytes, static_cast<std::byte>(0x51 + rank()));
  Operand& operand = operands_.emplace_back(Operand{
      name, type, part_of(region, start, bytes + kGuardBytes).data(), filler, std::move(filler)});
  if (is_symmetric) operand.window = regions_->symmetric[index].slice(start, bytes);
  return operand;
}

OperandTile CaseData::add_matrix(const char* name, Memory memory, DataType type, std::size_t rows,
                                 std::size_t columns, std::size_t padding, std::size_t shift) {
  const std::size_t stride = columns + padding;
  return {&add(name, memory, type, rows * stride, shift), 0, rows, columns, stride};
}

Pattern CaseData::pattern(DataType type, int source, Values values) const {
  return {generate({type, period, seed_, values}, source), type};
}

Pattern CaseData::reduction(DataType type, ReduceOp op, Values values) const {
  return {expected_reduction({type, period, seed_, values}, group().hosts(), op), type};
}

void CaseData::load() const {
  const std::vector<std::byte> guard = guard_of(rank());
  for (const Operand& operand : operands_) {
    std::vector<std::byte> image;
    image.reserve(operand.before.size() + 2 * kGuardBytes);
    for (const auto* part : {&guard, &operand.before, &guard}) {
      image.insert(image.end(), part->begin(), part->end());
    }
    context_->upload(operand.data - kGuardBytes, image);
  }
}

Verdict CaseData::check_operands(std::vector<std::byte> Operand::*wanted) {
  const std::vector<std::byte> guard = guard_of(rank());
  for (Operand& operand : operands_) {
    const std::size_t bytes = operand.before.size();
    const auto image = context_->download(operand.data - kGuardBytes, bytes + 2 * kGuardBytes);
    const std::span actual = std::span(image).subspan(kGuardBytes, bytes);
    if (operand.is_judged) operand.after.assign(actual.begin(), actual.end());
    const Verdict wrong = !std::ranges::equal(std::span(image).first(kGuardBytes), guard)
                              ? "bytes before it were overwritten"
                          : !std::ranges::equal(std::span(image).last(kGuardBytes), guard)
                              ? "bytes after it were overwritten"
                              : compare(actual, operand.*wanted, size_of(operand.type));
    if (!wrong.empty()) return detail::concat(operand.name, ": ", wrong);
  }
  return {};
}

Verdict CaseData::check() {
  const Verdict wrong = check_operands(&Operand::after);
  return wrong.empty() && judge ? judge() : wrong;
}

}  // namespace symmem::selftest
