#include <random>

#include "operations/all_to_all_v/reference.hpp"
#include "selftest/family.hpp"

// The all-to-alls whose shards differ in size.
namespace symmem::selftest {
namespace {

enum class SplitForm : std::uint8_t { counts, vdev, vdev_2d, vdev_2d_offset };
enum class Traffic : std::uint8_t { uneven, idle_ranks, to_one_expert, none };

struct SplitCase {
  SplitForm form;
  Placement placement;
  Traffic traffic = Traffic::uneven;
  DataType type = DataType::bfloat16;
  std::size_t columns = 24;
  /// In one split.
  std::size_t most_rows = 9;
  /// On one rank.
  std::size_t experts = 3;
  std::size_t align = 4;
  std::size_t shift = 0;
};

/// By sender, then `receiver * experts + expert`.
std::vector<std::vector<std::size_t>> draw_splits(const SplitCase& call, std::size_t ranks,
                                                  std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector splits(ranks, std::vector<std::size_t>(ranks * call.experts));
  for (std::size_t sender = 0; sender < ranks; ++sender) {
    for (std::size_t index = 0; index < ranks * call.experts; ++index) {
      bool is_empty = call.traffic == Traffic::none || (index != 0 && random() % 4 == 0);
      if (call.traffic == Traffic::idle_ranks) {
        is_empty = is_empty || sender == ranks - 1 || index < call.experts;
      } else if (call.traffic == Traffic::to_one_expert) {
        is_empty = index != ranks * call.experts - 1;
      }
      if (!is_empty) splits[sender][index] = call.most_rows - random() % (call.most_rows / 2 + 1);
    }
  }
  return splits;
}

void set_up_splits(CaseData& data, const SplitCase& call) {
  const std::size_t ranks = data.ranks();
  const std::size_t rank = data.rank();
  // Counts on the host are part of a captured call; those on the device are fresh at each replay.
  const auto splits = draw_splits(call, ranks, call.form == SplitForm::counts ? 1 : data.seed());
  const auto lay_out = [&](const std::vector<std::size_t>& sizes, SplitForm form_by_expert) {
    return call.form == form_by_expert ? SplitLayout::by_expert(sizes, ranks, call.align)
                                       : SplitLayout::by_peer(sizes);
  };
  const SplitLayout sent = lay_out(splits[rank], SplitForm::vdev_2d_offset);
  const SplitLayout received = lay_out(sizes_sent_to(splits, rank), SplitForm::vdev_2d);

  const std::size_t rows = call.experts * (ranks * call.most_rows + call.align);
  const OperandTile input = data.add_matrix("input", input_memory(call.placement), call.type, rows,
                                            call.columns, 0, call.shift);
  const OperandTile output = data.add_matrix("output", output_memory(call.placement), call.type,
                                             rows + rank, call.columns, 0, 2 * call.shift);
  input.operand->give(data.pattern(call.type, data.rank()));
  for (std::size_t sender = 0; sender < ranks; ++sender) {
    const Pattern pattern = data.pattern(call.type, static_cast<int>(sender));
    const SplitLayout theirs = lay_out(splits[sender], SplitForm::vdev_2d_offset);
    for (std::size_t expert = 0; expert < call.experts; ++expert) {
      const std::size_t from = rank * call.experts + expert;
      output.operand->expect(
          received.starts[sender * call.experts + expert] * call.columns,
          pattern.elements(theirs.starts[from] * call.columns, theirs.sizes[from] * call.columns));
    }
  }

  const std::size_t given = sent.sizes.size() * (call.form == SplitForm::vdev_2d_offset ? 2 : 1);
  Operand& in_table = data.add("input's table", Memory::ordinary, DataType::int64, given);
  Operand& out_table =
      data.add("output's table", Memory::ordinary, DataType::int64, received.table.size());
  in_table.give(0, bytes_of(sent.table).first(given * sizeof(std::int64_t)));
  if (call.form != SplitForm::counts) out_table.expect(0, bytes_of(received.table));

  data.call = [=, &group = data.group(), from = input.matrix(), to = output.matrix(),
               in = in_table.array(), out = out_table.array()](const Options& options) {
    switch (call.form) {
      case SplitForm::counts:
        return all_to_all(group, from.array, sent.sizes, to.array, received.sizes, options);
      case SplitForm::vdev: return all_to_all_vdev(group, from, to, in, out, options);
      case SplitForm::vdev_2d:
        return all_to_all_vdev_2d(group, from, to, in, out, call.align, options);
      case SplitForm::vdev_2d_offset: break;
    }
    return all_to_all_vdev_2d_offset(group, from, to, in, out, options);
  };
}

TestCase split_case(SplitCase call, Algorithm algorithm) {
  if (call.form < SplitForm::vdev_2d) call.experts = 1;
  if (call.form == SplitForm::counts) {
    call.most_rows *= call.columns;
    call.columns = 1;
  }
  constexpr std::array kForms = {"all_to_all with counts", "all_to_all_vdev", "all_to_all_vdev_2d",
                                 "all_to_all_vdev_2d_offset"};
  constexpr std::array kTraffics = {"uneven", "with idle ranks", "all to one", "all empty"};
  return {
      concat(kForms[static_cast<std::size_t>(call.form)], " of up to ", call.most_rows, " rows of ",
             call.columns, " ", to_string(call.type), " for each of ", call.experts, " experts, ",
             kTraffics[static_cast<std::size_t>(call.traffic)], ", aligned to ", call.align, ", ",
             name_of(call.placement), ", shifted by ", call.shift),
      [call](CaseData& data) { set_up_splits(data, call); }, algorithm};
}

void add_every_traffic(TestCases& cases, SplitForm form, Algorithm algorithm, Placement placement) {
  for (const Traffic traffic :
       {Traffic::none, Traffic::idle_ranks, Traffic::to_one_expert, Traffic::uneven}) {
    const std::size_t turn = cases.size();
    TestCase& test = cases.emplace_back(
        split_case({.form = form,
                    .placement = placement,
                    .traffic = traffic,
                    .type = rotate(kWidths, turn / 3),
                    .columns = rotate(std::array<std::size_t, 5>{1, 7, 64, 129, 16}, turn),
                    .most_rows = rotate(std::array<std::size_t, 3>{1, 4, 11}, turn),
                    .experts = rotate(std::array<std::size_t, 3>{1, 2, 5}, turn / 2),
                    .align = rotate(std::array<std::size_t, 3>{1, 8, 3}, turn / 5),
                    .shift = turn % 7 / 4},
                   algorithm));
    test.max_blocks = turn % 9 == 0 ? 3 : 0;
    test.has_counts = true;
    test.is_replayed = traffic == Traffic::uneven && algorithm != Algorithm::automatic;
  }
}

}  // namespace

Sections test_all_to_all_v(const Setting& setting) {
  const std::size_t ranks = setting.ranks;
  TestCases cases;
  for (const SplitForm form :
       {SplitForm::counts, SplitForm::vdev, SplitForm::vdev_2d, SplitForm::vdev_2d_offset}) {
    if (setting.is_quick) {
      const Placement placement =
          cases.size() % 2 == 0 ? Placement::symmetric : Placement::ordinary;
      cases.emplace_back(split_case({form, placement}, Algorithm::automatic)).is_replayed = true;
      cases.back().has_counts = true;
      continue;
    }
    add_every_traffic(cases, form, Algorithm::one_shot, Placement::symmetric);
    add_every_traffic(cases, form, Algorithm::staged, Placement::ordinary);
    add_every_traffic(cases, form, Algorithm::staged, Placement::symmetric_to_ordinary);
    add_every_traffic(cases, form, Algorithm::automatic, Placement::symmetric_to_ordinary);
    add_every_traffic(cases, form, Algorithm::automatic, Placement::ordinary_to_symmetric);

    // Several rounds of staging; and more splits than a block has threads.
    SplitCase large = {
        .form = form, .placement = Placement::ordinary, .columns = 515, .experts = 2};
    const std::size_t splits = ranks * (form < SplitForm::vdev_2d ? 1 : large.experts);
    large.most_rows = setting.staging * 5 / 4 / (splits * 1030) + 1;
    cases.push_back(split_case(large, Algorithm::staged));
    large.placement = Placement::symmetric;
    large.most_rows = 500 / splits + 1;
    cases.push_back(split_case(large, Algorithm::one_shot));
    cases.push_back(split_case(
        {.form = form, .placement = Placement::symmetric, .most_rows = 2, .experts = 1500 / ranks},
        form == SplitForm::vdev_2d ? Algorithm::staged : Algorithm::multicast));
  }
  return {{"variable all-to-all", cases}};
}

}  // namespace symmem::selftest
