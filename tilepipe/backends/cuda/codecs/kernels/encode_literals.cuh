// A block's literals section (RFC 8878, 3.1.1.3.1). Each lane codes the bytes of its segment that no match covers.
#pragma once
#include "encode_huffman.cuh"
#include "encode_matches.cuh"

namespace encode {

// Of a block, and of its literals.
enum Form : u32 { RAW, RLE, COMPRESSED };

struct Literals {
  struct Shared {
    Huffman huffman;
    u32 matched[MOST_WORDS];  // a bit for each byte
    u32 borders[5];  // the bits of all the codes before each stream
    u32 last;  // the highest value
  };

  const Block& block;
  Shared& shared;
  Form form = RAW;
  u32 count = 0, size = 0, streams = 1, in_stream = 0;
  PerLane<u32> before, own, bits_before, own_bits;

  DEVICE Literals(const Block& block, Shared& shared) : block(block), shared(shared) {}

  template <bool BACKWARDS, class Visit>
  DEVICE void visit(u32 lane, Visit visitor) const {
#pragma unroll 1
    for (u32 turn = 0; turn < SEGMENT / 16; ++turn) {
      const u32 group = lane * (SEGMENT / 16) + (BACKWARDS ? SEGMENT / 16 - 1 - turn : turn);
      if (16 * group >= block.size) continue;
      const u32 wanted = (~shared.matched[group / 2] & block.within(group / 2)) >> group % 2 * 16 & 0xFFFF;
      if (!wanted) continue;
      const Sixteen bytes = ((const Sixteen*)block.bytes)[group];
      const u64 low = u64(bytes.words[1]) << 32 | bytes.words[0], high = u64(bytes.words[3]) << 32 | bytes.words[2];
      u64 half = BACKWARDS ? high : low;
#pragma unroll 1
      for (u32 side = 0; side < 2; ++side, half = BACKWARDS ? low : high) {
        const u32 flags = wanted >> 8 * (BACKWARDS ? 1 - side : side);
#pragma unroll
        for (int step = 0; step < 8; ++step) {
          const int at = BACKWARDS ? 7 - step : step;
          if (flags >> at & 1) visitor(u32(half >> 8 * at) & 255);
        }
      }
    }
  }

  // Chooses the form, and works the size out.
  DEVICE void plan(u32* sums) {
    Huffman& huffman = shared.huffman;
    EACH_LANE(lane) huffman.counts[lane] = 0;
    EACH_LANE(lane) {
      u32 seen = 0;
      visit<false>(lane, [&](u32 value) { ++seen, atomic_add(&huffman.counts[value], 1); });
      before[lane] = own[lane] = seen;
      if (lane == 0) shared.last = 0;
    }
    count = team_sum(before, sums);
    PerLane<u32> is_used, least_bits;
    EACH_LANE(value) {
      is_used[value] = huffman.counts[value] != 0;
      least_bits[value] = information(huffman.counts[value], count);
      if (is_used[value]) atomic_max(&shared.last, value);
    }
    const u32 used = team_sum(is_used, sums), least_bytes = team_sum(least_bits, sums) / (8 * BIT);
    form = used == 1 ? RLE : RAW;
    size = plain_header_size() + (used == 1 ? 1 : count);
    if (used < 2 || least_bytes + count / 128 + 4 >= count) return;

    huffman.build(used, shared.last);
    if (!huffman.description.size) return;
    EACH_LANE(lane) {
      u32 bits = 0;
      visit<false>(lane, [&](u32 value) { bits += huffman.codes[value] & 15; });
      bits_before[lane] = own_bits[lane] = bits;
    }
    const u32 all_bits = team_sum(bits_before, sums);
    streams = count < 1024 ? 1 : 4, in_stream = (count + streams - 1) / streams;
    EACH_LANE(lane) {
      if (lane == 0) shared.borders[0] = 0, shared.borders[streams] = all_bits;
      const u32 stream = (before[lane] + in_stream - 1) / in_stream, border = stream * in_stream;
      if (stream > 0 && stream < streams && border < before[lane] + own[lane]) {
        u32 number = before[lane], bits = bits_before[lane];
        visit<false>(lane, [&](u32 value) { bits += number++ < border ? huffman.codes[value] & 15 : 0; });
        shared.borders[stream] = bits;
      }
    }
    if (stream_start(streams) < size) form = COMPRESSED, size = stream_start(streams);
  }

  DEVICE u32 plain_header_size() const { return count < 32 ? 1 : count < 4096 ? 2 : 3; }
  DEVICE u32 header_size() const { return count < 1024 ? 3 : count < 16384 ? 4 : 5; }
  DEVICE u32 stream_bits(u32 stream) const { return shared.borders[stream + 1] - shared.borders[stream]; }
  DEVICE u32 stream_start(u32 stream) const {
    u32 start = header_size() + shared.huffman.description.size + 2 * (streams - 1);
    for (u32 earlier = 0; earlier < stream; ++earlier) start += stream_bits(earlier) / 8 + 1;
    return start;
  }

  DEVICE void write(u32* out) const {
    EACH_LANE(lane) form == COMPRESSED ? write_codes(lane, out) : write_plain(lane, out);
  }

  DEVICE void write_plain(u32 lane, u32* out) const {
    const u32 header = plain_header_size();
    if (lane == 0) put_at(out, 0, form | (header == 1 ? count << 3 : (2 * header - 3) << 2 | count << 4), 8 * header);
    if (lane == 0 && form == RLE) put_at(out, 8 * header, shared.last, 8);
    if (form == RLE) return;
    BitWriter writer(out, 8 * (header + before[lane]));
    visit<false>(lane, [&](u32 value) { writer.put(value, 8); });
    writer.finish();
  }

  DEVICE void write_codes(u32 lane, u32* out) const {
    const Huffman& huffman = shared.huffman;
    const u32 header = header_size(), width = 4 * header - 2;
    if (lane == 0) {
      put_at(out, 0, COMPRESSED | (streams == 1 ? 0 : header - 2) << 2 | count << 4, 4 + width);
      put_at(out, 4 + width, size - header, width);
    }
    huffman.description.copy(lane, out, header);
    const u32 jumps = header + huffman.description.size;
    if (lane + 1 < streams) put_at(out, 8 * (jumps + 2 * lane), stream_bits(lane) / 8 + 1, 16);
    if (lane < streams) put_at(out, 8 * stream_start(lane) + stream_bits(lane), 1, 1);
    if (!own[lane]) return;

    // A stream holds its last literal first. It is longer than a segment, so a lane writes into two at most.
    const u32 end = before[lane] + own[lane], stream = (end - 1) / in_stream;
    const u32 after = shared.borders[stream + 1] - bits_before[lane] - own_bits[lane];
    const u32 earlier_start = stream ? stream_start(stream - 1) : 0;
    u32 left = end - stream * in_stream;
    BitWriter writer(out, 8 * stream_start(stream) + after);
    visit<true>(lane, [&](u32 value) {
      if (left-- == 0) writer.finish(), writer = BitWriter(out, 8 * earlier_start);
      const u32 code = huffman.codes[value];
      writer.put(code >> 4, code & 15);
    });
    writer.finish();
  }
};

}  // namespace encode
