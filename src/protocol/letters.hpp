#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "protocol/collective.hpp"
#include "protocol/conversions.hpp"
#include "support/arithmetic.hpp"

// Transfers of unequal sizes hang an engine, so every call across hosts begins alike: each host's
// first rank sends every other a letter of one size, with the signature and a small payload.
namespace symmem::detail {

/// Widens narrow floats to float32. Any other type it divides, and float32 it then rounds.
struct Conversion {
  /// The default is a copy.
  Conversion() = default;
  Conversion(DataType source, DataType target, int by = 1)
      : from(scalar_type(source)),
        to(scalar_type(target)),
        from_size(static_cast<std::uint8_t>(size_of(from))),
        to_size(static_cast<std::uint8_t>(size_of(to))),
        divisor(by) {
    if (from == to && divisor == 1) *this = {};
  }
  bool operator==(const Conversion&) const = default;

  [[nodiscard]] SYMMEM_INLINE std::size_t bytes_for(std::size_t source_bytes) const {
    return source_bytes / from_size * to_size;
  }

  /// In all threads of a block.
  template <class M>
  SYMMEM_INLINE void apply(const M& machine, const std::byte* source, std::byte* target,
                           std::size_t bytes) const {
    if (from == to && divisor == 1) return machine.copy(source, target, bytes, Reuse::soon);
    const auto each = [&]<class From, class To>(From, To, auto convert) {
      for (std::size_t at = machine.thread(); at < bytes / sizeof(From); at += machine.threads()) {
        reinterpret_cast<To*>(target)[at] = convert(reinterpret_cast<const From*>(source)[at]);
      }
    };
    visit_scalar(from == DataType::float32 ? to : from, [&, by = divisor]<class T>(T type) {
      if constexpr (std::is_integral_v<T>) {
        using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
        each(type, type, [by](T value) { return static_cast<T>(value / static_cast<Wide>(by)); });
      } else if constexpr (std::is_same_v<T, double>) {
        each(type, type, [by](T value) {
          // A GPU's division need not keep a NaN's bits.
          return bits_as<std::uint64_t>(value) << 1 > 0x7FFULL << 53 ? value : value / by;
        });
      } else if (NarrowFloat<T> && from != DataType::float32) {
        each(type, float{}, [](T value) { return widen(value); });
      } else {
        each(float{}, type, [by](float value) {
          T pair[2];
          narrow(value / static_cast<float>(by), 0, pair);
          return pair[0];
        });
      }
    });
  }

  DataType from = DataType::uint8;
  DataType to = DataType::uint8;
  std::uint8_t from_size = 1;
  std::uint8_t to_size = 1;
  int divisor = 1;
};

struct Letter {
  /// The number of a set-up step's letter.
  static constexpr std::uint64_t kSetUp = ~std::uint64_t{0};
  static constexpr std::size_t kPayloadAt = 256;

  /// Counts its host's letters. After an aborted transfer, an earlier letter is still there.
  std::uint64_t number;
  Signature signature;
  /// Why the host's ranks cannot make the call, unless its status is ok.
  device::detail::Fault fault;
};

/// A small call as a reduction of one array, which travels in the letters. Each rank gives a part
/// of it, with zeros for the rest, and takes some parts of the result. So bit_or moves data.
struct Parcel {
  std::uint32_t bytes = 0;
  Conversion giving = {};
  std::uint32_t given_at = 0;
  /// Of Call::input.
  std::uint32_t given_bytes = 0;
  Conversion taking = {};
  std::uint32_t taken_at = 0;
  std::uint32_t taken_bytes = 0;
  std::uint32_t taken_parts = 1;
  std::uint32_t taken_pitch = 0;
};

struct LetterWork {
  enum class Stage : std::uint8_t { write, read, only_meet };

