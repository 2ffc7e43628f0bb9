#pragma once

namespace symmem::sim {

/// Which fault of planted_faults.py is on, and whether a schedule has come to it. Only that
/// script's copy of the sources asks.
inline int planted_fault = -1;
inline bool has_reached_fault = false;

inline bool is_planted(int fault) {
  if (fault != planted_fault) return false;
  has_reached_fault = true;
  return true;
}

}  // namespace symmem::sim
