#include "bootstrap/shm/shm_transport.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstddef>
#include <ctime>
#include <deque>
#include <string>
#include <utility>

#include "bootstrap/shm/control_page.hpp"

namespace symmem::detail {

ShmTransport::ShmTransport(Transport& sockets, const ControlPage& control, int rank)
    : Transport(control.size()),
      sockets_(sockets),
      control_(control),
      rank_(rank),
      own_(control.inbox(rank)),
      socket_frames_(static_cast<std::size_t>(control.size())) {}

void ShmTransport::send(int peer, const Frame& frame) {
  Page& theirs = control_.inbox(peer);
  Queue& queue = theirs.queues[rank_];
  const std::string& bytes = frame.message.bytes;
  ShortFrame& entry = queue.frames[queue.written % queue.frames.size()];
  const bool fits = !frame.message.descriptor && bytes.size() <= entry.bytes.size() &&
                    queue.written - queue.read < queue.frames.size();
  if (fits) {
    entry = {
        frame.step, queue.socket_frames, frame.kind, static_cast<std::uint8_t>(bytes.size()), {}};
    bytes.copy(entry.bytes.data(), bytes.size());
    ++queue.written;
  } else {
    sockets_.send(peer, frame);
    ++queue.socket_frames;
  }
  // A long frame needs its reader at once, since the socket may not hold all of it.
  if (++theirs.arrivals == theirs.wake_at || !sockets_.is_flushed(peer)) {
    ::syscall(SYS_futex, &theirs.arrivals, FUTEX_WAKE, 1);
  }
}

void ShmTransport::progress(std::chrono::milliseconds patience) {
  // Before looking: whatever comes later changes the count, and so prevents or ends the sleep.
  const std::uint32_t arrivals = arrivals_seen_ = own_.arrivals;
  const bool has_delivered = deliver();
  if (needs_sockets()) {
    sockets_.progress(has_delivered ? std::chrono::milliseconds::zero() : patience);
    deliver();
    return;
  }
  if (has_delivered || patience.count() == 0) return;

  std::uint32_t awaited = 0;
  for (int peer = 0; peer < control_.size(); ++peer) {
    if (peer != rank_ && inbox(peer).empty()) ++awaited;
  }
  own_.wake_at = arrivals + awaited;
  const timespec nap{patience.count() / 1000, patience.count() % 1000 * 1'000'000};
  ::syscall(SYS_futex, &own_.arrivals, FUTEX_WAIT, arrivals, &nap);
  deliver();
}

bool ShmTransport::needs_sockets() const {
  for (int peer = 0; peer < control_.size(); ++peer) {
    if (peer == rank_) continue;
    if (!is_flushed(peer) || own_.queues[peer].socket_frames > socket_frames_[peer]) return true;
  }
  return false;
}

bool ShmTransport::deliver() {
  bool has_delivered = false;
  for (int peer = 0; peer < control_.size(); ++peer) {
    Queue& queue = own_.queues[peer];
    std::deque<Frame>& from_socket = sockets_.inbox(peer);
    for (;; has_delivered = true) {
      // A entry that precedes a frame in `from_socket` was written before that was sent.
      const ShortFrame& entry = queue.frames[queue.read % queue.frames.size()];
      if (queue.read < queue.written && entry.socket_frames <= socket_frames_[peer]) {
        inbox(peer).push_back({entry.kind, entry.step, {{entry.bytes.data(), entry.length}}});
        ++queue.read;
      } else if (!from_socket.empty()) {
        inbox(peer).push_back(std::move(from_socket.front()));
        from_socket.pop_front();
        ++socket_frames_[peer];
      } else {
        break;
      }
    }
  }
  return has_delivered;
}

}  // namespace symmem::detail
