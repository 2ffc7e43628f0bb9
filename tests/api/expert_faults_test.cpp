// What goes wrong in an expert exchange. The self-test has the calls that succeed.

#include <array>
#include <functional>
#include <utility>
#include <vector>

#include "api/fixture.hpp"
#include "harness/system.hpp"
#include "selftest/case_data.hpp"

namespace symmem::testing::experts {
namespace {

SYMMEM_API_SUITE(ExpertFaults, !setup.is_time_sliced() && !setup.has_vendor());
SYMMEM_API_SUITE(ExpertDeaths, setup.in_processes() && !setup.has_vendor());

enum class Form : std::uint8_t { by_rank, by_expert, packed, in_halves };
constexpr std::array kForms = {Form::by_rank, Form::by_expert, Form::packed, Form::in_halves};

constexpr std::size_t kRanks = 2;
constexpr std::size_t kTokens = 3;
constexpr std::size_t kColumns = 8;
constexpr std::size_t kSlots = kRanks * kTokens;
constexpr Word kUntouched = 7;

/// Each rank has one expert, and each token one choice.
struct Layer {
  explicit Layer(RankContext& rank_context, const Words& choices = {0, 1, 1})
      : context(rank_context) {
    context.upload(ids.data(), selftest::bytes_of(choices));
    for (const Buffer<Word>& buffer : {tokens, weights}) write(context, buffer, 0);
    forget_outputs();
  }

  static MatrixRef matrix(const Buffer<Word>& words) {
    return {words.as<float>(), words.size() / kColumns, kColumns};
  }

  [[nodiscard]] Routing routing(Form form) const {
    if (form == Form::by_rank) return {.routes = routes};
    return {.layout = ExpertLayout::by_expert, .routes = routes, .counts = counts};
  }

  void dispatch_half(Form form, Phase phase) const {
    exchange.dispatch_fixed(std::array{ExpertPayload{matrix(tokens), matrix(rows)}}, ids, {},
                            routing(form), phase, options);
  }

  void dispatch(Form form) const {
    if (form == Form::packed) return exchange.dispatch(matrix(tokens), ids, matrix(rows), options);
    if (form == Form::in_halves) dispatch_half(form, Phase::send);
    dispatch_half(form, form == Form::in_halves ? Phase::receive : Phase::both);
  }

  void combine(Form form) const {
    if (form == Form::packed) {
      return exchange.combine(matrix(rows), weights.as<float>(), matrix(sums), options);
    }
    const auto half = [&](Phase phase) {
      exchange.combine_fixed(matrix(rows), routing(form), matrix(sums), phase, options);
    };
    if (form == Form::in_halves) half(Phase::send);
    half(form == Form::in_halves ? Phase::receive : Phase::both);
  }

  void forget_outputs() const {
    for (const Buffer<Word>& buffer : {rows, sums}) write(context, buffer, kUntouched);
  }
  void expect_untouched() const {
    for (const Buffer<Word>& buffer : {rows, sums}) {
      EXPECT_EQ(read(context, buffer), Words(buffer.size(), kUntouched));
    }
  }

