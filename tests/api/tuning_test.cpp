// Tuning tables: how they are read and agreed on, and that they change no result.

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <set>
#include <string>
#include <vector>

#include "api/fixture.hpp"
#include "exec/tuning_table.hpp"
#include "group/tuning.hpp"
#include "support/errors.hpp"
#include "support/unique_fd.hpp"

namespace symmem::testing {
namespace {

using detail::kAlways;
using detail::Site;
using detail::Thresholds;
using detail::TuningTable;

SYMMEM_API_SUITE(Tuning, setup.backend <= Backend::cuda && !setup.is_time_sliced());
SYMMEM_API_SUITE(TuningOfProcesses, !setup.on_gpu() && setup.in_processes());

constexpr std::string_view kTableStart =
    "symmem-tuning 1\nkind ranks packet_symmetric packet_ordinary one_shot_symmetric "
    "one_shot_ordinary norm_packet norm_one_shot\n";

TuningTable table_of(std::string_view rows) {
  return TuningTable::parse(detail::concat(kTableStart, rows), "mine.txt");
}

/// Users keep such files. Never change this one: add another for a new version.
TEST(TuningTables, OfVersion1AreRead) {
  const TuningTable table = TuningTable::read(SYMMEM_TUNING_V1);
  ASSERT_EQ(table.rows().size(), 3);
  const auto row = [&](Site site, int ranks) {
    const Thresholds* found = table.find(site, ranks);
    return found != nullptr ? describe(*found) : "none";
  };
  EXPECT_EQ(row(Site::host, 2),
            describe(Thresholds{512, 16 * kKiB, 0, kAlways, 2 * kKiB, kAlways}));
  EXPECT_EQ(row(Site::shared_gpu, 4),
            "packet_symmetric 128K, packet_ordinary 256K, one_shot_symmetric 1M, "
            "one_shot_ordinary 2M, norm_packet 128K, norm_one_shot 4M");
  EXPECT_THAT(row(Site::separate_gpus, 8), ::testing::StartsWith("packet_symmetric 64K"));
  EXPECT_EQ(row(Site::separate_gpus, 4), "none");
  const detail::Geometry eight{.on_gpu = true, .world_size = 8, .most_blocks = 1, .layout = {}};
  EXPECT_EQ(describe(detail::Tuning{"", table}.thresholds_for(Site::pcie, eight)),
            row(Site::separate_gpus, 8));
}

TEST(TuningTables, AreReadAsPeopleEditThem) {
  const std::string text = detail::concat("\xEF\xBB\xBF# Mine\r\n\r\n", kTableStart,
                                          " HOST\t3  1kib 1.5K 100B Always 0 2MB # Why\r");
  const TuningTable table = TuningTable::parse(text, "");
  ASSERT_NE(table.find(Site::host, 3), nullptr);
  EXPECT_EQ(*table.find(Site::host, 3), (Thresholds{1024, 1536, 100, kAlways, 0, 2 * kMiB}));
}

TEST(TuningTables, KeepOtherLinesWhenARowChanges) {
  const TuningTable table = table_of("host 2 1 1 1 1 1 1\n# Mine\nhost 4 1k 1 1 1 1 1 # Too\n");
  EXPECT_THAT(table.text_with(Site::host, 2, {7, kKiB, kMiB, kAlways, 0, 1025}),
              ::testing::ContainsRegex("norm_one_shot\nhost +2 +7 +1K +1M +always +0 +1025\n"
                                       "# Mine\nhost 4 1k 1 1 1 1 1 # Too\n$"));
  EXPECT_EQ(TuningTable::parse(table.text_with(Site::shared_gpu, 2, {}), "").rows().size(), 3);
}

TEST(TuningTables, NameTheLineAndItsFault) {
  const std::vector<std::array<std::string, 2>> bad_rows = {
      {"gpu 2 1 1 1 1 1 1", "line 3: 'gpu' is not a kind"},
      {"host 73 1 1 1 1 1 1", "line 3, ranks: '73' is out of range"},
      {"host 2 1 1 1 1 1", "line 3: the row has 7 values"},
      {"host 2 16 K 1 1 1 1 1", "none within"},
      {"host 2 1 1,024 1 1 1 1", "line 3, packet_ordinary: '1,024' has a comma"},
      {"host 2 1 1 1 1 1 -1", "norm_one_shot: '-1' is negative"},
      {"host 2 1 1 1 1 1 1\n\nhost 2 1 1 1 1 1 1", "line 5: a second row for host with 2 ranks"}};
  for (const auto& bad : bad_rows) {
    EXPECT_TRUE(rejects([&] { table_of(bad[0]); }, {"mine.txt, ", bad[1]}));
  }
  const std::vector<std::array<std::string, 2>> bad_texts = {
      {"", "holds no table"},
      {"{\"host\": 2}", "starts with 'symmem-tuning 1'"},
      {"symmem-tuning 1", "ends before its heading"},
      {"symmem-tuning 1\nranks kind", "line 2: the heading must be"},
      {"symmem-tuning 2\nanything", "upgrade symmem"}};
  for (const auto& bad : bad_texts) {
    EXPECT_TRUE(rejects([&] { TuningTable::parse(bad[0], ""); }, {bad[1]}));
  }
  EXPECT_TRUE(rejects([] { TuningTable::read("/"); }, {"'/'", "not a regular file"}));
}

/// Collective. Forms a group while SYMMEM_TUNING names a file that gives these values to 2 and 3
/// ranks anywhere. Afterwards the file is gone, but the variable is still set.
Group join_tuned(const Member& member, bool sets_variable, const std::string& values) {
  const detail::UniqueFd file(::memfd_create("tuning", 0));
  std::string text(kTableStart);
  for (const char* kind : {"host", "shared_gpu", "separate_gpus"}) {
    for (const int ranks : {2, 3}) text += detail::concat(kind, ' ', ranks, ' ', values, '\n');
  }
  EXPECT_EQ(::write(file.get(), text.data(), text.size()), std::ssize(text));
  member.meet();
  if (sets_variable) {
    ::setenv("SYMMEM_TUNING", detail::concat("/proc/self/fd/", file.get()).c_str(), 1);
  }
  member.meet();
  return member.join();
}

/// Makes each kind of call that thresholds steer, and checks the sums against the reference.
class SteeredCalls {
 public:
  SteeredCalls(RankContext& context, std::size_t count)
      : context_(context),
        inputs_{.type = kType, .count = count},
        symmetric_(context.group().allocate<std::byte>(2 * bytes(), context.stream())),
        ordinary_(context.allocate(3 * bytes()).data()) {
    context.group().rendezvous(symmetric_, context.options());
    const std::vector<std::byte> input = selftest::generate(inputs_, context.group().rank());
    context.upload(symmetric_.data(), input);
    context.upload(ordinary_, input);
    context.meet_on_host();
  }

