#include <gmock/gmock.h>
#include <symmem/allocator.h>

#include <cstdlib>
#include <span>
#include <string>

#include "api/fixture.hpp"

namespace symmem::testing {
namespace {

// The pools belong to the process, so ranks cannot be threads.
SYMMEM_API_SUITE(CAllocator, setup.in_processes());

TEST_P(CAllocator, GivesMemoryThatItsPoolRegistersAndReuses) {
  run(2, [](const Member& member, Workbench& bench) {
    const int device = member.device().is_cuda() ? member.device().index() : -1;
    ::setenv("SYMMEM_BACKEND", std::string(to_string(GetParam().backend)).c_str(), 1);
    const Pool pool = allocator_pool(member.device());
    bench.group().register_pool(pool, Registration::symmetric, NewSegments::immediate);
    void* pointer = symmem_alloc(100 * sizeof(Word), device, bench.stream());
    ASSERT_NE(pointer, nullptr) << symmem_allocator_error();
    EXPECT_EQ(bench.group().registration_of(pointer), Registration::symmetric);

    const std::span<Word> words(static_cast<Word*>(pointer), 100);
    write(bench, words, member.number() + 1);
    all_reduce(bench.group(), words, words, ReduceOp::sum,
               {.stream = bench.stream(), .algorithm = Algorithm::two_shot});
    bench.synchronize();
    EXPECT_EQ(read(bench, words), Words(100, 3));

    symmem_free(pointer, words.size_bytes(), device, bench.stream());
    EXPECT_STREQ(symmem_allocator_error(), "");
    EXPECT_EQ(pool.statistics().used_bytes, 0);
    symmem_free(pointer, words.size_bytes(), device, bench.stream());
    EXPECT_THAT(symmem_allocator_error(), ::testing::HasSubstr("free already"));

    EXPECT_EQ(symmem_alloc(~std::size_t{0}, device, bench.stream()), nullptr);
    EXPECT_THAT(symmem_allocator_error(), ::testing::HasSubstr("cannot allocate"));
    EXPECT_EQ(symmem_alloc(1, -2, nullptr), nullptr);
    EXPECT_THAT(symmem_allocator_error(), ::testing::HasSubstr("no CUDA device -2"));
  });
}

}  // namespace
}  // namespace symmem::testing
