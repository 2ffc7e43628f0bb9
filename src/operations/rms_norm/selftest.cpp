#include <algorithm>
#include <cmath>
#include <functional>

#include "selftest/family.hpp"

namespace symmem::selftest {
namespace {

/// What the output and the residual output overwrite.
enum class Aliasing : std::uint8_t { nothing, input_and_residual, residual_and_input };
/// The last three have their scales chosen.
enum class Fp8 : std::uint8_t { none, also, only, per_row, groups_by_row, groups_by_column };
constexpr std::size_t kGroup = 128;

struct NormCase {
  DataType type = DataType::bfloat16;
  std::size_t rows = 3;
  std::size_t columns = 1024;
  Memory memory = Memory::symmetric;
  Aliasing aliasing = Aliasing::nothing;
  Fp8 fp8 = Fp8::none;
  bool has_residual = true;
  bool has_float_weight = false;
  bool has_outliers = false;
  float weight_offset = 0;
  std::size_t shift = 0;

  [[nodiscard]] bool has_groups() const {
    return fp8 == Fp8::groups_by_row || fp8 == Fp8::groups_by_column;
  }
  /// How many values share a chosen scale; 0 if none is chosen.
  [[nodiscard]] std::size_t per_scale() const {
    return has_groups() ? kGroup : fp8 == Fp8::per_row ? columns : 0;
  }
};

constexpr float kEpsilon = 1e-5F;
/// Small enough that some results saturate.
constexpr float kFp8Scale = 0.03F;

/// The most that rounding to a type changes a value: relative to it, and among the subnormals.
struct Precision {
  double relative;
  double absolute;
};

Precision precision_of(DataType type) {
  if (type == DataType::float16) return {0x1p-11, 0x1p-25};
  return {type == DataType::bfloat16 ? 0x1p-8 : 0x1p-24, 0};
}

/// The result in float64, and how far float32 arithmetic may stray from it.
struct NormReference {
  std::vector<double> values;
  std::vector<double> errors;

  [[nodiscard]] Verdict compare_with(const std::vector<float>& actual, Precision precision,
                                     const std::function<double(std::size_t)>& scale_of,
                                     double largest) const {
    for (std::size_t index = 0; index < values.size(); ++index) {
      const double scale = scale_of(index);
      const double expected = std::clamp(values[index] / scale, -largest, largest);
      const double error = errors[index] / scale;
      const double tolerance =
          error + (std::abs(expected) + error) * precision.relative + precision.absolute;
      if (std::abs(actual[index] - expected) <= tolerance) continue;
      return concat("element ", index, " is ", actual[index], ", not ", expected);
    }
    return {};
  }

  /// Of the scale that is chosen for `count` values from `first`.
  [[nodiscard]] Verdict compare_scale(double scale, std::size_t first, std::size_t count) const {
    double least = 0;
    double most = 0;
    for (std::size_t index = first; index < first + count; ++index) {
      least = std::max(least, std::abs(values[index]) - errors[index]);
      most = std::max(most, std::abs(values[index]) + errors[index]);
    }
    // A scale has a floor, which lies below the last term.
    if (scale * 448 >= least * (1 - 0x1p-22) &&
        scale * 448 <= std::max(most * (1 + 0x1p-22), 0x1p-8)) {
      return {};
    }
    return concat("that of element ", first, " is ", scale, ", not ", most / 448);
  }
};

/// After the call, it norms the last row alone by another algorithm and gathers all ranks' results,
/// which must have the same bits.
class NormModel {
 public:
  NormModel(CaseData& data, const NormCase& call)
      : data_(data), call_(call), count_(call.rows * call.columns) {
    // The residual comes last, as if from a host of its own.
    std::vector<int> hosts(data.group().hosts().begin(), data.group().hosts().end());
    if (call.has_residual) hosts.push_back(std::ranges::max(hosts) + 1);
    std::vector<std::vector<std::byte>> wide_terms;
    for (int source = 0; source < std::ssize(hosts); ++source) {
      const std::vector<float> terms = to_floats(term(source).period, call.type);
      for (std::size_t index = 0; index < data_.period; ++index) {
        sums_[index] += terms[index];
        magnitudes_[index] += std::abs(terms[index]);
      }
      wide_terms.push_back(from_floats(terms, DataType::float32));
    }
    float_sums_ =
        to_floats(reduce(wide_terms, DataType::float32, ReduceOp::sum, hosts), DataType::float32);
  }

