// Yann Collet's XXH3-64 with seed 0, for more than 240 bytes.
//
// What a block of 1 KiB adds to the eight accumulators does not depend on them, so all blocks are summed at once.
// Only the scramble between blocks is serial.
#include "walk.cuh"

constexpr int WORDS = 8, STRIPE_BYTES = 64, STRIPES = 16, BLOCK_BYTES = STRIPES * STRIPE_BYTES;
// Where in the secret the keys of each step begin.
constexpr int LAST_STRIPE_KEYS = 121, SCRAMBLE_KEYS = 128, MERGE_KEYS = 11;
constexpr u64 PRIME_32 = 0x9E3779B1, PRIME_64 = 0x9E3779B185EBCA87, AVALANCHE = 0x165667919E3779F9;

TABLE u64 INITIAL[WORDS] = {
    0xC2B2AE3D,         PRIME_64,   0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
    0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, PRIME_32,
};
TABLE u64 SECRET[24] = {
    0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072,
    0x78E5C0CC4EE679CB, 0x2172FFCC7DD05A82, 0x8E2443F7744608B8, 0x4C263A81E69035E0,
    0xCB00C391BB52283C, 0xA32E531B8B65D088, 0x4EF90DA297486471, 0xD8ACDEA946EF1938,
    0x3F349CE33F76FAA8, 0x1D4F0BC7C7BBDCF9, 0x3159B4CD4BE0518A, 0x647378D9C97E9FC8,
    0xC3EBD33483ACC5EA, 0xEB6313FAFFA081C5, 0x49DAF0B751DD0D17, 0x9E68D429265516D3,
    0xFCA1477D58BE162B, 0xCE31D07AD1B8F88F, 0x280416958F3ACB45, 0x7E404BBBCAFBD7AF,
};

DEVICE u64 key_at(int byte) {
  const int shift = byte % 8 * 8;
  return shift ? SECRET[byte / 8] >> shift | SECRET[byte / 8 + 1] << (64 - shift) : SECRET[byte / 8];
}

// Two neighbouring accumulators, each of which also takes the other's word.
struct Pair {
  u64 even = 0, odd = 0;

  DEVICE void add(u64 even_word, u64 odd_word, u64 even_key, u64 odd_key) {
    even_key ^= even_word, odd_key ^= odd_word;
    even += odd_word + u64(u32(even_key)) * u32(even_key >> 32);
    odd += even_word + u64(u32(odd_key)) * u32(odd_key >> 32);
  }
};

DEVICE u64 unaligned_word(const u8* bytes) {
  u64 word = 0;
#pragma unroll
  for (int at = 0; at < 8; ++at) word |= u64(bytes[at]) << 8 * at;
  return word;
}

// The input is `head` and then `tail`, `length` bytes in all. The last of the `blocks` has 1 to 1024 of them.
KERNEL sum_blocks(const u8* head, i64 head_bytes, const u8* tail, i64 length, i64 blocks, u64* sums) {
  const auto address = [&](i64 at) { return at < head_bytes ? head + at : tail + (at - head_bytes); };
  const auto word_at = [&](i64 at) {
    if (at >= head_bytes || at + 8 <= head_bytes) return unaligned_word(address(at));
    u64 word = 0;
    for (int byte = 0; byte < 8; ++byte) word |= u64(*address(at + byte)) << 8 * byte;
    return word;
  };
  EACH_ITEM(number, blocks * (WORDS / 2)) {
    const i64 start = number / (WORDS / 2) * BLOCK_BYTES;
    const int word = int(number % (WORDS / 2)) * 2;
    const bool is_last = start + BLOCK_BYTES >= length;
    const bool is_split = start < head_bytes && head_bytes < start + BLOCK_BYTES;
    Pair pair;
    if (!is_last && !is_split && u64(address(start)) % 8 == 0) {
      const u64* words = (const u64*)address(start) + word;
#pragma unroll
      for (int stripe = 0; stripe < STRIPES; ++stripe)
        pair.add(words[stripe * WORDS], words[stripe * WORDS + 1], SECRET[stripe + word], SECRET[stripe + word + 1]);
    } else {
      const int stripes = is_last ? int(length - 1 - start) / STRIPE_BYTES : STRIPES;
      for (int stripe = 0; stripe < stripes + is_last; ++stripe) {
        // The last stripe ends with the input, and may overlap the one before it.
        const i64 at = (stripe < stripes ? start + stripe * STRIPE_BYTES : length - STRIPE_BYTES) + 8 * word;
        const int key = (stripe < stripes ? 8 * stripe : LAST_STRIPE_KEYS) + 8 * word;
        pair.add(word_at(at), word_at(at + 8), key_at(key), key_at(key + 8));
      }
    }
    sums[2 * number] = pair.even, sums[2 * number + 1] = pair.odd;
  }
}

// For one team. While eight lanes work through a batch of sums, the team's upper half fetches the next.
KERNEL scramble(const u64* sums, i64 blocks, i64 length, u64* digest) {
  constexpr int BATCH = 256, FETCHERS = TEAM / 2, FETCHES = BATCH * WORDS / FETCHERS;
  SHARED u64 staged[2][BATCH * WORDS];
  SHARED u64 accumulators[WORDS];
  EACH_TEAM(only, 1) {
    EACH_LANE(lane) if (lane < WORDS) accumulators[lane] = INITIAL[lane] + sums[lane];
    int side = 0;
    // The first round only fetches.
    for (i64 first = 1 - BATCH; first < blocks; first += BATCH, side ^= 1) {
      EACH_LANE(lane) {
        if (lane >= FETCHERS) {
          const int own = lane - FETCHERS;
          u64 fetched[FETCHES];
#pragma unroll
          for (int each = 0; each < FETCHES; ++each)
            fetched[each] = sums[least((first + BATCH) * WORDS + each * FETCHERS + own, blocks * WORDS - 1)];
#pragma unroll
          for (int each = 0; each < FETCHES; ++each) staged[side ^ 1][each * FETCHERS + own] = fetched[each];
        } else if (lane < WORDS && first > 0) {
          const u64 key = key_at(SCRAMBLE_KEYS + 8 * lane);
          const int count = int(least<i64>(BATCH, blocks - first));
          u64 value = accumulators[lane];
#pragma unroll 32
          for (int block = 0; block < count; ++block)
            value = (value ^ value >> 47 ^ key) * PRIME_32 + staged[side][block * WORDS + lane];
          accumulators[lane] = value;
        }
      }
    }
    ONE_LANE {
      u64 hash = u64(length) * PRIME_64;
      for (int word = 0; word < WORDS; word += 2) {
        const u64 one = accumulators[word] ^ key_at(MERGE_KEYS + 8 * word);
        const u64 other = accumulators[word + 1] ^ key_at(MERGE_KEYS + 8 * word + 8);
        hash += one * other ^ high_product(one, other);
      }
      hash = (hash ^ hash >> 37) * AVALANCHE;
      *digest = hash ^ hash >> 32;
    }
  }
}
