#include "api/fixture.hpp"
#include "harness/system.hpp"

// Sums of floats, which a GPU sends as marked packets: in one shot, in two, and with the norm.
namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Packets, !setup.is_time_sliced() && !setup.has_vendor());
SYMMEM_API_SUITE(PacketDeaths, setup.in_processes() && !setup.has_vendor());

constexpr int kRanks = 4;
constexpr std::size_t kHidden = 8192;
constexpr std::size_t kMostRows = 32;

/// On rank 0, each of 65,536 patterns fills a word, so that the marker is among them. A wider type
/// repeats the pattern. The other ranks have them in other orders.
std::vector<std::byte> every_pattern(int rank) {
  std::vector<std::uint16_t> halves(4 << 16);
  for (std::size_t index = 0; index < halves.size(); ++index) {
    halves[index] =
        static_cast<std::uint16_t>(rank == 0 ? index / 4 : index * (2 * rank - 1) + rank);
  }
  const auto bytes = std::as_bytes(std::span(halves));
  return {bytes.begin(), bytes.end()};
}

TEST_P(Packets, EveryBitPatternGivesTheReferenceSum) {
  run(kRanks, [](const Member& member, RankContext& context) {
    std::vector<std::vector<std::byte>> inputs(kRanks);
    // The last rank's turn at the marker shows that it survives as a sum's first term and as its
    // last.
    for (int rank = 0; rank < kRanks; ++rank) inputs[rank] = every_pattern(rank % (kRanks - 1));
    const std::size_t bytes = inputs[0].size();
    std::byte* data = context.allocate(bytes).data();
    member.meet();
    for (const DataType type : {DataType::bfloat16, DataType::float16, DataType::float32,
                                DataType::float64, DataType::float8_e4m3, DataType::float8_e5m2}) {
      const auto expected = selftest::reduce(inputs, type, ReduceOp::sum, context.group().hosts());
      for (const std::size_t piece : {32 * kKiB, bytes}) {
        context.upload(data, inputs[member.number()]);
        for (std::size_t at = 0; at < bytes; at += piece) {
          const ArrayRef part(data + at, piece / size_of(type), type);
          all_reduce(context.group(), part, part, ReduceOp::sum, context.options());
        }
        context.synchronize();
        EXPECT_EQ(selftest::compare(context.download(data, bytes), expected, size_of(type)), "")
            << to_string(type) << " in pieces of " << piece;
      }
    }
  });
}

/// A call on rows of bfloat16, in place.
struct Path {
  bool has_norm;
  std::size_t rows;
  bool is_replayed;
};

void PrintTo(const Path& path, std::ostream* out) {
  *out << (path.has_norm ? "the norm of " : "the sum of ") << path.rows << " rows"
       << (path.is_replayed ? ", replayed" : "");
}

std::vector<Path> paths(bool has_graphs) {
  std::vector<Path> all;
  for (const bool has_norm : {false, true}) {
    for (const std::size_t rows : {std::size_t{1}, kMostRows}) {
      all.push_back({has_norm, rows, false});
      if (has_graphs) all.push_back({has_norm, rows, true});
    }
  }
  return all;
}

class PathCall {
 public:
  PathCall(RankContext& context, const Path& path, Options options) : context_(context) {
    constexpr std::size_t kBytes = (kMostRows + 2) * kHidden * sizeof(BFloat16);
    memory_ = context.allocate(kBytes);
    context.fill(memory_.data(), kBytes, kFiller);
    call_ = [=, &group = context.group(), data = memory_.data()] {
      const ConstArrayRef weight(data, kHidden, DataType::bfloat16);
      const ArrayRef rows(data + kHidden * sizeof(BFloat16), path.rows * kHidden,
                          DataType::bfloat16);
      if (path.has_norm) {
        all_reduce_rms_norm(group, rows, rows, {.weight = weight}, options);
      } else {
        all_reduce(group, rows, rows, ReduceOp::sum, options);
      }
    };
    if (path.is_replayed)
      call_ = [&context, graph = context.capture(call_)] { context.replay(graph); };
  }

  void operator()() const { call_(); }

  [[nodiscard]] bool has_written() const {
    return context_.download(memory_.data(), memory_.size()) !=
           std::vector(memory_.size(), kFiller);
  }

 private:
  static constexpr std::byte kFiller{0x3D};

  const RankContext& context_;
  std::span<std::byte> memory_;
  std::function<void()> call_;
};

TEST_P(Packets, AMismatchOrAnAbsentRankMakesAllRaiseAndWriteNothing) {
  start(kRanks, [](const Member& member) {
    for (Path path : paths(GetParam().on_gpu())) {
      for (const ErrorCode code : {ErrorCode::mismatch, ErrorCode::timeout}) {
        SCOPED_TRACE(::testing::PrintToString(path));
        const bool is_absent = code == ErrorCode::timeout;
        in_new_group(member, [&](const Member&, RankContext& context) {
          Path own = path;
          if (member.is(1)) ++own.rows;
          const PathCall call(context, own, is_absent ? briefly(context) : context.options());
          member.meet();
          if (!is_absent) {
            EXPECT_TRUE(fails(context, call, {.code = code}));
          } else if (!member.is(1)) {
            EXPECT_TRUE(fails(context, call, {code, 1}));
          }
          member.meet();
          EXPECT_FALSE(call.has_written());
        });
      }
    }
  });
}

TEST_P(PacketDeaths, EndEveryPath) {
  for (const Path& path : paths(GetParam().on_gpu())) {
    // A death costs seconds where processes share a GPU, so each path dies in one way only.
    if (GetParam().on_gpu() && path.is_replayed != (path.has_norm == (path.rows == 1))) continue;
    SCOPED_TRACE(::testing::PrintToString(path));
    const auto body = [&](const Member& member, RankContext& context) {
      const PathCall call(context, path, context.options());
      member.meet();
      call();
      context.synchronize();
      member.meet();
      if (member.is(1)) {
        sleep_ms(50);
        member.die();
      }
      EXPECT_TRUE(fails(context, call, {ErrorCode::peer_lost, 1}));
      EXPECT_TRUE(member.follows_death_promptly());
    };
    run(kRanks, body, with_death_of(1));
  }
}

}  // namespace
}  // namespace symmem::testing
