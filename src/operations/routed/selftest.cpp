#include "operations/routed/selftest.hpp"

#include <algorithm>

// Exhaustive in operation, algorithm and placement; types, operators, roots and alignments rotate.
namespace symmem::selftest {
namespace {

constexpr std::array kRoutedAlgorithms = {
    Algorithm::copy_engine, Algorithm::multicast, Algorithm::packet,   Algorithm::one_shot,
    Algorithm::two_shot,    Algorithm::staged,    Algorithm::automatic};

class RoutedCases {
 public:
  explicit RoutedCases(const Setting& setting) : setting_(setting), ranks_(setting.ranks) {
    for (const RoutedOperation& operation : routed_operations()) {
      for (const Algorithm algorithm : kRoutedAlgorithms) {
        std::vector<RoutedCase> ways;
        for (const Placement placement : kPlacements) {
          if (accepts(operation, algorithm, placement)) {
            ways.push_back({&operation, algorithm, placement});
          }
        }
        if (ways.empty()) continue;
        setting.is_quick ? add_quick(ways) : add_full(ways);
      }
    }
    add_every_type();
  }

  [[nodiscard]] const TestCases& cases() const noexcept { return cases_; }

 private:
  /// Each type is moved, and reduced in the ways that all_reduce does not take.
  void add_every_type() {
    for (const DataType type : kDataTypes) {
      for (const RoutedOperation& operation : routed_operations()) {
        const std::string_view name = operation.name;
        if (name != "all_gather" && name != "reduce_scatter") continue;
        const bool is_staged = operation.reduces || cases_.size() % 4 < 2;
        add({.operation = &operation,
             .algorithm = is_staged ? Algorithm::staged : Algorithm::automatic,
             .type = type,
             .columns = 37,
             .shift = 1});
        if (!operation.reduces) continue;
        add_of_type({&operation, Algorithm::one_shot, Placement::symmetric}, type, 1040);
      }
    }
  }

  /// Arrays by each algorithm, and matrices by one.
  void add_quick(const std::vector<RoutedCase>& ways) {
    const RoutedOperation& operation = *ways.front().operation;
    const Algorithm algorithm = ways.front().algorithm;
    if (algorithm == Algorithm::multicast) {
      for (const DataType type : {DataType::float32, DataType::float16, DataType::bfloat16}) {
        if (operation.has_multicast_form) add_of_type(ways.front(), type, 4096);
      }
      return;
    }
    const bool is_odd = (&operation - routed_operations().data()) % 2 == 1;
    if (algorithm == Algorithm::automatic ||
        (!operation.is_flat && is_odd == (algorithm == Algorithm::staged))) {
      return;
    }
    add(varied(rotate(ways, cases_.size()), kPacketBytes / 2 / ranks_));
    cases_.back().is_replayed = &operation != last_replayed_;
    last_replayed_ = &operation;
  }

  void add_full(const std::vector<RoutedCase>& ways) {
    const RoutedOperation& operation = *ways.front().operation;
    const Algorithm algorithm = ways.front().algorithm;
    if (algorithm == Algorithm::multicast) {
      add(varied(ways.front(), 100));
      if (!operation.has_multicast_form) return;
      for (const RoutedCase& way : ways) {
        for (const DataType type : {DataType::float32, DataType::float16, DataType::bfloat16}) {
          add_of_type(way, type, rotate(std::array{16, 4112, 48'016, 1040}, cases_.size()));
        }
      }
      cases_[cases_.size() - 3 * ways.size()].is_replayed = true;
      return;
    }
    for (const RoutedCase& way : ways) {
      add(varied(way, rotate(std::array{1, 8, 24, 56, 130}, cases_.size())));
      add(varied(way, rotate(std::array{257, 512, 800}, cases_.size()) * 72 / (ranks_ + 8)));
    }
    cases_.back().is_replayed = true;
    add(varied(rotate(ways, cases_.size()), 0));

    // Many thread blocks, and then few.
    const std::size_t total = algorithm == Algorithm::packet ? kPacketBytes : 400'000;
    for (const int max_blocks : {0, 3}) {
      RoutedCase call = varied(rotate(ways, cases_.size()), total / ranks_);
      call.max_blocks = max_blocks;
      add(call);
    }
    if (algorithm == Algorithm::staged || algorithm == Algorithm::copy_engine) {
      add_several_rounds(rotate(ways, cases_.size()));
    }
  }

  void add_several_rounds(const RoutedCase& way) {
    const RoutedOperation& operation = *way.operation;
    const std::size_t bytes = setting_.staging * 11 / 10 / (operation.input_axis ? ranks_ : 1);
    // With many ranks, a gather of that much would not fit; broadcast has the same rounds.
    if (operation.output_axis && bytes * ranks_ > setting_.capacity * 3 / 5) return;
    add(varied(way, bytes));
  }

  void add_of_type(RoutedCase call, DataType type, std::size_t bytes) {
    call.type = type;
    call.columns = bytes / size_of(type);
    call.root = cases_.size() % ranks_;
    add(call);
  }

  /// With shards of at most about `bytes`, but not empty unless that is 0.
  [[nodiscard]] RoutedCase varied(RoutedCase call, std::size_t bytes) const {
    // Not the index itself, which would move in step with the placements.
    const std::size_t turn = cases_.size() * 2654435761U >> 8;
    call.type = rotate(kDataTypes, turn);
    call.op = rotate(kReduceOps, turn / 8);
    if (turn / 64 % 2 == 0 || !has_operator(call.type, call.op)) call.op = ReduceOp::sum;
    call.root = turn / 128 % ranks_;
    call.shift = turn % 3 / 2;
    const std::size_t count = bytes == 0 ? 0 : std::max<std::size_t>(bytes / size_of(call.type), 1);
    if (!call.operation->is_flat) {
      call.rows = std::clamp<std::size_t>(count, 1, rotate(std::array{1, 2, 3, 7, 37}, turn));
      call.padding = rotate(std::array{0, 1, 16, 0, 5, 16, 3}, turn);
    }
    call.columns = count / call.rows;
    return call;
  }

  void add(const RoutedCase& call) { cases_.push_back(case_of(call)); }

  const Setting& setting_;
  std::size_t ranks_;
  const RoutedOperation* last_replayed_ = nullptr;
  TestCases cases_;
};

}  // namespace

Sections test_routed(const Setting& setting) {
  return {
      {"collectives", RoutedCases(setting).cases()}, tile_cases(setting), uneven_cases(setting)};
}

}  // namespace symmem::selftest
