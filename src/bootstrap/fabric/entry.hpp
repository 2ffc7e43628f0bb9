#pragma once

#include <algorithm>
#include <atomic>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "bootstrap/frame.hpp"
#include "support/wire.hpp"

namespace symmem::detail {

/// Orders one rank's frames. All ranks give the frames of one round the same.
struct FramePosition {
  std::uint64_t step = 0;
  /// From 1.
  std::uint64_t round = 0;

  auto operator<=>(const FramePosition&) const = default;
};

struct PostedFrame {
  FramePosition position;
  FrameKind kind = FrameKind::handshake;
  std::string bytes;
};

/// A word of Team::notes() that is not zero.
struct NoteWord {
  std::uint64_t index;
  std::uint64_t value;

  bool operator==(const NoteWord&) const = default;
};

/// All that a rank's peers on other machines know of it.
struct Entry {
  enum class Fate : std::uint8_t { present, left, died };

  /// Empty text gives that of a rank which has posted nothing yet.
  static Entry in(std::string_view text) {
    Entry it;
    if (text.empty()) return it;
    WireReader reader(text);
    std::size_t frames = 0;
    [&](auto&... fields) { (reader.get(fields), ...); }(it.version, it.fate, it.is_exiting,
                                                        it.failure, it.notes, it.reached, frames);
    for (; frames > 0; --frames) {
      PostedFrame& frame = it.frames.emplace_back();
      reader.get(frame.position);
      reader.get(frame.kind);
      reader.get(frame.bytes);
    }
    return it;
  }

  static std::uint64_t version_in(std::string_view text) {
    std::uint64_t number = 0;
    if (!text.empty()) decode(text, number);
    return number;
  }

  [[nodiscard]] std::string text() const {
    std::string all = encode(version, fate, is_exiting, failure, notes, reached, frames.size());
    for (const PostedFrame& frame : frames) all += encode(frame.position, frame.kind, frame.bytes);
    return all;
  }

  // Notes are read from the front and written from the back, so whoever sees a word of the copy
  // also sees all later ones that its owner had written before it.
  void read_notes(std::byte* source) {
    notes.clear();
    for (std::size_t index = 0; index < Team::kNoteBytes / sizeof(std::uint64_t); ++index) {
      if (const std::uint64_t value = word(source, index)) notes.push_back({index, value});
    }
  }

  void write_notes(std::byte* copy, const Entry& before) const {
    if (notes == before.notes) return;
    for (const NoteWord& old : before.notes) {
      if (!std::ranges::binary_search(notes, old.index, {}, &NoteWord::index)) {
        word(copy, old.index) = 0;
      }
    }
    for (std::size_t left = notes.size(); left-- > 0;) {
      word(copy, notes[left].index) = notes[left].value;
    }
  }

  /// Grows with each post, so it is also the rank's pulse.
  std::uint64_t version = 0;
  Fate fate = Fate::present;
  /// Then the end of its process is no death.
  bool is_exiting = false;
  /// If it had failed before its end, encode_error() of that: its end is not to be blamed.
  std::string failure;
  std::vector<NoteWord> notes;
  /// That of the last frame that it has sent.
  FramePosition reached;
  std::vector<PostedFrame> frames;

 private:
  static std::atomic_ref<std::uint64_t> word(std::byte* start, std::size_t index) {
    return std::atomic_ref(reinterpret_cast<std::uint64_t*>(start)[index]);
  }
};

}  // namespace symmem::detail
