#pragma once

#include "selftest/family.hpp"

namespace symmem::selftest {

/// Adds an operand for what each rank of the host has in `view`, which must be its pattern of int32
/// from `first` on. Returns the step that copies it there.
std::function<void(const Options&)> add_copy_of_peers(CaseData& data,
                                                      const Window<std::int32_t>& view,
                                                      std::size_t first);

/// Makes one rank late, a different one each round, so that a wait that does not wait is caught.
void straggle(const Group& group, int round);
int channel_of(const Window<std::byte>& window, int round);
TestCase signal_pad_at_rest();

Section peer_view_cases(const Setting& setting);
Section signal_cases(const Setting& setting);

}  // namespace symmem::selftest
