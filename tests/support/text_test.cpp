#include "support/text.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <locale>

#include <symmem/error.hpp>

namespace symmem::detail {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;

/// The message with which a parser refuses the text.
template <class Parser, class... Limits>
std::string refusal(Parser parse, std::string_view text, Limits... limits) {
  try {
    parse(text, "--flag", limits...);
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::invalid_argument);
    return error.what();
  }
  return "accepted";
}

template <class Value>
using Cases = std::initializer_list<std::pair<std::string_view, Value>>;

TEST(Sizes, ReadAsPeopleTypeThem) {
  for (const auto& [text, bytes] :
       Cases<std::size_t>{{"0", 0},
                          {"4096", 4096},
                          {"+8 bytes", 8},
                          {"16K", 16384},
                          {"16k", 16384},
                          {"16KiB", 16384},
                          {" 16 KB\n", 16384},
                          {"1.5M", 1572864},
                          {".5g", 1U << 29},
                          {"2T", 1ULL << 41},
                          {"1e3", 1000},
                          {"2.5E-1K", 256},
                          {"010", 10},
                          {"18446744073709551615", 18446744073709551615ULL}}) {
    EXPECT_EQ(parse_size(text, "--flag"), bytes) << text;
  }
}

TEST(Sizes, RefusalsNameTheFaultAndTheRemedy) {
  for (const auto& [text, fault] :
       Cases<const char*>{{"", "not a number"},
                          {"K", "not a number"},
                          {"nan", "not a number"},
                          {"1,5M", "comma"},
                          {"-1", "negative"},
                          {"1.5", "whole number of bytes"},
                          {"0.1K", "whole number of bytes"},
                          {"16Q", "unknown unit"},
                          {"1e", "unknown unit"},
                          {"1 2", "unknown unit"},
                          {"18446744073709551616", "too large"},
                          {"16777216T", "too large"},
                          {"1e99999999999", "too large"},
                          {"340282366920938463463374607431768211457", "too many digits"}}) {
    EXPECT_THAT(refusal(parse_size, text), AllOf(HasSubstr("--flag: '" + std::string(text) + "'"),
                                                 HasSubstr(fault), HasSubstr("such as 4096")));
  }
}

TEST(Sizes, PrintInTheLargestUnit) {
  for (const auto& [text, bytes] : Cases<std::size_t>{{"0 B", 0},
                                                      {"1023 B", 1023},
                                                      {"16 KiB", 16384},
                                                      {"1.5 MiB", 1572864},
                                                      {"1.07 KiB", 1100},
                                                      {"16777216 TiB", 18446744073709551615ULL}}) {
    EXPECT_EQ(format_size(bytes), text);
  }
}

TEST(Durations, ReadAsPeopleTypeThem) {
  for (const auto& [text, time] : Cases<Duration>{{"30", 30s},
                                                  {"30s", 30s},
                                                  {"0.1", 100ms},
                                                  {"500ms", 500ms},
                                                  {" 500 MS ", 500ms},
                                                  {"2min", 2min},
                                                  {"2m", 2min},
                                                  {"1.5 hours", 90min},
                                                  {"20µs", 20us},
                                                  {"1e-12", 1ns}}) {
    EXPECT_EQ(parse_duration(text, "--flag"), time) << text;
  }
}

TEST(Durations, RefusalsNameTheFaultAndTheRemedy) {
  for (const auto& [text, fault] : Cases<const char*>{{"0", "not positive"},
                                                      {"-5s", "not positive"},
                                                      {"inf", "not a number"},
                                                      {"1,5", "comma"},
                                                      {"3 weeks", "unknown unit"},
                                                      {"1e10", "too long"}}) {
    EXPECT_THAT(refusal(parse_duration, text), AllOf(HasSubstr(fault), HasSubstr("500ms")));
  }
}

TEST(Durations, PrintInTheLargestUnit) {
  for (const auto& [text, time] : Cases<Duration>{{"500 ms", 500ms},
                                                  {"30 s", 30s},
                                                  {"1.25 s", 1250ms},
                                                  {"10 min", 600s},
                                                  {"-3 us", -3us}}) {
    EXPECT_EQ(format_duration(time), text);
  }
}

