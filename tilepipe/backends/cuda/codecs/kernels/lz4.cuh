// One block of Collet's LZ4, from its format's description. Source and target may begin at any byte.
#pragma once
#include "sequences.cuh"

namespace lz4 {

constexpr u32 WINDOW_BYTES = 512, LEAST_MATCH_BYTES = 4;
// A block ends with so many literals, and its last match starts so far from the end.
constexpr u32 LAST_LITERALS = 5, LAST_MATCH_MARGIN = 12;

enum Progress : u32 { UNDER_WAY, FINISHED, UNSOUND };

struct Shared {
  u8 window[WINDOW_BYTES];
  sequences::Sequence batch[TEAM];
  u32 count, next, progress;
  sequences::Shared executor;
};

// One lane's work. The bytes from `window_start` are at hand in shared memory.
struct Parser {
  const u8 *source, *window;
  u32 size, window_start, next, room;

  DEVICE u32 byte() {
    const u32 at = next++;
    return at - window_start < WINDOW_BYTES ? window[at - window_start] : source[at];
  }

  // More than the room, if it does not end.
  DEVICE u32 length(u32 nibble) {
    u32 sum = nibble;
    for (u32 part = nibble == 15 ? 255 : 0; part == 255; sum += part) {
      if (next == size || sum > room) return room + 1;
      part = byte();
    }
    return sum;
  }

  DEVICE Progress read(sequences::Sequence& sequence) {
    if (next == size) return UNSOUND;
    const u32 token = byte(), literal_bytes = length(token >> 4);
    if (literal_bytes > least(room, size - next)) return UNSOUND;
    sequence = {next, literal_bytes, 0, 0};
    next += literal_bytes, room -= literal_bytes;
    if (next == size) return room || token & 15 ? UNSOUND : FINISHED;
    if (room < LAST_MATCH_MARGIN || size - next < 3 + LAST_LITERALS) return UNSOUND;
    sequence.offset = byte();
    sequence.offset |= byte() << 8;
    sequence.match_bytes = LEAST_MATCH_BYTES + length(token & 15);
    if (sequence.match_bytes > room - LAST_LITERALS) return UNSOUND;
    room -= sequence.match_bytes;
    return UNDER_WAY;
  }
};

DEVICE bool decode(const u8* source, u32 source_bytes, u8* target, u32 target_bytes, u8*, Shared& shared) {
  if (greatest(source_bytes, target_bytes) > byte_runs::MOST_BYTES) return false;
  sequences::Output output{target, 0, target_bytes, 0xFFFF};
  for (u32 next = 0;; next = shared.next) {
    byte_runs::copy(shared.window, source + next, least(source_bytes - next, WINDOW_BYTES));
    ONE_LANE {
      Parser parser{source, shared.window, source_bytes, next, next, target_bytes - output.written};
      u32 count = 0, progress = UNDER_WAY;
      while (count < TEAM && progress == UNDER_WAY) {
        sequences::Sequence sequence{};
        progress = parser.read(sequence);
        shared.batch[count++] = sequence;
      }
      shared.count = count, shared.next = parser.next, shared.progress = progress;
    }
    if (shared.progress == UNSOUND) return false;
    PerLane<sequences::Sequence> batch;
    EACH_LANE(lane) batch[lane] = u32(lane) < shared.count ? shared.batch[lane] : sequences::Sequence{};
    if (!sequences::execute(batch, source, output, shared.executor)) return false;
    if (shared.progress == FINISHED) return true;
  }
}

}  // namespace lz4
