// A frame of Blosc 1 around Zstandard or LZ4, from c-blosc's description of its chunks.
#pragma once
#include "lz4.cuh"
#include "zstd.cuh"

namespace blosc {

constexpr u32 HEADER_BYTES = 16, FORMAT_VERSION = 2, CODEC_VERSION = 1;
constexpr u32 MOST_BLOCK_BYTES = 1 << 29, MOST_SPLITS = 16, LEAST_SPLIT_BYTES = 128;

enum Flag : u32 { BYTE_SHUFFLE = 1, STORED = 2, BIT_SHUFFLE = 4, RESERVED = 8, UNSPLIT = 16 };
enum Codec : u32 { LZ4 = 1, ZSTD = 4 };

union Shared {
  zstd::Shared zstd;
  lz4::Shared lz4;
};

// The source has the first byte of every item, then the second, and so on.
DEVICE void unshuffle_bytes(u8* target, const u8* source, u32 items, u32 item_bytes) {
  if (item_bytes & (item_bytes - 1)) {
    byte_runs::generate<8>(target, items * item_bytes,
                           [=](u32 at) { return source[at % item_bytes * items + at / item_bytes]; });
  } else {
    const u32 log = trailing_zeros(item_bytes);
    byte_runs::generate(target, items * item_bytes,
                        [=](u32 at) { return source[(at & (item_bytes - 1)) * items + (at >> log)]; });
  }
}

// Of 8 x 8 bits, by swaps of ever larger squares (Warren, Hacker's Delight, 7-3).
DEVICE u64 transposed(u64 bits) {
  const auto swap = [&](u64 mask, int distance) {
    const u64 difference = (bits ^ bits >> distance) & mask;
    bits ^= difference | difference << distance;
  };
  swap(0x00AA00AA00AA00AA, 7), swap(0x0000CCCC0000CCCC, 14), swap(0x00000000F0F0F0F0, 28);
  return bits;
}

// Likewise by bits, as in Masui's Bitshuffle. A lane restores one byte of eight items.
DEVICE void unshuffle_bits(u8* target, const u8* source, u32 items, u32 item_bytes) {
  const u32 groups = items / 8;
  EACH_LANE(lane) {
    for (u32 at = lane; at < groups * item_bytes; at += TEAM) {
      const u32 group = at / item_bytes, byte = at % item_bytes;
      u64 bits = 0;
      UNROLLED for (u32 bit = 0; bit < 8; ++bit) bits |= u64(source[(8 * byte + bit) * groups + group]) << 8 * bit;
      bits = transposed(bits);
      UNROLLED for (u32 item = 0; item < 8; ++item) {
        target[(8 * group + item) * item_bytes + byte] = u8(bits >> 8 * item);
      }
    }
  }
}

// Each stream follows its length, and is stored as it is if that is its share of the block.
DEVICE bool decode_streams(zstd::Input input, u32 codec, u32 streams, u8* target, u32 size, u8* scratch,
                           Shared& shared) {
  if (size % streams) return false;
  const u32 share = size / streams;
  for (u32 done = 0; done < size; done += share) {
    if (input.size < 4) return false;
    const u32 length = byte_runs::little_endian(input.take(4).bytes);
    if (length > input.size) return false;
    const u8* stream = input.take(length).bytes;
    if (length == share) {
      byte_runs::copy(target + done, stream, share);
    } else if (codec == ZSTD ? !zstd::decode(stream, length, target + done, share, scratch, shared.zstd)
                             : !lz4::decode(stream, length, target + done, share, scratch, shared.lz4)) {
      return false;
    }
  }
  return true;
}

// `scratch` holds a shuffled block, and after it Zstandard's scratch.
DEVICE bool decode(const u8* source, u32 source_bytes, u8* target, u32 target_bytes, u8* scratch, Shared& shared) {
  using byte_runs::little_endian;
  if (source_bytes < HEADER_BYTES || greatest(source_bytes, target_bytes) > byte_runs::MOST_BYTES) return false;
  const u32 flags = source[2], codec = flags >> 5, item_bytes = source[3], block_bytes = little_endian(source + 8);
  if (source[0] != FORMAT_VERSION || source[1] != CODEC_VERSION || (codec != LZ4 && codec != ZSTD)) return false;
  if (flags & RESERVED || (flags & BYTE_SHUFFLE && flags & BIT_SHUFFLE)) return false;
  if (little_endian(source + 4) != target_bytes || little_endian(source + 12) != source_bytes) return false;
  if (!item_bytes || !block_bytes || block_bytes > least(target_bytes, MOST_BLOCK_BYTES)) return false;
  if (flags & STORED) {
    if (source_bytes != HEADER_BYTES + target_bytes) return false;
    byte_runs::copy(target, source + HEADER_BYTES, target_bytes);
    return true;
  }

  const u32 blocks = (target_bytes + block_bytes - 1) / block_bytes;
  if (blocks > (source_bytes - HEADER_BYTES) / 4) return false;
  const bool is_split =
      !(flags & UNSPLIT) && item_bytes <= MOST_SPLITS && block_bytes / item_bytes >= LEAST_SPLIT_BYTES;
  for (u32 block = 0; block < blocks; ++block) {
    const u32 start = little_endian(source + HEADER_BYTES + 4 * block);
    if (start < HEADER_BYTES + 4 * blocks || start > source_bytes) return false;
    u8* restored = target + block * block_bytes;
    const u32 size = least(block_bytes, target_bytes - block * block_bytes), items = size / item_bytes;
    const bool by_bytes = flags & BYTE_SHUFFLE && item_bytes > 1, by_bits = flags & BIT_SHUFFLE && items % 8 == 0;
    const u32 streams = is_split && size == block_bytes ? item_bytes : 1;
    u8* shuffled = by_bytes || by_bits ? scratch : restored;
    if (!decode_streams({source + start, source_bytes - start}, codec, streams, shuffled, size, scratch + size,
                        shared)) {
      return false;
    }
    if (by_bytes) unshuffle_bytes(restored, shuffled, items, item_bytes);
    if (by_bits) unshuffle_bits(restored, shuffled, items, item_bytes);
    const u32 whole = items * item_bytes;
    if (by_bytes || by_bits) {
      byte_runs::generate<1>(restored + whole, size - whole, [=](u32 at) { return shuffled[whole + at]; });
    }
  }
  return true;
}

}  // namespace blosc
