// Finds, for each byte of a block, where its four bytes came before. Deflate has one code for all the bytes of a value,
// so its literals are dear, and even such short and far matches may pay.
#pragma once
#include "encode_deflate_tokens.cuh"

namespace encode {

// From any address. It reads up to three bytes before them and four after.
DEVICE u32 four_bytes(const u8* at) {
  const u32 past = u32(u64(at) % 4);
  const u32* words = (const u32*)(at - past);
  return funnel(words[0], words[1], 8 * past);
}

struct Recurrences {
  static constexpr u32 SLOTS = 10240, TAG_BITS = 15, HISTORY = 16384;

  // Above some bits of a key's hash, its first place in the last batch that had it. Places count from TEAM at the
  // start of the history, and backwards within a batch, so that the greatest entry is the one to keep.
  u32 seen[SLOTS];

  DEVICE u32* slot_of(u32 hash) { return &seen[(hash >> 16) * SLOTS >> 16]; }

  DEVICE void enter(u32 at, u32 hash) {
    if (hash) atomic_max(slot_of(hash), ((at + TEAM) ^ (TEAM - 1)) << TAG_BITS | low_bits(hash >> 3, TAG_BITS));
  }

  DEVICE u32 distance_from(u32 at, u32 hash) {
    const u32 entry = hash ? *slot_of(hash) : 0, distance = at + TEAM - (entry >> TAG_BITS ^ (TEAM - 1));
    return entry && !low_bits(entry ^ hash >> 3, TAG_BITS) && distance <= WINDOW ? distance : 0;
  }

  // Gives each byte's cell a distance that is likely to match, or 0, in whole batches of TEAM. The lanes look a batch
  // up before and after they enter it, so their order does not matter.
  DEVICE void find(const Block& block, u32 pixel, u16* cells) {
    const u32 history = least(block.before, +HISTORY), before = block.before - history, size = history + block.size;
    const u8* bytes = block.bytes - history;
    // 0 for none. Runs are left to the matcher, or all lanes would crowd into one slot.
    const auto hash_at = [&](u32 at) {
      if (at + 4 > size) return 0u;
      const u32 key = four_bytes(bytes + at);
      return before + at >= pixel && key == four_bytes(bytes + at - pixel) ? 0 : key * 0x9E3779B1 | 1;
    };
    EACH_LANE(lane) {
      for (u32 slot = lane; slot < SLOTS; slot += TEAM) seen[slot] = 0;
    }
    EACH_LANE(lane) {
      for (u32 at = lane; at < history; at += TEAM) enter(at, hash_at(at));
    }
    PerLane<u32> hashes, farther;
    const auto look_ahead = [&](u32 lane, u32 at) { farther[lane] = distance_from(at, hashes[lane] = hash_at(at)); };
    EACH_LANE(lane) look_ahead(lane, history + lane);
    for (u32 first = history; first < size; first += TEAM) {
      EACH_LANE(lane) enter(first + lane, hashes[lane]);
      EACH_LANE(lane) {
        const u32 near = distance_from(first + lane, hashes[lane]);
        cells[first + lane - history] = u16(near ? near : farther[lane]);
        look_ahead(lane, first + TEAM + lane);
      }
    }
  }
};

// A bit for each of 32 cells that has a distance.
DEVICE u32 filled_cells(const u16* cells) {
  u32 bits = 0;
#pragma unroll
  for (u32 group = 0; group < 4; ++group) {
    const Sixteen eight = ((const Sixteen*)cells)[group];
#pragma unroll
    for (u32 cell = 0; cell < 8; ++cell) {
      bits |= u32(u16(eight.words[cell / 2] >> cell % 2 * 16) != 0) << (8 * group + cell);
    }
  }
  return bits;
}

}  // namespace encode
