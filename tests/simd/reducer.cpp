#include "simd/reducer.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "selftest/reference.hpp"

namespace symmem::detail::simd {
namespace {

constexpr std::size_t kLineBytes = 64;
constexpr std::size_t kGuardBytes = 256;
constexpr std::byte kGuard{0xA5};

}  // namespace

GuardedBytes::GuardedBytes(const Bytes& content, std::size_t misalignment)
    : storage_(content.size() + 2 * kGuardBytes + kLineBytes, kGuard),
      start_(kGuardBytes +
             (misalignment - reinterpret_cast<std::uintptr_t>(storage_.data())) % kLineBytes) {
  std::ranges::copy(content, data());
}

testing::AssertionResult GuardedBytes::holds(const Bytes& expected) const {
  Bytes image(storage_.size(), kGuard);
  std::ranges::copy(expected, image.data() + start_);
  if (std::memcmp(storage_.data(), image.data(), image.size()) == 0)
    return testing::AssertionSuccess();
  const auto [got, wanted] = std::ranges::mismatch(storage_, image);
  return testing::AssertionFailure()
         << "byte " << &*got - &storage_[start_] << " of " << expected.size() << " is "
         << static_cast<int>(*got) << ", not " << static_cast<int>(*wanted);
}

ReduceFunction Reducer::function() const {
  return level->reduce[static_cast<std::size_t>(type)][static_cast<std::size_t>(op)];
}

testing::AssertionResult Reducer::gives(const Bytes& expected, const std::vector<Bytes>& inputs,
                                        const Layout& layout) const {
  // The sources come first and the destinations last; in place, the two ranges overlap.
  const std::size_t total = layout.in_place ? std::max(inputs.size(), layout.destinations)
                                            : inputs.size() + layout.destinations;
  const std::size_t first_destination = total - layout.destinations;
  const Bytes blank(expected.size(), kGuard);

  std::vector<GuardedBytes> buffers;
  std::vector<const std::byte*> sources;
  std::vector<std::byte*> destinations;
  buffers.reserve(total);
  for (std::size_t i = 0; i < total; ++i) {
    const std::size_t misalignment = (layout.misalignment + i * layout.skew) * size_of(type);
    std::byte* data =
        buffers.emplace_back(i < inputs.size() ? inputs[i] : blank, misalignment).data();
    if (i < inputs.size()) sources.push_back(data);
    if (i >= first_destination) destinations.push_back(data);
  }

  function()(sources, destinations, expected.size(), layout.stores);

  for (std::size_t i = 0; i < total; ++i) {
    testing::AssertionResult result =
        buffers[i].holds(i < first_destination ? inputs[i] : expected);
    if (result) continue;
    return result << " in buffer " << i << ": " << to_string(op) << " of " << inputs.size() << " x "
                  << to_string(type) << " into " << layout.destinations << ", misalignment "
                  << layout.misalignment << ", skew " << layout.skew
                  << (layout.in_place ? ", in place" : "")
                  << (layout.stores == Stores::streaming ? ", streaming" : "");
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Reducer::matches_reference(const std::vector<Bytes>& inputs,
                                                    const Layout& layout) const {
  return gives(selftest::reduce(inputs, type, op), inputs, layout);
}

std::vector<Reducer> reducers_of(const Kernels* level) {
  std::vector<Reducer> reducers;
  for (const DataType type : selftest::kDataTypes) {
    for (const ReduceOp op : selftest::kReduceOps) {
      if (selftest::has_operator(type, op)) reducers.push_back({level, type, op});
    }
  }
  return reducers;
}

std::vector<Bytes> make_inputs(DataType type, std::size_t count, std::size_t sources) {
  // With many sources, special values would make nearly every result a NaN.
  const auto values = sources <= 5 ? selftest::Values::special : selftest::Values::ordinary;
  std::vector<Bytes> inputs(sources);
  for (std::size_t rank = 0; rank < sources; ++rank) {
    inputs[rank] =
        selftest::generate({type, count, count + sources, values}, static_cast<int>(rank));
  }
  return inputs;
}

}  // namespace symmem::detail::simd
