#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "api/fixture.hpp"
#include "selftest/case_data.hpp"

namespace symmem::testing {
namespace {

using selftest::bytes_of;
using selftest::from_floats;
using selftest::to_floats;
using Table = std::vector<std::int64_t>;

SYMMEM_API_SUITE(Experts, !setup.in_processes() && !setup.has_vendor());

Table read_table(const RankContext& context, const Buffer<std::int64_t>& buffer) {
  Table table(buffer.size());
  copy(context.group(), buffer, table, context.options());
  context.synchronize();
  return table;
}

TEST_P(Experts, TablesAreLaidOutAsInPyTorch) {
  struct Tables {
    Table splits;
    std::array<Table, 2> dispatched;
    Table combined;
  };
  const std::array<Tables, 2> by_rank = {
      Tables{{0, 5, 2, 3},
             {Table{0, 0, 5, 7, 0, 0, 1, 6}, {0, 0, 5, 7, 0, 0, 8, 13}},
             {0, 5, 2, 3, 0, 0, 5, 7}},
      Tables{{0, 7, 1, 4},
             {Table{2, 1, 3, 4, 0, 2, 3, 6}, {2, 1, 3, 4, 0, 2, 8, 11}},
             {0, 7, 1, 4, 0, 0, 7, 8}}};
  run(2, [&](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Tables& own = by_rank[member.number()];
    Words rows(member.is(0) ? 10 : 12);
    std::iota(rows.begin(), rows.end(), 100 * member.number());
    const Buffer<Word> input = allocate(context, rows.size());
    const Buffer<Word> routed = allocate(context, 20);
    const Buffer<Word> restored = allocate(context, rows.size());
    const auto tables = group.allocate<std::int64_t>(20, context.stream());
    context.upload(input.data(), bytes_of(rows));
    context.upload(tables.data(), bytes_of(own.splits));
    member.meet();
    for (const std::size_t align : {1, 8}) {
      write(context, restored, -1);
      all_to_all_vdev_2d(group, {input, rows.size(), 1}, {routed, 20, 1}, tables.slice(0, 4),
                         tables.slice(4, 8), align, context.options());
      all_to_all_vdev_2d_offset(group, {routed, 20, 1}, {restored, rows.size(), 1},
                                tables.slice(4, 8), tables.slice(12, 8), context.options());
      context.synchronize();
      EXPECT_EQ(read_table(context, tables.slice(4, 8)), own.dispatched[align / 8]);
      EXPECT_EQ(read_table(context, tables.slice(12, 8)), own.combined);
      EXPECT_EQ(read(context, restored), rows);
    }
  });
}

constexpr ExpertOptions kLayer = {
    .experts = 256, .top_k = 8, .hidden = 7168, .max_tokens = 128, .major_align = 4};
constexpr std::size_t kRowBytes = kLayer.hidden * sizeof(BFloat16);

/// What an expert does: no two do the same.
std::vector<std::byte> apply_expert(std::size_t expert, std::span<const std::byte> rows) {
  std::vector<float> values = to_floats(rows, kLayer.type);
  for (float& value : values) value *= 1 + static_cast<float>(expert) / 64;
  return from_floats(values, kLayer.type);
}

/// The layer on one rank's tokens, with no exchange.
std::vector<std::byte> dense_layer(std::span<const std::byte> tokens, const Words& ids,
                                   const std::vector<float>& weights) {
  std::vector<float> totals(kLayer.max_tokens * kLayer.hidden);
  for (std::size_t entry = 0; entry < ids.size(); ++entry) {
    const std::size_t token = entry / kLayer.top_k;
    const std::vector<float> row = to_floats(
        apply_expert(ids[entry], tokens.subspan(token * kRowBytes, kRowBytes)), kLayer.type);
    for (std::size_t column = 0; column < kLayer.hidden; ++column) {
      totals[token * kLayer.hidden + column] += row[column] * weights[entry];
    }
  }
  return from_floats(totals, kLayer.type);
}

void run_own_experts(const RankContext& context, const Table& table, std::byte* rows) {
  const std::size_t ranks = context.group().size();
  const std::size_t first_expert = context.group().rank() * kLayer.experts / ranks;
  for (std::size_t index = 0; index < kLayer.experts; ++index) {
    std::byte* start = rows + table[kLayer.experts + index] * kRowBytes;
    context.upload(start, apply_expert(first_expert + index / ranks,
                                       context.download(start, table[index] * kRowBytes)));
  }
}

TEST_P(Experts, DispatchAndCombineMatchADenseLayer) {
  const auto body = [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const std::size_t entries = kLayer.max_tokens * kLayer.top_k;
    const std::size_t count = kLayer.max_tokens * kLayer.hidden;
    const ExpertExchange exchange(group, kLayer, context.options());
    // Symmetric and enough for an even load, and ordinary and enough for any.
    const auto even =
        group
            .rendezvous(group.allocate<std::byte>(entries * 3 / 2 * kRowBytes, context.stream()),
                        context.options())
            .local();
    const auto any = context.allocate((entries * group.size() + kLayer.experts * 4) * kRowBytes);
    const auto tokens = group.allocate<BFloat16>(count, context.stream());
    const auto output = group.allocate<BFloat16>(count, context.stream());
    const auto weights = group.allocate<float>(entries, context.stream());
    const Buffer<Word> ids = allocate(context, entries);
    member.meet();

    std::mt19937 random(member.number());
    for (const bool is_to_one_expert : {false, true}) {
      Words experts(kLayer.experts);
      std::iota(experts.begin(), experts.end(), 0);
      Words chosen;
      while (chosen.size() < entries) {
        std::ranges::shuffle(experts, random);
        chosen.insert(chosen.end(), experts.begin(), experts.begin() + kLayer.top_k);
      }
      if (is_to_one_expert) std::ranges::fill(chosen, 200);
      const auto given = selftest::generate({kLayer.type, count, random()}, 0);
      const auto gates = selftest::generate({DataType::float32, entries, random()}, 0);
      context.upload(tokens.data(), given);
      context.upload(weights.data(), gates);
      context.upload(ids.data(), bytes_of(chosen));

      const std::span<std::byte> memory = is_to_one_expert ? any : std::span<std::byte>(even);
      const MatrixRef rows({memory.data(), memory.size() / sizeof(BFloat16), kLayer.type},
                           memory.size() / kRowBytes, kLayer.hidden);
      exchange.dispatch({tokens, kLayer.max_tokens, kLayer.hidden}, ids, rows, context.options());
      context.synchronize();
      run_own_experts(context, read_table(context, exchange.splits_offsets()), memory.data());
      exchange.combine(rows, weights, {output, kLayer.max_tokens, kLayer.hidden},
                       context.options());
      context.synchronize();
      EXPECT_EQ(selftest::compare(context.download(output.data(), output.size_bytes()),
                                  dense_layer(given, chosen, to_floats(gates, DataType::float32)),
                                  sizeof(BFloat16)),
                "");
    }
    member.meet();
  };
  run(4, body, kUnhurried);
}

TEST_P(Experts, PackedRowsMayOverwriteTheirInput) {
  run(2, [](const Member& member, RankContext& context) {
    constexpr std::size_t kTokens = 40;
    const ExpertExchange exchange(context.group(), {2, 1, 1, kTokens, DataType::float32},
                                  context.options());
    std::vector<float> tokens(kTokens);
    std::iota(tokens.begin(), tokens.end(), 100.0F * static_cast<float>(member.number()));
    Words choices(kTokens);
    for (std::size_t token = 0; token < kTokens; ++token) choices[token] = token % 2 == 0 ? 1 : 0;
    const auto rows = context.group().allocate<float>(kTokens, context.stream());
    const auto weights = context.group().allocate<float>(kTokens, context.stream());
    const Buffer<Word> ids = allocate(context, kTokens);
    context.upload(rows.data(), bytes_of(tokens));
    context.upload(weights.data(), bytes_of(std::vector<float>(kTokens, 1)));
    context.upload(ids.data(), bytes_of(choices));
    member.meet();
    exchange.dispatch({rows, kTokens, 1}, ids, {rows, kTokens, 1}, context.options());
    exchange.combine({rows, kTokens, 1}, weights, {rows, kTokens, 1}, context.options());
    context.synchronize();
    EXPECT_EQ(to_floats(context.download(rows.data(), rows.size_bytes()), DataType::float32),
              tokens);
  });
}

TEST_P(Experts, ShapesShareTheMemoryOfTheLargest) {
  run(2, [](const Member&, RankContext& context) {
    const auto used = [&] { return context.group().pool().statistics().used_bytes; };
    const auto shape = [](std::size_t tokens) { return ExpertOptions{4, 2, 1024, tokens}; };
    const std::size_t before = used();
    std::vector exchanges = {ExpertExchange(context.group(), shape(64), context.options())};
    const std::size_t one = used() - before;
    for (std::size_t tokens = 1; tokens <= 128; tokens += 9) {
      exchanges.push_back(exchanges.back().with_shape(shape(tokens), context.options()));
      EXPECT_LE(used() - before, tokens <= 64 ? one : 3 * one) << tokens;
    }
  });
}

}  // namespace
}  // namespace symmem::testing