  void set_up(Algorithm other_algorithm) const {
    const std::size_t columns = call_.columns;
    const std::size_t last_row = count_ == 0 ? 0 : count_ - columns;
    const auto add = [&](const char* name, std::size_t count) -> Operand& {
      return data_.add(name, Memory::ordinary, call_.type, count, call_.shift);
    };
    Operand& input = data_.add("input", call_.memory, call_.type, count_, call_.shift);
    Operand& residual = add("residual", count_);
    Operand& lone_input = add("lone row", columns);
    Operand& lone_residual = add("lone residual", columns);
    Operand& gathered = add("all ranks' lone rows", columns * data_.ranks());
    input.give(term(data_.rank()));
    residual.give(term(data_.ranks()));
    lone_input.give(0, term(data_.rank()).elements(last_row, columns));
    lone_residual.give(0, term(data_.ranks()).elements(last_row, columns));

    const bool is_apart = call_.aliasing == Aliasing::nothing;
    const bool is_swapped = call_.aliasing == Aliasing::residual_and_input;
    Operand& output = is_apart ? add("output", count_) : is_swapped ? residual : input;
    Operand& sums = is_apart ? add("residual output", count_) : is_swapped ? input : residual;
    Operand& fp8 = data_.add("fp8 output", Memory::ordinary, DataType::uint8, count_, call_.shift);
    output.is_judged = call_.fp8 != Fp8::only;
    fp8.is_judged = call_.fp8 != Fp8::none;
    gathered.is_judged = true;

    const DataType weight_type = call_.has_float_weight ? DataType::float32 : call_.type;
    Operand& weight = data_.add("weight", Memory::ordinary, weight_type, columns, call_.shift);
    Operand& scale = data_.add("scale", Memory::ordinary, DataType::float32, 1);
    weight.give(data_.pattern(weight_type, data_.ranks() + 1));
    scale.give(0, bytes_of(std::vector{kFp8Scale}));

    RmsNorm lone = {
        .weight = weight.array(), .epsilon = kEpsilon, .weight_offset = call_.weight_offset};
    RmsNorm norm = lone;
    if (call_.has_residual) {
      lone.residual = lone_residual.array();
      norm.residual = residual.array();
      norm.residual_output = sums.array();
      sums.expect(Pattern{from_floats(float_sums_, call_.type), call_.type});
    }
    if (fp8.is_judged) norm.fp8_output = fp8.array();
    if (call_.fp8 == Fp8::also) norm.scale = scale.array();
    Operand& scales = data_.add("scale output", Memory::ordinary, DataType::float32,
                                call_.per_scale() == 0 ? 0 : count_ / call_.per_scale());
    scales.is_judged = true;
    norm.scale_output = scales.array();
    if (call_.fp8 == Fp8::groups_by_row) norm.scale_layout = ScaleLayout::groups_by_row;
    if (call_.fp8 == Fp8::groups_by_column) norm.scale_layout = ScaleLayout::groups_by_column;

    data_.call = [=, &group = data_.group(), &input, &output, &lone_input,
                  &gathered](const Options& options) {
      const Algorithm used = all_reduce_rms_norm(
          group, input.array(), output.is_judged ? output.array() : ArrayRef(), norm, options);
      const ArrayRef own = gathered.array(group.rank() * columns, columns);
      all_reduce_rms_norm(group, lone_input.array(), own, lone,
                          {.stream = options.stream, .algorithm = other_algorithm});
      all_gather(group, own, gathered.array(), {.stream = options.stream});
      return used;
    };
    data_.judge = [reference = compute(to_floats(weight.before, weight_type)), call = call_,
                   &output, &fp8, &scales, &gathered] {
      const Verdict wrong = fp8.is_judged ? judge_fp8(reference, call, fp8, scales) : "";
      return wrong.empty() ? judge(reference, call, output, gathered) : wrong;
    };
  }

