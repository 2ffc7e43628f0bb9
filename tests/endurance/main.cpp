#include <gtest/gtest.h>

#include <iostream>
#include <string_view>

#include "endurance/length.hpp"

int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  symmem::testing::is_full_run = argc == 2 && std::string_view(argv[1]) == "--full";
  if (argc > 1 && !symmem::testing::is_full_run) {
    std::cerr << "Usage: " << argv[0] << " [--full] [--gtest_filter=PATTERN]\n";
    return 2;
  }
  return RUN_ALL_TESTS();
}