  Stage stage;
  int host;
  int hosts;
  std::uint32_t letter_bytes;
  Parcel parcel;
};

/// Whether that host's letter is of this call. A Fault's channel is the host plus one.
template <class M>
SYMMEM_INLINE bool check_letter(const Session<M>& session, const Letter& letter, int host,
                                std::uint64_t number) {
  device::detail::Fault fault{Status::ok, session.call.operation, 0, host + 1, 0, {}, {}};
  for (int word = 0; word < Signature::kWords; ++word) {
    fault.mine.words[word] = session.signature_word(word);
    if (fault.mine.words[word] != letter.signature.words[word]) fault.status = Status::mismatch;
  }
  fault.theirs = letter.signature;
  if (letter.number != number && letter.number != Letter::kSetUp) {
    fault.status = Status::peer_gone;
  } else if (fault.status == Status::ok && letter.fault.status != Status::ok) {
    fault.status = letter.fault.status == Status::mismatch ? Status::mismatch : Status::peer_gone;
    fault.peer = letter.fault.peer;
    fault.theirs = letter.fault.theirs;
  }
  if (fault.status != Status::ok)
    device::detail::report(session.machine, session.call.watch, fault);
  return fault.status == Status::ok;
}

/// A barrier of one host's ranks, before the letters are sent or after they have come. Each of
/// Remote::inputs is room for a rank's own payload, and then for a letter from each host.
template <class M>
SYMMEM_INLINE bool pass_letters(const M& machine, const Call& call, const Remote& remote) {
  using Stage = LetterWork::Stage;
  const LetterWork& work = call.as<LetterWork>();
  const Parcel& parcel = work.parcel;
  const bool writes = work.stage == Stage::write;
  const auto letter = [&](int host) { return remote.inputs[0] + (host + 1) * work.letter_bytes; };
  auto* sent = reinterpret_cast<Letter*>(letter(work.host));
  std::byte* own = remote.inputs[call.rank];

  std::uint64_t first_word = 0;
  const auto begin = [&](Session<M>& session) { first_word = session.signature_word(0); };
  const auto convert = [&](const Conversion& conversion, int parts) {
    for (int part = 0; part < parts; ++part) {
      conversion.apply(machine,
                       writes ? call.input : own + parcel.taken_at + part * parcel.taken_pitch,
                       writes ? own + parcel.given_at
                              : call.output + part * conversion.bytes_for(parcel.taken_bytes),
                       writes ? parcel.given_bytes : parcel.taken_bytes);
    }
  };
  // In order, and in parts that are each led by the total so far.
  const auto fold = [&](int sources, std::byte* total) {
    const auto source = [&](int index) {
      return writes ? remote.inputs[index] : letter(index) + Letter::kPayloadAt;
    };
    for (int first = 0; first == 0 || first < sources - 1; first += kMaxRanks - 1) {
      machine.reduce(
          [&](int index) -> const std::byte* {
            return index == 0 && first != 0 ? total : source(first + index);
          },
          sources - first < kMaxRanks ? sources - first : kMaxRanks, [&](int) { return total; }, 1,
          parcel.bytes, Reuse::soon);
      machine.sync();
    }
  };
  const auto body = [&](Session<M>& session) {
    if (!session.agreed()) return false;
    bool ok = true;
    for (int host = machine.thread(); work.stage == Stage::read && host < work.hosts;
         host += machine.threads()) {
      if (host == work.host) continue;
      ok = ok && check_letter(session, *reinterpret_cast<const Letter*>(letter(host)), host,
                              sent->number);
    }
    if (!machine.sync_all(ok)) return false;
    if (parcel.bytes == 0) return true;
    if (writes) {
      if (parcel.giving.bytes_for(parcel.given_bytes) != parcel.bytes) {
        auto* words = reinterpret_cast<std::uint32_t*>(own);
        for (std::uint32_t at = machine.thread(); at * 4 < parcel.bytes; at += machine.threads()) {
          words[at] = 0;
        }
        machine.sync();
      }
      convert(parcel.giving, 1);
      if (!session.barrier()) return false;
      if (call.rank == 0) fold(call.world_size, letter(work.host) + Letter::kPayloadAt);
    } else if (parcel.taken_bytes != 0) {
      fold(work.hosts, own);
      convert(parcel.taking, static_cast<int>(parcel.taken_parts));
    }
    return true;
  };
  const bool ok = run_with_payload<Exchange::barrier>(machine, call, remote, begin, body);
  // The peers are done with the last letter, and a sync has followed any report of a fault. The
  // engine sends this letter after a fault too.
  if (!writes || call.rank != 0 || machine.thread() != 0) return ok;
  *sent = {sent->number + 1, call.signature, {}};
  sent->signature.words[0] = first_word;
  if (ok) return true;
  const device::detail::Fault& fault = call.watch.health->fatal.fault;
  sent->fault.status = Status::stopped;
  if (fault.operation == call.operation && fault.channel == 0 &&
      (fault.status == Status::mismatch || fault.status == Status::timeout ||
       fault.status == Status::peer_gone)) {
    sent->fault = fault;
  }
  return false;
}

}  // namespace symmem::detail