 private:
  /// A rank's input; after the last rank's, the residual.
  [[nodiscard]] Pattern term(int source) const {
    std::vector<float> values = to_floats(data_.pattern(call_.type, source).period, call_.type);
    if (call_.has_outliers) values[5] = values[700] = 30'000;
    return {from_floats(values, call_.type), call_.type};
  }

  [[nodiscard]] NormReference compute(const std::vector<float>& weights) const {
    const double per_sum = 0x1p-23 * (data_.ranks() + 1);
    const double per_mean = 0x1p-24 * (static_cast<double>(call_.columns) / 8 + 16);
    NormReference reference;
    for (std::size_t first = 0; first < count_; first += call_.columns) {
      double squares = 0;
      for (std::size_t column = 0; column < call_.columns; ++column) {
        const double sum = sums_[(first + column) % data_.period];
        squares += sum * sum;
      }
      const double factor = 1 / std::sqrt(squares / static_cast<double>(call_.columns) + kEpsilon);
      for (std::size_t column = 0; column < call_.columns; ++column) {
        const std::size_t at = (first + column) % data_.period;
        const double gain = factor * (double{weights[column]} + call_.weight_offset);
        reference.values.push_back(sums_[at] * gain);
        reference.errors.push_back(std::abs(gain) * magnitudes_[at] * (per_sum + per_mean));
      }
    }
    return reference;
  }

  static Verdict judge_fp8(const NormReference& reference, const NormCase& call, const Operand& fp8,
                           const Operand& scale_output) {
    const std::vector<float> scales = to_floats(scale_output.after, DataType::float32);
    const auto scale_of = [&](std::size_t index) -> double {
      if (call.per_scale() == 0) return call.fp8 == Fp8::also ? kFp8Scale : 1;
      if (call.fp8 != Fp8::groups_by_column) return scales[index / call.per_scale()];
      return scales[index % call.columns / kGroup * call.rows + index / call.columns];
    };
    for (std::size_t first = 0; first < scales.size() * call.per_scale();
         first += call.per_scale()) {
      const Verdict wrong = reference.compare_scale(scale_of(first), first, call.per_scale());
      if (!wrong.empty()) return "scales: " + wrong;
    }
    const Verdict wrong = reference.compare_with(to_floats(fp8.after, DataType::float8_e4m3),
                                                 {0x1p-4, 0x1p-10}, scale_of, 448);
    return wrong.empty() ? wrong : "fp8 output: " + wrong;
  }

  static Verdict judge(const NormReference& reference, const NormCase& call, const Operand& output,
                       const Operand& gathered) {
    if (!output.is_judged || call.rows == 0) return {};
    Verdict wrong = reference.compare_with(
        to_floats(output.after, call.type), precision_of(call.type),
        [](std::size_t) { return 1.0; }, INFINITY);
    if (!wrong.empty()) return "output: " + wrong;
    const std::size_t bytes = call.columns * size_of(call.type);
    for (std::size_t at = 0; at < gathered.after.size(); at += bytes) {
      wrong = compare(std::span(gathered.after).subspan(at, bytes),
                      std::span(output.after).last(bytes), size_of(call.type));
      if (!wrong.empty()) return concat("rank ", at / bytes, "'s last row alone: ", wrong);
    }
    return {};
  }

