// A team of 32 reads a piece of a chunk up to the first ITEM that differs from `bits`, which is seldom far.
#include "team.cuh"

using Item = ITEM;
constexpr int LANE_ITEMS = 8;

KERNEL find_content(const Item* chunks, i64 count, i64 chunk_items, i64 pieces, i64 piece_items, i64 bits,
                    u8* is_blank) {
  EACH_TEAM(number, count * pieces) {
    const i64 chunk = number / pieces, first = number % pieces * piece_items;
    const Item* items = chunks + chunk * chunk_items + first;
    const int length = int(least(piece_items, chunk_items - first));
    bool has_content = false;
    for (int start = 0; start < length && !has_content; start += LANE_ITEMS * TEAM) {
      PerLane<bool> differs;
      EACH_LANE(lane) {
        Item difference = 0;
#pragma unroll
        for (int each = 0; each < LANE_ITEMS; ++each)
          difference |= items[least(start + each * TEAM + lane, length - 1)] ^ Item(bits);
        differs[lane] = difference != 0;
      }
      has_content = ballot(differs) != 0;
    }
    // Teams that share a chunk can only store the same byte, and none reads it.
    ONE_LANE if (has_content) is_blank[chunk] = false;
  }
}
