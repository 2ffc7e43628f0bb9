#include <gmock/gmock.h>

#include <cstdlib>

#include <symmem/error.hpp>

#include "selftest/reference.hpp"
#include "simd/reducer.hpp"
#include "support/errors.hpp"

namespace symmem::detail::simd {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Dispatch : public testing::Test {
 protected:
  static const Kernels* select(const std::string& name) {
    setenv("SYMMEM_SIMD", name.c_str(), 1);
    return &select_level();
  }
  void TearDown() override { unsetenv("SYMMEM_SIMD"); }
};

TEST_F(Dispatch, TheBestLevelIsTheDefault) {
  EXPECT_EQ(select(""), supported_levels().front());
  EXPECT_EQ(select(" AUTO "), supported_levels().front());
}

TEST_F(Dispatch, TheVariableForcesAnyLevel) {
  for (const Kernels* level : supported_levels())
    EXPECT_EQ(select(std::string(level->name)), level);
}

TEST_F(Dispatch, AMissingLevelIsRefusedWithTheChoices) {
  const std::string_view baseline = supported_levels().back()->name;
  const std::string foreign = baseline == "neon" ? "sse2" : "neon";
  EXPECT_THAT([&] { select(foreign); },
              ThrowsMessage<Error>(AllOf(HasSubstr(concat("SYMMEM_SIMD: '", foreign)),
                                         HasSubstr(concat(", ", baseline)))));
}

TEST_F(Dispatch, OnlyBitwiseOperatorsOnFloatsAreAbsent) {
  for (const Kernels* level : supported_levels()) {
    for (const DataType type : selftest::kDataTypes) {
      for (const ReduceOp op : selftest::kReduceOps) {
        const Reducer reducer{level, type, op};
        EXPECT_EQ(reducer.function() != nullptr, selftest::has_operator(type, op));
      }
    }
  }
}

}  // namespace
}  // namespace symmem::detail::simd
