#pragma once

#include <cstdint>
#include <initializer_list>

namespace symmem::sim {

/// SplitMix64. Unlike the standard distributions, it gives a seed the same meaning everywhere.
class Random {
 public:
  explicit Random(std::uint64_t seed = 0) : state_(seed) {}

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  int below(int limit) { return static_cast<int>((next() >> 32) * limit >> 32); }
  int between(int least, int most) { return least + below(most - least + 1); }
  bool one_in(int odds) { return below(odds) == 0; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }

 private:
  std::uint64_t state_;
};

}  // namespace symmem::sim