  /// Appends the algorithms that ran, and returns the outputs of the norms.
  std::vector<std::byte> make(std::vector<Algorithm>& used) const {
    const Group& group = context_.group();
    const Options options = context_.options();
    const std::vector<std::byte> sums =
        selftest::expected_reduction(inputs_, group.hosts(), ReduceOp::sum);
    const auto expect_sums = [&](ArrayRef output) {
      context_.synchronize();
      EXPECT_TRUE(context_.download(output.data, bytes()) == sums) << to_string(used.back());
      context_.fill(output.data, bytes(), std::byte{0xA5});
    };
    const ArrayRef output = array(ordinary_, 1);
    const ArrayRef spare = array(ordinary_, 2);
    std::vector<std::byte> norms;
    for (const ArrayRef input : {array(symmetric_.data(), 0), array(ordinary_, 0)}) {
      for (const ArrayRef to : {array(symmetric_.data(), 1), output}) {
        used.push_back(all_reduce(group, input, to, ReduceOp::sum, options));
        expect_sums(to);
      }
      const ArrayRef slice(spare.data, inputs_.count / group.size(), kType);
      used.push_back(reduce_scatter(group, input, slice, ReduceOp::sum, options));
      all_gather(group, slice, output, options);
      expect_sums(output);
      used.push_back(all_reduce_rms_norm(
          group, input, spare, {.weight = {ordinary_, kColumns, kType}, .residual_output = output},
          options));
      expect_sums(output);
      const std::vector<std::byte> norm = context_.download(spare.data, bytes());
      norms.insert(norms.end(), norm.begin(), norm.end());
    }
    return norms;
  }

  static constexpr std::size_t kColumns = 3 * 1367;

