#include <cstdint>

#include <symmem/collectives.hpp>

#include "group/failure/fault_text.hpp"
#include "group/group_access.hpp"
#include "group/group_state.hpp"
#include "group/operand.hpp"

namespace symmem {

void copy(const Group& group, ConstDataRef source, DataRef destination, const Options& options) {
  detail::GroupState& state = detail::GroupAccess::state(group);
  if (state.supervisor->is_suspended()) state.supervisor->admit("copy");
  detail::naming_errors("copy", [&] {
    detail::match_bytes(source, destination);
    const std::size_t bytes = detail::bytes_to_copy(source, group.device(), "source");
    detail::bytes_to_copy(destination, group.device(), "destination");
    detail::check_type(destination.type, source.type, "destination");
    detail::check_count(destination.count, source.count, "destination");
    if (bytes == 0 || source.data == destination.data) return;
    if (detail::overlap(source.data, bytes, destination.data, bytes)) {
      detail::reject_overlap("source", "destination", false);
    }
    state.executor->copy(static_cast<const std::byte*>(source.data),
                         static_cast<std::byte*>(destination.data), bytes, options.stream);
  });
}

void write_value(const Group& group, std::uint32_t* word, std::uint32_t value,
                 const Options& options) {
  detail::GroupState& state = detail::GroupAccess::state(group);
  if (!state.supervisor->is_healthy()) state.supervisor->admit("write_value");
  detail::naming_errors("write_value", [&] {
    if (word == nullptr || reinterpret_cast<std::uintptr_t>(word) % sizeof(*word) != 0) {
      detail::reject("the word is null, or not aligned to 4 bytes");
    }
    state.executor->write_value(word, value, options.stream);
  });
}

}  // namespace symmem