TEST(Integers, IncludeBothLimits) {
  using Limits = std::numeric_limits<std::int64_t>;
  EXPECT_EQ(parse_integer(" 1 ", "-n", 1, 72), 1);
  EXPECT_EQ(parse_integer("+72", "-n", 1, 72), 72);
  EXPECT_EQ(parse_integer("1e3", "-n", 1, 1000), 1000);
  EXPECT_EQ(parse_integer("-9223372036854775808", "-n", Limits::min(), 0), Limits::min());
  for (const auto& [text, fault] : Cases<const char*>{{"0", "out of range"},
                                                      {"73", "out of range"},
                                                      {"-2", "out of range"},
                                                      {"18446744073709551618", "out of range"},
                                                      {"2.5", "not a whole number"},
                                                      {"2x", "not a whole number"},
                                                      {"two", "not a number"}}) {
    EXPECT_THAT(refusal(parse_integer, text, 1, 72),
                AllOf(HasSubstr(fault), HasSubstr("from 1 to 72")));
  }
}

TEST(Numbers, IgnoreTheLocale) {
  struct GermanNumbers : std::numpunct<char> {
    char do_decimal_point() const override { return ','; }
    char do_thousands_sep() const override { return '.'; }
    std::string do_grouping() const override { return "\3"; }
  };
  const std::locale previous = std::locale::global(std::locale(std::locale(), new GermanNumbers));
  EXPECT_EQ(parse_size("1.5K", "--flag"), 1536U);
  EXPECT_EQ(format_size(1536), "1.5 KiB");
  EXPECT_THAT(refusal(parse_integer, "0", 1, 100000), HasSubstr("to 100000"));
  std::locale::global(previous);
}

/// Values after the named ones, up to `kCount`, need only read back.
template <class Enum, std::size_t kCount = 0, class Parser>
void expect_names(Parser parse, std::initializer_list<std::string_view> names) {
  std::uint8_t value = 0;
  for (const std::string_view name : names) {
    EXPECT_EQ(to_string(Enum{value}), name);
    EXPECT_EQ(parse(name, "--flag"), Enum{value}) << name;
    ++value;
  }
  for (; value < std::max<std::size_t>(kCount, names.size()); ++value) {
    EXPECT_EQ(parse(to_string(Enum{value}), "--flag"), Enum{value});
  }
  EXPECT_EQ(to_string(Enum{value}), "invalid");
}

TEST(Names, EveryValuePrintsAndReadsBack) {
  expect_names<DataType, kTypeCount>(
      parse_data_type, {"float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32",
                        "int64", "bool", "int16", "uint16", "uint32", "uint64", "complex64",
                        "complex128", "float8_e4m3fn", "float8_e5m2"});
  expect_names<ReduceOp>(parse_reduce_op,
                         {"sum", "avg", "product", "min", "max", "bit_and", "bit_or", "bit_xor"});
  expect_names<Algorithm>(parse_algorithm, {"auto", "packet", "one_shot", "two_shot", "staged",
                                            "multicast", "copy_engine", "engine"});
  expect_names<Backend>(parse_backend, {"auto", "host", "cuda", "nccl", "nvshmem"});
}

TEST(Names, ReadAsPeopleTypeThem) {
  for (const auto& [text, type] : Cases<DataType>{{"fp16", DataType::float16},
                                                  {"Half", DataType::float16},
                                                  {"f32", DataType::float32},
                                                  {"torch.float", DataType::float32},
                                                  {" BF16 ", DataType::bfloat16},
                                                  {"torch.bfloat16", DataType::bfloat16},
                                                  {"torch.long", DataType::int64}}) {
    EXPECT_EQ(parse_data_type(text, "--flag"), type) << text;
  }
  EXPECT_EQ(parse_reduce_op("prod", "--flag"), ReduceOp::product);
  EXPECT_EQ(parse_reduce_op("Mean", "--flag"), ReduceOp::avg);
  EXPECT_EQ(parse_reduce_op("BAND", "--flag"), ReduceOp::bit_and);
  EXPECT_EQ(parse_algorithm("two-shot", "--flag"), Algorithm::two_shot);
  EXPECT_EQ(parse_backend("NVSHMEM", "--flag"), Backend::nvshmem);
}

TEST(Names, RefusalsListTheChoices) {
  EXPECT_EQ(refusal(parse_backend, "gloo"),
            "--flag: 'gloo' is not a backend; choose from auto, host, cuda, nccl, nvshmem");
  EXPECT_THAT(refusal(parse_data_type, "torch."), HasSubstr("not a data type"));
  EXPECT_THAT(refusal(parse_reduce_op, ""), HasSubstr("not an operator"));
}

TEST(Environment, BlankCountsAsUnset) {
  constexpr const char* kName = "SYMMEM_TEST_VARIABLE";
  setenv(kName, "16K", 1);
  EXPECT_EQ(environment(kName), "16K");
  setenv(kName, " \t", 1);
  EXPECT_EQ(environment(kName), std::nullopt);
  unsetenv(kName);
  EXPECT_EQ(environment(kName), std::nullopt);
}

}  // namespace
}  // namespace symmem::detail