  RankContext& context;
  Options options = context.options();
  ExpertExchange exchange{
      context.group(), {kRanks, 1, kColumns, kTokens, DataType::float32}, options};
  Buffer<Word> tokens = allocate(context, kTokens* kColumns);
  Buffer<Word> sums = allocate(context, kTokens* kColumns);
  Buffer<Word> rows = allocate(context, kSlots* kColumns);
  Buffer<Word> ids = allocate(context, kTokens);
  Buffer<Word> weights = allocate(context, kTokens);
  Buffer<Word> routes = allocate(context, kSlots);
  Buffer<Word> counts = allocate(context, 1);
};

/// The call itself, or on a GPU if asked the replay of its graph.
std::function<void()> prepare(RankContext& context, bool in_graph,
                              const std::function<void()>& call) {
  if (!in_graph) return call;
  return [&context, graph = context.capture(call)] { context.replay(graph); };
}

/// Runs `body(layer, name, prepare_call)` in a new group for each form's dispatch and combine, the
/// latter after a dispatch that succeeds; on a GPU also with the call as a graph.
template <class Body>
void for_each_call(const Member& member, Body body) {
  for (const Form form : kForms) {
    for (int variant = 0; variant < (member.device().is_cuda() ? 4 : 2); ++variant) {
      SCOPED_TRACE(::testing::Message() << "form " << static_cast<int>(form) << ", " << variant);
      RankContext context(member.join());
      Layer layer(context);
      const bool combines = variant % 2 != 0;
      member.meet();
      if (combines) layer.dispatch(form);
      layer.forget_outputs();
      body(layer, combines ? "combine" : "dispatch", [&] {
        return prepare(context, variant >= 2,
                       [&] { combines ? layer.combine(form) : layer.dispatch(form); });
      });
      member.meet();
      layer.expect_untouched();
    }
  }
}

TEST_P(ExpertFaults, AnotherCallOnOneRankRaisesOnAll) {
  start(kRanks, [](const Member& member) {
    for_each_call(member, [&](Layer& layer, const char* name, auto prepare_call) {
      const auto other = [&] { barrier(layer.context.group(), layer.options); };
      const std::function<void()> call = member.is(1) ? other : prepare_call();
      member.meet();
      EXPECT_TRUE(
          fails(layer.context, call, {.code = ErrorCode::mismatch, .mentions = {name, "barrier"}}));
    });
  });
}

TEST_P(ExpertFaults, AnAbsentRankIsNamed) {
  start(kRanks, [](const Member& member) {
    for_each_call(member, [&](Layer& layer, const char* name, auto prepare_call) {
      layer.options.timeout = std::chrono::milliseconds(20);
      const std::function<void()> call = prepare_call();
      member.meet();
      if (member.is(1)) return;
      EXPECT_TRUE(fails(layer.context, call, {ErrorCode::timeout, 1, {name}}));
    });
  });
}

TEST_P(ExpertDeaths, EndEveryCall) {
  for (const Form form : kForms) {
    for (const bool combines : {false, true}) {
      const auto body = [&](const Member& member) {
        RankContext context(member.join());
        const Layer layer(context);
        if (combines) layer.dispatch(form);
        context.synchronize();
        const auto call = prepare(context, member.device().is_cuda(),
                                  [&] { combines ? layer.combine(form) : layer.dispatch(form); });
        member.meet();
        if (member.is(1)) {
          sleep_ms(10);
          member.die();
        }
        EXPECT_TRUE(fails(context, call, {ErrorCode::peer_lost, 1}));
      };
      start(kRanks, body, with_death_of(1));
    }
  }
}

TEST_P(ExpertFaults, BadIdsAndFullExpertsRaiseOnAllAndWriteNothing) {
  start(kRanks, [](const Member& member) {
    for (const Form form : kForms) {
      for (const bool overflows : {false, true}) {
        if (overflows && form == Form::by_rank) continue;
        RankContext context(member.join());
        Layer layer(context, member.is(1) && !overflows ? Words{0, 1, 2} : Words{1, -1, 1});
        if (overflows) layer.rows = layer.rows.slice(0, 3 * kColumns);
        const auto call =
            prepare(context, member.device().is_cuda(), [&] { layer.dispatch(form); });
        const char* cause = !overflows             ? "entry 2 names expert 2"
                            : form == Form::packed ? "needs 4 rows, but has 3"
                                                   : "expert 1 gets 4 rows, but has room for 3";
        member.meet();
        EXPECT_TRUE(fails(context, call, {ErrorCode::invalid_argument, 1, {cause}}));
        member.meet();
        layer.expect_untouched();
      }
    }
  });
}

TEST_P(ExpertFaults, HalvesMustPairUp) {
  using Steps = void (*)(const Layer&);
  const std::array<std::pair<const char*, Steps>, 3> mistakes = {{
      {"send first",
       [](const Layer& layer) { layer.dispatch_half(Form::by_rank, Phase::receive); }},
      {"send first",
       [](const Layer& layer) {
         layer.dispatch_half(Form::by_rank, Phase::send);
         layer.dispatch_half(Form::by_expert, Phase::receive);
       }},
      {"receive it first",
       [](const Layer& layer) {
         layer.dispatch_half(Form::by_rank, Phase::send);
         layer.dispatch(Form::packed);
       }},
  }};
  start(kRanks, [&](const Member& member) {
    for (const auto& mistake : mistakes) {
      RankContext context(member.join());
      const Layer layer(context);
      member.meet();
      EXPECT_TRUE(fails(context, [&] { mistake.second(layer); },
                        {.code = ErrorCode::invalid_argument, .mentions = {mistake.first}}));
      member.meet();
      layer.expect_untouched();
    }
  });
}

TEST_P(ExpertFaults, RanksThatUseDifferentExchangesRaise) {
  run(kRanks, [](const Member& member, RankContext& context) {
    const std::array layers = {Layer(context), Layer(context)};
    member.meet();
    EXPECT_TRUE(fails(context, [&] { layers[member.number()].dispatch(Form::by_rank); },
                      {.code = ErrorCode::mismatch}));
  });
}

TEST_P(ExpertFaults, BadArgumentsLeaveTheExchangeWorking) {
  run(kRanks, [](const Member& member, RankContext& context) {
    const Layer layer(context);
    const ExpertPayload usual{Layer::matrix(layer.tokens), Layer::matrix(layer.rows)};
    const auto refuses = [&](const char* cause, std::vector<ExpertPayload> payloads,
                             const Routing& routing, const ConstArrayRef& weights = {}) {
      const auto call = [&] {
        layer.exchange.dispatch_fixed(payloads, layer.ids, weights, routing, Phase::both,
                                      layer.options);
      };
      EXPECT_TRUE(rejects(call, {cause}));
    };
    const Routing by_rank = layer.routing(Form::by_rank);
    const Buffer<Word> inbox = layer.exchange.buffers().payloads[0].as<Word>();
    const ExpertPayload side{{layer.weights, kTokens, 1}, {layer.sums, kSlots, 1}};
    member.meet();
    refuses("0 payloads", {}, by_rank);
    refuses("side_bytes", {usual, side}, by_rank);
    refuses("5 routes", {usual}, {.routes = layer.routes.slice(0, 5)});
    refuses("capacity is 2", {usual}, {.routes = layer.routes.slice(0, 4)});
    refuses("must have 6", {{usual.input, Layer::matrix(layer.sums)}}, by_rank);
    refuses("no room for them", {usual}, by_rank, layer.weights.as<float>());
    refuses("counts", {usual}, {ExpertLayout::by_expert, layer.routes});
    refuses("overlap", {usual}, {.routes = layer.rows.slice(0, kSlots)});
    refuses("exchange's buffers", {{usual.input, Layer::matrix(inbox)}},
            layer.routing(Form::by_expert));
    refuses("exchange's buffers",
            {{Layer::matrix(inbox.slice(0, kTokens * kColumns)), usual.output}}, by_rank);
    layer.dispatch(Form::by_rank);
    context.synchronize();
    EXPECT_EQ(read(context, layer.routes),
              member.is(0) ? (Words{0, -1, -1, 0, -1, -1}) : (Words{-1, 1, 1, -1, 1, 1}));
  });
}

}  // namespace
}  // namespace symmem::testing::experts
