#include "selftest/case_data.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "support/errors.hpp"
#include "support/rounding.hpp"

namespace symmem::selftest {
namespace {

void overwrite(std::vector<std::byte>& image, std::size_t offset,
               std::span<const std::byte> bytes) {
  if (offset + bytes.size() > image.size())
    throw std::length_error("elements outgrow their operand");
  std::ranges::copy(bytes, image.data() + offset);
}

}  // namespace

Pattern::Pattern(std::vector<std::byte> period, DataType type)
    : period_(std::move(period)), element_size_(size_of(type)) {}

std::vector<std::byte> Pattern::elements(std::size_t first, std::size_t count) const {
  const std::size_t bytes = count * element_size_;
  std::vector<std::byte> result;
  result.reserve(bytes);
  for (std::size_t at = first * element_size_ % period_.size(); result.size() < bytes; at = 0) {
    const std::byte* run = period_.data() + at;
    result.insert(result.end(), run, run + std::min(period_.size() - at, bytes - result.size()));
  }
  return result;
}

void Operand::give(std::size_t first, std::span<const std::byte> elements) {
  overwrite(before, first * size_of(type), elements);
  expect(first, elements);
}

void Operand::expect(std::size_t first, std::span<const std::byte> elements) {
  overwrite(after, first * size_of(type), elements);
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

CaseData::CaseData(const RankContext& context, const Window<std::byte>& symmetric,
                   std::span<std::byte> ordinary, std::uint64_t seed)
    : context_(&context),
      window_(symmetric),
      free_symmetric_(symmetric.local().data(), symmetric.size()),
      free_ordinary_(ordinary),
      seed_(seed) {}

Operand& CaseData::add(const char* name, Memory memory, DataType type, std::size_t count,
                       std::size_t shift) {
  std::span<std::byte>& region = memory == Memory::symmetric ? free_symmetric_ : free_ordinary_;
  const std::size_t offset = size_of(type) * shift * (memory == Memory::ordinary ? rank() + 1 : 1);
  const std::size_t bytes = count * size_of(type);
  const Guarded place(*context_, region, offset, bytes);
  region = region.subspan(
      std::min(region.size(),
               detail::round_up(offset + bytes + 2 * Guarded::kGuardBytes, Guarded::kGuardBytes)));
  // Differs by rank, so that a copy of a peer's padding is noticed.
  const std::vector<std::byte> filler(bytes, static_cast<std::byte>(0x51 + rank()));
  return operands_.emplace_back(Operand{name, type, place, filler, filler});
}

OperandTile CaseData::add_matrix(const char* name, Memory memory, DataType type, std::size_t rows,
                                 std::size_t columns, std::size_t padding, std::size_t shift) {
  const std::size_t stride = columns + padding;
  return {&add(name, memory, type, rows * stride, shift), 0, rows, columns, stride};
}

Window<std::byte> CaseData::window_of(const Operand& operand) const {
  return window_.slice(operand.place.data() - window_.local().data(), operand.before.size());
}

Pattern CaseData::pattern(DataType type, int source, Values values) const {
  return {generate({type, Pattern::kPeriod, seed_, values}, source), type};
}

Pattern CaseData::reduction(DataType type, ReduceOp op, Values values) const {
  return {expected_reduction({type, Pattern::kPeriod, seed_, values}, group().hosts(), op), type};
}

void CaseData::load() const {
  for (const Operand& operand : operands_) operand.place.write(operand.before);
}

Verdict CaseData::check() {
  for (Operand& operand : operands_) {
    if (operand.is_judged)
      operand.after = context_->download(operand.place.data(), operand.before.size());
    const Verdict wrong = operand.place.check(operand.after, size_of(operand.type));
    if (!wrong.empty()) return detail::concat(operand.name, ": ", wrong);
  }
  return judge ? judge() : Verdict();
}

}  // namespace symmem::selftest
