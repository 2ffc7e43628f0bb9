// Drives the fuzz target without libFuzzer: valid inputs, changed at random from a fixed seed.
// Given a folder, it writes the valid inputs there instead, as libFuzzer's first corpus.

#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "bootstrap/socket/handshake.hpp"
#include "fuzz/target.hpp"

namespace symmem::testing {
namespace {

std::string bytes_of(const detail::Frame& frame) {
  return detail::encode(frame.kind, frame.step, frame.message.bytes);
}

std::vector<std::string> valid_inputs() {
  using detail::FrameKind;
  std::vector<std::string> inputs;
  const auto add = [&](Parser parser, const std::vector<std::string>& texts) {
    for (const std::string& text : texts) inputs.push_back(static_cast<char>(parser) + text);
  };
  add(Parser::values, {"1.5M", "16 KiB", "18446744073709551615", "2.5e3ms", "-4", "9223372036s",
                       "torch.bfloat16", "bit_xor", "two_shot", "NVSHMEM", "debug"});
  add(Parser::launcher,
      {"SYMMEM_RANK=1\nSYMMEM_WORLD_SIZE=2\nSYMMEM_JOB=a",
       "RANK=3\nWORLD_SIZE=4\nLOCAL_RANK=1\nLOCAL_WORLD_SIZE=2\nMASTER_ADDR=a\nMASTER_PORT=1",
       "OMPI_COMM_WORLD_RANK=0\nOMPI_COMM_WORLD_SIZE=2\nPMIX_NAMESPACE=7",
       "PMI_RANK=0\nPMI_SIZE=2\nPMI_JOBID=5\nSLURM_STEP_NUM_NODES=1",
       "SLURM_STEP_ID=0\nSLURM_PROCID=1\nSLURM_STEP_NUM_TASKS=2\nSLURM_JOB_ID=9"});
  const std::string opening = bytes_of({FrameKind::opening, 0, {"step"}});
  const std::string data = detail::encode(7, std::vector<std::string>{"a", "bc"});
  add(Parser::frames,
      {bytes_of(detail::Handshake{"key", SYMMEM_VERSION, 1, 2, "terms"}.frame()),
       opening + bytes_of({FrameKind::data, 0, {data}}) + bytes_of({FrameKind::closing}),
       opening + bytes_of(detail::Cancellation{ErrorCode::timeout, 1, "late", true}.frame(0)),
       bytes_of(detail::Cancellation{.is_early = true}.frame(0)) +
           bytes_of({FrameKind::opening, 1, {"step"}})});
  add(Parser::store,
      {R"("n" @ 2 0 "host" "" 0 0)", R"("n" "" 2 0 "host" "" 0 0 @ "n" 2 0 "host" "" 0 0)"});
  add(Parser::tuning,
      {"symmem-tuning 1\nkind ranks packet_symmetric packet_ordinary one_shot_symmetric "
       "one_shot_ordinary norm_packet norm_one_shot\n"
       "host 2 2K 32K 0 always 100 1.5M # Mine\r\nshared_gpu 72 1 2 3 4 5 6"});
  return inputs;
}

/// Leaves the first byte alone.
void mutate(std::string& input, std::mt19937& random) {
  const auto place = [&] { return 1 + random() % input.size(); };
  const std::size_t at = place();
  const std::size_t length = 1 + random() % 8;
  switch (random() % 5) {
    case 0: input.replace(at, 1, 1, static_cast<char>(random())); break;
    case 1: input.replace(at, length, length, random() % 2 == 0 ? '\xFF' : '\0'); break;
    case 2: input.insert(at, length, "0199.e-+ \"\\"[random() % 11]); break;
    case 3: input.insert(at, input.substr(place(), 4 * length)); break;
    default: input.erase(at, length);
  }
}

void write_corpus(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  int number = 0;
  for (const std::string& input : valid_inputs()) {
    std::ofstream(folder / std::to_string(number++), std::ios::binary) << input;
  }
}

void run_mutations() {
  std::mt19937 random(1);
  int runs = 0;
  for (const std::string& valid : valid_inputs()) {
    // A meeting in a store takes milliseconds.
    const int rounds = valid.front() == static_cast<char>(Parser::store) ? 100 : 1000;
    for (int round = 0; round < rounds; ++round, ++runs) {
      std::string input = valid;
      for (int changes = round == 0 ? 0 : 1 + round % 4; changes > 0; --changes)
        mutate(input, random);
      // A block of exactly its size, so that a sanitizer sees a read past its end.
      const std::vector<std::uint8_t> bytes(input.begin(), input.end());
      LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
    }
  }
  std::cout << runs << " inputs were accepted or refused in good order\n";
}

}  // namespace
}  // namespace symmem::testing

int main(int argc, char** argv) {
  if (argc > 1) {
    symmem::testing::write_corpus(argv[1]);
  } else {
    symmem::testing::run_mutations();
  }
}
