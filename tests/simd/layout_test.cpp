// Results must not depend on the length, place or number of the buffers.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "selftest/reference.hpp"
#include "simd/reducer.hpp"

namespace symmem::detail::simd {
namespace {

/// Enough for a head, two unrolled steps and a tail at the widest level.
constexpr std::size_t kAllPathsBytes = 648;
constexpr std::array kStores = {Stores::cached, Stores::streaming};

SYMMEM_TEST_EVERY_LEVEL(Layouts);

TEST_P(Layouts, EverySmallCount) {
  for (const Reducer& reducer : reducers_of(GetParam())) {
    for (std::size_t count = 0; count <= kAllPathsBytes / size_of(reducer.type); ++count) {
      ASSERT_TRUE(reducer.matches_reference(make_inputs(reducer.type, count, 2)));
      ASSERT_TRUE(reducer.matches_reference(make_inputs(reducer.type, count, 3),
                                            {.destinations = 2, .misalignment = 1, .skew = 3}));
    }
  }
}

TEST_P(Layouts, EveryMisalignment) {
  for (const Reducer& reducer : reducers_of(GetParam())) {
    const std::size_t size = size_of(reducer.type);
    const auto inputs = make_inputs(reducer.type, kAllPathsBytes / size, 2);
    const Bytes expected = selftest::reduce(inputs, reducer.type, reducer.op);
    for (std::size_t misalignment = 0; misalignment < 64 / size; ++misalignment) {
      for (const Stores stores : kStores) {
        for (const std::size_t skew : {0, 1}) {
          ASSERT_TRUE(reducer.gives(expected, inputs, {2, misalignment, skew, false, stores}));
        }
      }
    }
  }
}

TEST_P(Layouts, AnyNumberOfBuffersInPlaceOrNot) {
  for (const Reducer& reducer : reducers_of(GetParam())) {
    for (const std::size_t sources : {1, 2, 3, 5, 8, 72}) {
      const auto inputs = make_inputs(reducer.type, 1001, sources);
      const Bytes expected = selftest::reduce(inputs, reducer.type, reducer.op);
      for (const std::size_t destinations : {1, 2, 3, 8}) {
        for (const Stores stores : kStores) {
          for (const bool in_place : {false, true}) {
            ASSERT_TRUE(reducer.gives(expected, inputs, {destinations, 5, 0, in_place, stores}));
          }
        }
      }
    }
  }
}

TEST_P(Layouts, CopyKeepsEveryByte) {
  for (std::size_t bytes = 0; bytes <= kAllPathsBytes; ++bytes) {
    const Bytes content = make_inputs(DataType::uint8, bytes, 1).front();
    for (const std::size_t misalignment : {0, 1, 24, 63}) {
      for (const Stores stores : kStores) {
        GuardedBytes source(content, bytes);
        GuardedBytes destination(Bytes(bytes), misalignment);
        GetParam()->copy(source.data(), destination.data(), bytes, stores);
        ASSERT_TRUE(destination.holds(content)) << "misalignment " << misalignment;
      }
    }
  }
}

// Guard bytes cannot show a stray read; a page without access does.
TEST_P(Layouts, NothingIsReadBeyondEitherEnd) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  void* mapping = mmap(nullptr, 3 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(mapping, MAP_FAILED);
  std::byte* begin = static_cast<std::byte*>(mapping) + page;
  ASSERT_EQ(mprotect(begin, page, PROT_READ | PROT_WRITE), 0);

  for (const Reducer& reducer : reducers_of(GetParam())) {
    const std::size_t size = size_of(reducer.type);
    for (std::size_t bytes = 0; bytes <= kAllPathsBytes; bytes += size) {
      const auto inputs = make_inputs(reducer.type, bytes / size, 2);
      const Bytes expected = selftest::reduce(inputs, reducer.type, reducer.op);
      std::byte* last = begin + page - bytes;
      std::ranges::copy(inputs[0], begin);
      std::ranges::copy(inputs[1], last);
      reducer.function()(std::array<const std::byte*, 2>{begin, last}, std::array{last}, bytes,
                         Stores::cached);
      ASSERT_TRUE(std::equal(expected.begin(), expected.end(), last)) << bytes << " bytes";
    }
  }
  munmap(mapping, 3 * page);
}

}  // namespace
}  // namespace symmem::detail::simd
