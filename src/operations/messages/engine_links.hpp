#pragma once

#include <map>
#include <memory>
#include <vector>

#include "network/engine.hpp"
#include "operations/messages/link.hpp"

namespace symmem::detail {

/// One lane's links to the ranks of other hosts. A frame is a transfer of a fixed size, and then
/// one with its payload. It must outlive its links.
class EngineLinks {
 public:
  EngineLinks(GroupState& group, int lane);

  std::unique_ptr<Link> connect(int peer);
  /// Notes the transfers that have ended, and starts those that are due. False if none did either.
  bool advance();

 private:
  struct Way;
  class FarLink;

  /// It has one batch at a time, with all that its ways are ready for.
  struct Queue {
    std::vector<std::shared_ptr<Way>> ways;
    std::vector<std::shared_ptr<Way>> running;
    std::unique_ptr<Batch> batch;
  };

  std::shared_ptr<Way> add_way(Direction direction, int peer);

  GroupState& group_;
  int lane_;
  std::shared_ptr<Engine> engine_;
  std::map<int, Queue> queues_;
};

}  // namespace symmem::detail
