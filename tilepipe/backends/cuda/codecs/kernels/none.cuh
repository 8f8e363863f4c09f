// Chunks that are stored as they are.
#pragma once
#include "team.cuh"

namespace none {

struct Shared {};

struct alignas(16) Sixteen {
  u32 words[4];
};

DEVICE bool decode(const u8* source, u32 source_bytes, u8* target, u32 target_bytes, u8*, Shared&) {
  if (source_bytes != target_bytes) return false;
  const u32 whole = target_bytes / 16;
  EACH_LANE(lane) {
    for (u32 at = lane; at < whole; at += TEAM) ((Sixteen*)target)[at] = ((const Sixteen*)source)[at];
    if (16 * whole + lane < target_bytes) target[16 * whole + lane] = source[16 * whole + lane];
  }
  return true;
}

}  // namespace none
