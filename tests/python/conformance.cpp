// symmem._conformance: the suite behind `symmem check`, on a group that Python has formed.

#include "selftest/conformance.hpp"

#include <nanobind/nanobind.h>

NB_MODULE(_conformance, module) {
  namespace nb = nanobind;
  using namespace symmem::selftest;
  // Returns the number of cases, and a list of those that were wrong.
  module.def("run", [](const symmem::Group& group, bool is_full) {
    const std::vector<SectionResult> sections = [&] {
      const nb::gil_scoped_release unlocked;
      return run_conformance(group, is_full ? Depth::full : Depth::quick);
    }();
    std::size_t cases = 0;
    nb::list wrong;
    for (const SectionResult& section : sections) {
      cases += section.cases;
      for (const std::string& text : section.wrong) wrong.append(text.c_str());
    }
    return nb::make_tuple(cases, wrong);
  });
}
