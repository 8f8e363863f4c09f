// A Huffman code for a block's literals, and its description (RFC 8878, 4.2.1). Each lane has one byte value.
#pragma once
#include "encode_fse.cuh"
#include "encode_tree.cuh"

namespace encode {

static_assert(TEAM == 256, "a lane for each value of a byte");

struct Huffman {
  static constexpr u32 LONGEST = 11;

  u32 counts[256];
  u16 codes[256];  // above four bits of length
  Note<224> description;  // empty if the format has none for this code
  u16 sums[512];  // of the leaves, rarest first, and from 256 on of the inner nodes
  u8 parents[512], sorted[256], weights[256];
  u32 of_length[LONGEST + 1], next_code[LONGEST + 1];
  Fse<LONGEST + 1, 6> fse;

  // For two or more `used` values, of which `last` is the highest.
  DEVICE void build(u32 used, u32 last) {
    EACH_LANE(value) {
      const u32 count = counts[value];
      weights[value] = 0;
      if (value <= LONGEST) of_length[value] = fse.counts[value] = 0;
      if (count) {
        u32 rank = used - 1 - last;  // the unused values come first
        for (u32 other = 0; other <= last; ++other) rank += counts[other] < count + (other < u32(value));
        sorted[rank] = u8(value), sums[rank] = u16(count);
      }
    }
    ONE_LANE join_leaves<256>(sums, parents, used);
    EACH_LANE(leaf) {
      if (u32(leaf) < used) {
        u32 length = 1;
        for (u32 node = parents[leaf]; node != used - 2 && length < LONGEST; node = parents[256 + node]) ++length;
        atomic_add(&of_length[length], 1);
      }
    }
    ONE_LANE limit_lengths<LONGEST>(of_length);
    u32 longest = LONGEST;
    while (!of_length[longest]) --longest;
    EACH_LANE(leaf) {
      if (u32(leaf) < used) {
        u32 length = longest;
        for (u32 passed = of_length[length]; passed <= u32(leaf); passed += of_length[length]) --length;
        weights[sorted[leaf]] = u8(longest + 1 - length);
        if (sorted[leaf] != last) atomic_add(&fse.counts[longest + 1 - length], 1);
      }
      if (leaf == 0) fse.counts[0] = last + 1 - used;
    }
    EACH_LANE(lane) {
      if (lane == 0) assign_codes(longest, last);
      if (lane == 32) describe(last);
    }
  }

  DEVICE void assign_codes(u32 longest, u32 last) {
    for (u32 length = longest, code = 0; length; --length) {
      next_code[length] = code;
      code = (code + of_length[length]) / 2;
    }
    for (u32 value = 0; value <= last; ++value) {
      const u32 length = longest + 1 - weights[value];
      if (length <= longest) codes[value] = u16(next_code[length]++ << 4 | length);
    }
  }

  // The weights of the values before the last, as FSE with two states in turn, or as four bits each.
  DEVICE void describe(u32 count) {
    const u32 plain = count <= 128 ? 1 + (count + 1) / 2 : 129;
    if (count > 8) {
      const bool is_uniform = fse.counts[weights[0]] == count;  // the stream's end needs states that read bits
      fse.counts[0] += is_uniform;
      fse.normalize(count + is_uniform, 6);
      fse.build();
      NoteWriter writer(description.bytes + 1);
      fse.describe(writer);
      u32 state = fse.first_state(weights[count - 1]), other = fse.first_state(weights[count - 2]);
      for (u32 value = count - 2; value--;) {
        u32 next = state;
        const u32 bits = fse.step(next, weights[value]);
        writer.put(low_bits(state, bits), bits);
        state = other, other = next;
      }
      writer.put(state, fse.log), writer.put(other, fse.log), writer.put(1, 1);
      description.bytes[0] = u8(writer.finish());
      description.size = 1 + writer.size;
      if (1 + writer.size < plain) return;
    }
    description.size = 0;
    if (count > 128) return;
    description.size = plain, description.bytes[0] = u8(127 + count);
    for (u32 value = 0; value < count; value += 2) {
      description.bytes[1 + value / 2] = u8(weights[value] << 4 | (value + 1 < count ? weights[value + 1] : 0));
    }
  }
};

}  // namespace encode