  CaseData& data_;
  const NormCase& call_;
  std::size_t count_;
  std::vector<double> sums_ = std::vector<double>(data_.period);
  std::vector<double> magnitudes_ = sums_;
  std::vector<float> float_sums_;
};

bool fits_packets(const NormCase& call, std::size_t rows) {
  return rows * detail::round_up(call.columns, 8) * size_of(call.type) <= kPacketBytes;
}

/// The variants follow from `turn`.
TestCase norm_case(Algorithm algorithm, std::size_t rows, std::size_t columns, std::size_t turn) {
  const bool reads_in_place = algorithm == Algorithm::one_shot || algorithm == Algorithm::two_shot;
  const std::size_t bits = (turn + 1) * 2654435761U >> 9;
  NormCase call = {
      .type = rotate(std::array{DataType::bfloat16, DataType::float16, DataType::float32}, turn),
      .rows = rows,
      .columns = columns,
      .memory = reads_in_place || (bits & 1) != 0 ? Memory::symmetric : Memory::ordinary,
      .aliasing = static_cast<Aliasing>(turn / 3 % 3),
      .fp8 = rotate(std::array{Fp8::also, Fp8::none, Fp8::per_row, Fp8::only, Fp8::none,
                               Fp8::groups_by_row, Fp8::groups_by_column},
                    turn),
      .has_residual = (bits & 6) != 0,
      .has_float_weight = (bits & 8) != 0,
      .has_outliers = (bits & 48) == 0,
      .weight_offset = (bits & 64) != 0 ? 1.0F : 0.0F,
      .shift = turn % 11 / 8};
  if (call.has_groups() && columns % kGroup != 0) call.fp8 = Fp8::none;
  if (algorithm == Algorithm::packet && !fits_packets(call, rows)) call.type = DataType::bfloat16;
  while (algorithm == Algorithm::packet && !fits_packets(call, call.rows)) --call.rows;
  const Algorithm other = algorithm != Algorithm::packet && fits_packets(call, 1)
                              ? Algorithm::packet
                              : Algorithm::staged;
  return {concat("all_reduce_rms_norm of ", call.rows, " by ", columns, " ", to_string(call.type),
                 ", variant ", turn),
          [call, other](CaseData& data) { NormModel(data, call).set_up(other); }, algorithm};
}

}  // namespace

Sections test_rms_norm(const Setting& setting) {
  TestCases cases;
  for (const Algorithm algorithm : kForcedAlgorithms) {
    // Three turns in a row have the three types.
    for (const bool is_replayed : {true, false, false}) {
      cases.emplace_back(norm_case(algorithm, 3, 1030, 4 * cases.size())).is_replayed = is_replayed;
    }
  }
  // Whole, aligned rows have code of their own on a GPU, and so have those of a two-shot of
  // packets.
  for (const std::size_t turn : {0, 2, 5, 6, 13, 16}) {
    const std::size_t rows = turn % 2 == 0 ? 2 : 21;
    cases.push_back(norm_case(turn < 6 ? Algorithm::automatic : rotate(kForcedAlgorithms, turn / 2),
                              rows, 7168, turn));
  }
  if (setting.is_quick) return {{"fused norm", cases}};

  constexpr std::array<std::array<std::size_t, 2>, 15> kShapes = {{{0, 64},
                                                                   {17, 8192},
                                                                   {40, 4224},
                                                                   {1, 1},
                                                                   {5, 7},
                                                                   {2, 8},
                                                                   {9, 63},
                                                                   {300, 72},
                                                                   {4, 1001},
                                                                   {2, 4096},
                                                                   {1, 7168},
                                                                   {3, 8192},
                                                                   {2, 8201},
                                                                   {1, 20'003},
                                                                   {7, 512}}};
  for (const Algorithm algorithm : {Algorithm::automatic, Algorithm::packet, Algorithm::one_shot,
                                    Algorithm::two_shot, Algorithm::staged}) {
    for (const auto& [rows, columns] : kShapes) {
      TestCase& test = cases.emplace_back(norm_case(algorithm, rows, columns, cases.size()));
      test.max_blocks = rows > 4 ? static_cast<int>(cases.size() % 3) : 0;
    }
  }
  cases.push_back(norm_case(Algorithm::multicast, 2, 256, 1));
  cases.push_back(norm_case(Algorithm::two_shot, 2, 32'768, 1));
  return {{"fused norm", cases}};
}

}  // namespace symmem::selftest
