#pragma once

#include "exec/plan.hpp"
#include "operations/routed/plan.hpp"

namespace symmem::detail {

inline Payload payload_of_all_reduce(const Workload& work) {
  return {work.sums_floats, work.sums_floats ? 1U : 0U};
}

inline Algorithm choose_all_reduce(const Geometry& geometry, const Workload& work) {
  const Thresholds& row = geometry.thresholds;
  const auto suits = [&](Threshold threshold) {
    return suits_packets(geometry, work.bytes, threshold, payload_of_all_reduce(work));
  };
  if (work.symmetric_input && suits(&Thresholds::packet_if_symmetric)) return Algorithm::packet;
  if (work.prefers_switch && work.multicast_input && work.multicast_output) {
    return Algorithm::multicast;
  }
  if (work.prefers_switch) {
    return suits(&Thresholds::packet_otherwise) ? Algorithm::packet : Algorithm::staged;
  }
  if (work.symmetric_input && work.symmetric_output) {
    return work.bytes <= row.one_shot_if_symmetric ? Algorithm::one_shot : Algorithm::two_shot;
  }
  if (work.symmetric_input && work.bytes <= row.one_shot_otherwise) return Algorithm::one_shot;
  return suits(&Thresholds::packet_otherwise) ? Algorithm::packet : Algorithm::staged;
}

inline Plan plan_all_reduce(const Geometry& geometry, const Workload& work,
                            const Options& options) {
  const auto ranks = static_cast<std::size_t>(geometry.world_size);
  const auto over = [&](Algorithm algorithm, const Protocol* protocol, std::size_t owners,
                        std::size_t round_bytes) {
    return spread({algorithm, protocol}, geometry, options, work.bytes, owners, round_bytes);
  };
  const std::size_t staging = geometry.layout.staging_bytes;
  const Payload payload = payload_of_all_reduce(work);
  const auto packets = [&] {
    return plan_routed_packets(geometry, work, true, true, payload, options);
  };
  const auto staged = [&] {
    return work.prefers_switch
               ? over(Algorithm::multicast, &protocols::reduce_staged, ranks, staging)
               : plan_staged_two_shot(&protocols::reduce_staged, geometry, work.bytes, false,
                                      options);
  };
  const auto direct = [&](const Plan& plan) {
    const Threshold threshold = &Thresholds::packet_otherwise;
    return plan.or_else(suits_packets(geometry, work.bytes, threshold, payload) ? packets()
                                                                                : staged());
  };
  const Algorithm algorithm = !is_open(options) ? options.algorithm
                              : options.algorithm == Algorithm::multicast && work.multicast_input
                                  ? Algorithm::multicast
                                  : choose_all_reduce(geometry, work);
  switch (algorithm) {
    case Algorithm::multicast:
      return direct(over(algorithm, &protocols::reduce_multicast, work.multicast_output ? ranks : 1,
                         kAlways));
    case Algorithm::packet: require_fits_mailbox(geometry, work.bytes, payload); return packets();
    case Algorithm::one_shot:
      require_symmetric(work.symmetric_input, algorithm, "input");
      return direct(
          over(algorithm, &protocols::reduce_direct, 1, work.overwrites_input ? staging : kAlways));
    case Algorithm::two_shot:
      require_symmetric(work.symmetric_input, algorithm, "input");
      require_symmetric(work.symmetric_output, algorithm, "output");
      return direct(over(algorithm, &protocols::reduce_two_shot, ranks, kAlways));
    case Algorithm::staged: return staged();
    default: reject_algorithm(algorithm);
  }
}

}  // namespace symmem::detail
