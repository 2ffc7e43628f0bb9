#include "api/fixture.hpp"
#include "api/random_calls.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Stress, !setup.in_processes() && setup.backend <= Backend::cuda);

TEST_P(Stress, TenThousandRandomCallsBackToBackAreExact) {
  const auto body = [](const Member& member, RankContext& context) {
    RandomCalls calls(context, 2026, 150'000);
    member.meet();
    for (int call = 0; call < 10'000; ++call) calls.make_one();
    calls.check();
    member.meet();
  };
  run(4, body, kUnhurried);
}

}  // namespace
}  // namespace symmem::testing
