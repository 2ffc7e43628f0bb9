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
  run(2, [](const Member& member, RankContext& context) {
    const int device = member.device().is_cuda() ? member.device().index() : -1;
    ::setenv("SYMMEM_BACKEND", std::string(to_string(GetParam().backend)).c_str(), 1);
    const Pool pool = allocator_pool(member.device());
    context.group().register_pool(pool, Registration::symmetric, NewSegments::immediate);
    void* pointer = symmem_alloc(100 * sizeof(Word), device, context.stream());
    ASSERT_NE(pointer, nullptr) << symmem_allocator_error();
    EXPECT_EQ(context.group().registration_of(pointer), Registration::symmetric);

    const std::span<Word> words(static_cast<Word*>(pointer), 100);
    write(context, words, member.number() + 1);
    all_reduce(context.group(), words, words, ReduceOp::sum,
               {.stream = context.stream(), .algorithm = Algorithm::two_shot});
    context.synchronize();
    EXPECT_EQ(read(context, words), Words(100, 3));

    symmem_free(pointer, words.size_bytes(), device, context.stream());
    EXPECT_STREQ(symmem_allocator_error(), "");
    EXPECT_EQ(pool.statistics().used_bytes, 0);
    symmem_free(pointer, words.size_bytes(), device, context.stream());
    EXPECT_THAT(symmem_allocator_error(), ::testing::HasSubstr("free already"));

    EXPECT_EQ(symmem_alloc(~std::size_t{0}, device, context.stream()), nullptr);
    EXPECT_THAT(symmem_allocator_error(), ::testing::HasSubstr("cannot allocate"));
    EXPECT_EQ(symmem_alloc(1, -2, nullptr), nullptr);
    EXPECT_THAT(symmem_allocator_error(), ::testing::HasSubstr("no CUDA device -2"));
  });
}

}  // namespace
}  // namespace symmem::testing
