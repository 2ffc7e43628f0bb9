// What calls make of the types that release 0.1 lacked.

#include <array>

#include "api/fixture.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Types, !setup.is_time_sliced() && !setup.has_vendor());

std::string name_of(DataType type) {
  return std::string(to_string(type));
}

TEST_P(Types, ThatDifferBetweenRanksMakeAllRaiseAndWriteNothing) {
  using enum DataType;
  // Each pair has one size, so that only the type tells the calls apart.
  const std::vector<std::array<DataType, 2>> pairs = {
      {boolean, uint8},
      {int16, float16},
      {uint16, int16},
      {uint32, int32},
      {uint64, int64},
      {complex64, float64},
      {float8_e4m3, uint8},
      {float8_e5m2, int8},
      {float8_e4m3, float8_e5m2},
      // Their numbers differ only in the fifth bit; and a type with no twin.
      {float8_e5m2, float32},
      {complex128, complex64}};
  enum class Kind : std::uint8_t { reduction, movement, message };
  start(3, [&](const Member& member) {
    int turn = 0;
    for (const auto& types : pairs) {
      for (const Kind kind : {Kind::reduction, Kind::movement, Kind::message}) {
        const int odd_rank = turn++ / 2 % 3;
        const DataType type = types[member.is(odd_rank) ? 0 : 1];
        SCOPED_TRACE(name_of(types[0]) + " on rank " + std::to_string(odd_rank) + ", call " +
                     std::to_string(static_cast<int>(kind)));
        in_new_group(member, [&](const Member&, RankContext& context) {
          const Group& group = context.group();
          const Buffer<Word> output = make_window(context, 96, 7).local();
          const ArrayRef input(make_window(context, 32, 0).local().data(), 8, type);
          const auto call = [&] {
            const ArrayRef one(output.data(), 8, type);
            if (kind == Kind::reduction) {
              all_reduce(group, input, one, ReduceOp::sum, context.options());
            } else if (kind == Kind::movement) {
              all_gather(group, input, ArrayRef(output.data(), 24, type), context.options());
            } else {
              if (member.is(odd_rank)) send(group, input, member.next(), context.options());
              if (member.previous() == odd_rank) receive(group, one, odd_rank, context.options());
              barrier(group, context.options());
            }
          };
          member.meet();
          EXPECT_TRUE(fails(
              context, call,
              {.code = ErrorCode::mismatch, .mentions = {name_of(types[0]), name_of(types[1])}}));
          member.meet();
          EXPECT_EQ(read(context, output), Words(96, 7));
        });
      }
    }
  });
}

TEST_P(Types, RefuseAnOperatorThatTheyLackByName) {
  using enum ReduceOp;
  const std::vector bitwise = {bit_and, bit_or, bit_xor};
  const std::vector unordered = {product, min, max, bit_and, bit_or, bit_xor};
  const std::vector<std::pair<DataType, std::vector<ReduceOp>>> lacks = {
      {DataType::boolean, {avg}},
      {DataType::complex64, unordered},
      {DataType::complex128, unordered},
      {DataType::float8_e4m3, bitwise},
      {DataType::float8_e5m2, bitwise}};
  run(2, [&](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Options options = context.options();
    const Buffer<Word> buffer = make_window(context, 16, 1).local();
    member.meet();
    for (const auto& [type, operators] : lacks) {
      const ArrayRef two(buffer.data(), 2, type);
      const ArrayRef one(buffer.data() + 8, 1, type);
      for (const ReduceOp& op : operators) {
        const std::vector names = {std::string(to_string(op)), name_of(type), std::string("sum")};
        EXPECT_TRUE(rejects([&] { all_reduce(group, two, two, op, options); }, names));
        EXPECT_TRUE(rejects([&] { reduce(group, two, two, 0, op, options); }, names));
        EXPECT_TRUE(rejects([&] { reduce_scatter(group, two, one, op, options); }, names));
      }
    }
    EXPECT_EQ(read(context, buffer), Words(16, 1));
    expect_sum(context, buffer);
  });
}

// Release 0.1 moved them as bytes, so its programs may pair them with bytes.
TEST_P(Types, ThatAreNewMoveToAndFromBytesAndOldOnesDoNot) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Options options = context.options();
    const Buffer<Word> from = make_window(context, 4, member.number() + 1).local();
    const Buffer<Word> to = make_window(context, 8).local();
    const auto view = [](const Buffer<Word>& buffer, DataType type, std::size_t words) {
      return ArrayRef(buffer.data(), words * sizeof(Word) / size_of(type), type);
    };
    const auto gather_as = [&](DataType input, DataType output, std::size_t words = 8) {
      write(context, to, 0);
      member.meet();
      all_gather(group, view(from, input, 4), view(to, output, words), options);
      context.synchronize();
      return read(context, to);
    };
    const Words gathered = {1, 1, 1, 1, 2, 2, 2, 2};
    for (const DataType type : {DataType::uint16, DataType::complex128, DataType::float8_e5m2}) {
      EXPECT_EQ(gather_as(type, DataType::uint8), gathered) << name_of(type);
      EXPECT_EQ(gather_as(DataType::uint8, type), gathered) << name_of(type);
      EXPECT_TRUE(rejects([&] { gather_as(type, DataType::uint8, 7); }, {"28", "32"}));
      EXPECT_TRUE(rejects([&] { gather_as(type, DataType::int8); }, {name_of(type), "int8"}));
      copy(group, view(from, type, 4), view(to, DataType::uint8, 4), options);
      EXPECT_EQ(read(context, to.slice(0, 4)), Words(4, member.number() + 1));
    }
    EXPECT_TRUE(rejects([&] { gather_as(DataType::int32, DataType::uint8); }, {"int32", "uint8"}));
    // A reduction needs the type itself.
    const ArrayRef bytes = view(to, DataType::uint8, 4);
    EXPECT_TRUE(rejects(
        [&] { all_reduce(group, view(from, DataType::uint16, 4), bytes, ReduceOp::sum, options); },
        {"uint16", "uint8"}));
  });
}

}  // namespace
}  // namespace symmem::testing
