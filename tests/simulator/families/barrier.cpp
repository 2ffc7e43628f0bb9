#include "simulator/writer.hpp"

namespace symmem::sim {

Step Writer::barrier() {
  Step step{"barrier"};
  const Plan plan{algorithm({Algorithm::packet}, true), &protocols::exchange_signatures};
  for (int rank = 0; rank < ranks_; ++rank) launch(step, rank, plan);
  return step;
}

}  // namespace symmem::sim