 private:
  /// Its sums and squares show any change of order in their last bits.
  static constexpr DataType kType = DataType::float32;

  [[nodiscard]] std::size_t bytes() const { return inputs_.count * size_of(kType); }
  [[nodiscard]] ArrayRef array(std::byte* memory, int index) const {
    return {memory + index * bytes(), inputs_.count, kType};
  }

  RankContext& context_;
  selftest::Inputs inputs_;
  Buffer<std::byte> symmetric_;
  std::byte* ordinary_;
};

TEST_P(Tuning, ChangesTheAlgorithmsButNoBit) {
  using enum Algorithm;
  using Algorithms = std::vector<Algorithm>;
  const Algorithms packets(8, packet);
  const Algorithms direct = {one_shot, one_shot, one_shot, one_shot,
                             staged,   staged,   staged,   staged};
  const Algorithms sliced = {two_shot, staged, one_shot, two_shot, staged, staged, staged, staged};
  struct Extreme {
    std::string values;
    /// For a size that the mailbox holds, and for one that it does not.
    std::array<Algorithms, 2> algorithms;
  };
  const std::array<Extreme, 3> extremes = {{
      {"0 0 0 0 0 0", {sliced, sliced}},
      {"0 0 always always 0 always", {direct, direct}},
      {"always always always always always always", {packets, direct}},
  }};
  const bool in_processes = GetParam().in_processes();
  const std::array<std::size_t, 2> rows = {3, GetParam().on_gpu() ? 99U : 5U};
  const auto body = [&](const Member& member) {
    std::array<std::set<std::vector<std::byte>>, 2> norms;
    for (const Extreme& extreme : extremes) {
      SCOPED_TRACE(extreme.values);
      RankContext context(join_tuned(member, in_processes || member.is(0), extreme.values));
      for (std::size_t size = 0; size < rows.size(); ++size) {
        Algorithms used;
        norms[size].insert(SteeredCalls(context, rows[size] * SteeredCalls::kColumns).make(used));
        EXPECT_EQ(used, extreme.algorithms[size]) << rows[size] << " rows";
        member.meet();
      }
    }
    for (const auto& distinct : norms) EXPECT_EQ(distinct.size(), 1);
  };
  start(3, body, kUnhurried);
}

Algorithm choice_for_a_few_words(const Group& group) {
  std::array<Word, 4> words{};
  return all_reduce(group, words, words);
}

TEST_P(TuningOfProcesses, OutlivesItsFileInSubgroupsAndAfterShrinking) {
  start(4, [](const Member& member) {
    const Group group = join_tuned(member, true, "0 0 0 0 0 0");
    EXPECT_EQ(choice_for_a_few_words(group), Algorithm::packet) << "4 ranks have no row";
    if (member.number() < 2) {
      EXPECT_EQ(choice_for_a_few_words(group.subgroup(std::array{0, 1})), Algorithm::staged);
    }
    member.meet();
    if (member.is(3)) return group.close();
    EXPECT_EQ(choice_for_a_few_words(group.shrink()), Algorithm::staged);
  });
}

TEST_P(TuningOfProcesses, FailsOnAllRanksUnlessTheyHaveOneTable) {
  start(2, [](const Member& member) {
    const auto differs = [](const char* cause) {
      return ExpectedError{ErrorCode::mismatch, 1, {"tuning table", cause, "SYMMEM_TUNING"}};
    };
    EXPECT_TRUE(raises([&] { join_tuned(member, member.is(0), "0 0 0 0 0 0"); },
                       differs("rank 1 has no rows")));
    EXPECT_TRUE(
        raises([&] { join_tuned(member, true, member.is(0) ? "0 0 0 0 0 0" : "0 0 0 0 0 1"); },
               differs("rank 1 has 6 rows with checksum")));
    ::setenv("SYMMEM_TUNING", member.is(0) ? SYMMEM_TUNING_V1 : "/no/such/table", 1);
    EXPECT_TRUE(raises([&] { member.join(); },
                       {ErrorCode::invalid_argument,
                        {},
                        {"SYMMEM_TUNING", "'/no/such/table': No such file", "symmem tune"}}));
    expect_working(
        join_tuned(member, true, member.is(0) ? "1K 0 0 0 0 0" : "1024 0 0 0 0 0 # Same"));
  });
}

}  // namespace
}  // namespace symmem::testing
