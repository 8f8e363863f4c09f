// One Zstandard frame without a dictionary (RFC 8878). Where releases of libzstd differ from each other or from the RFC
// in what they refuse, this follows the strictest. Source and target may begin at any byte of an aligned buffer.
#pragma once
#include "xxh64.cuh"
#include "zstd_huffman.cuh"
#include "zstd_sequences.cuh"

namespace zstd {

constexpr u32 MAGIC = 0xFD2FB528, MOST_BLOCK_BYTES = 1 << 17;
constexpr u32 LARGEST_WINDOW = 1 << 27;  // libzstd's default limit for a stream

enum BlockType : u32 { RAW, RUN, COMPRESSED, TREELESS };  // the last only for literals

struct Shared {
  HuffmanTable huffman;
  SequenceTables tables;
  sequences::Shared executor;
  union {
    HuffmanWeights weights;
    HuffmanStreams streams;
    TableDescriptions descriptions;
    SequenceReader reader;
    xxh64::Shared checksum;
  };
};

struct Frame {
  sequences::Output output;
  bool has_checksum, has_huffman_table, has_sequence_tables;
};

DEVICE bool read_frame_header(Input& input, u32 content_bytes, Frame& frame) {
  if (input.size < 6 || byte_runs::little_endian(input.take(4).bytes) != MAGIC) return false;
  const u32 flags = *input.take(1).bytes;
  if (flags & 0b1011) return false;  // a reserved bit, or a dictionary
  const bool is_one_segment = flags & 32;
  u64 window = content_bytes;
  if (!is_one_segment) {
    const u32 descriptor = *input.take(1).bytes;
    window = u64(8 + descriptor % 8) << (7 + descriptor / 8);
  }
  const u32 size_bytes = flags >> 6 ? 1u << (flags >> 6) : is_one_segment;
  if (window > LARGEST_WINDOW || size_bytes > input.size) return false;
  const u64 size =
      byte_runs::little_endian<u64>(input.take(size_bytes).bytes, size_bytes) + (size_bytes == 2 ? 256 : 0);
  frame.has_checksum = flags & 4, frame.output.largest_offset = u32(window);
  return !size_bytes || size == content_bytes;
}

// Raw literals stay where they are. Others go to `scratch`, or straight to the output if no sequences follow.
DEVICE bool decode_literals(Input& block, Input& literals, Frame& frame, u8* scratch, Shared& shared) {
  const u32 type = block.bits(0, 2), format = block.bits(2, 2);
  const bool is_coded = type >= COMPRESSED;
  const u32 first_bit = is_coded || format & 1 ? 4 : 3;
  const u32 width = is_coded ? 6 + 4 * greatest(format, 1u) : format & 1 ? 8 + 4 * format : 5;
  const u32 header_bytes = (first_bit + (is_coded ? 2 : 1) * width) / 8;
  if (header_bytes > block.size) return false;
  const u64 sizes = byte_runs::little_endian<u64>(block.take(header_bytes).bytes, header_bytes) >> first_bit;
  const u32 count = low_bits(u32(sizes), width), size = is_coded ? u32(sizes >> width) : type == RUN ? 1 : count;
  if (size >= block.size || count > frame.output.limit - frame.output.written) return false;
  Input input = block.take(size);
  u8* target = *block.bytes ? scratch : frame.output.bytes + frame.output.written;
  literals = {type == RAW ? input.bytes : target, count};
  if (type == RUN) byte_runs::fill(target, *input.bytes, count);
  if (!is_coded) return true;
  if (type == COMPRESSED) frame.has_huffman_table = read_huffman_table(input, shared.huffman, shared.weights);
  return frame.has_huffman_table &&
         decode_huffman(input, format ? 4 : 1, target, count, shared.huffman, shared.streams);
}

// Leaves in `literals` those that end the block.
DEVICE bool decode_block(Input block, Input& literals, Frame& frame, u8* scratch, Shared& shared) {
  if (block.size < 3 || block.size >= MOST_BLOCK_BYTES) return false;
  if (!decode_literals(block, literals, frame, scratch, shared)) return false;
  const u32 first = *block.take(1).bytes, more_bytes = first == 255 ? 2 : first / 128;
  if (!first) return !block.size;
  if (more_bytes > block.size) return false;
  const u32 more = block.take(more_bytes).bits(0, 16);
  const u32 count = first < 128 ? first : first < 255 ? (first - 128) * 256 + more : 0x7F00 + more;
  if (!count || !read_sequence_tables(block, frame.has_sequence_tables, shared.tables, shared.descriptions)) {
    return false;
  }
  frame.has_sequence_tables = true;
  return decode_sequences(block, count, literals, frame.output, shared.tables, shared.reader, shared.executor);
}

// Such a frame may be sound, but the TIFF reader takes it for one whose end was never written (stream_ends.py).
DEVICE bool ends_in_many_zeros(Input input) {
  const u32 many = greatest(256u, input.size / 4) + 1;
  if (many > input.size) return false;
  PerLane<bool> is_set;
  for (u32 done = 0; done < many; done += TEAM) {
    EACH_LANE(lane) is_set[lane] = done + lane < many && input.bytes[input.size - 1 - done - lane];
    if (ballot(is_set)) return false;
  }
  return true;
}

// `scratch` holds a block's literals, which are no more than `target_bytes`.
DEVICE bool decode(const u8* source, u32 source_bytes, u8* target, u32 target_bytes, u8* scratch, Shared& shared) {
  Input input{source, source_bytes};
  Frame frame{{target, 0, 0, 0}, false, false, false};
  sequences::Output& output = frame.output;
  if (target_bytes > byte_runs::MOST_BYTES || ends_in_many_zeros(input)) return false;
  if (!read_frame_header(input, target_bytes, frame)) return false;
  const u32 most_block_bytes = least(output.largest_offset, MOST_BLOCK_BYTES);
  ONE_LANE shared.tables.recent = {1, 4, 8};

  for (bool is_last = false; !is_last;) {
    if (input.size < 3) return false;
    const u32 header = byte_runs::little_endian(input.take(3).bytes, 3), type = header >> 1 & 3, size = header >> 3;
    const u32 stored_bytes = type == RUN ? 1 : size;
    is_last = header & 1;
    if (type > COMPRESSED || size > most_block_bytes || stored_bytes > input.size) return false;
    output.limit = least(target_bytes, output.written + most_block_bytes);
    const Input block = input.take(stored_bytes);
    Input rest{block.bytes, size};
    if (type == COMPRESSED && !decode_block(block, rest, frame, scratch, shared)) return false;
    if (rest.size > output.limit - output.written) return false;
    u8* end = target + output.written;
    if (type == RUN) {
      byte_runs::fill(end, *block.bytes, size);
    } else if (rest.bytes != end) {
      byte_runs::copy(end, rest.bytes, rest.size);
    }
    output.written += rest.size;
  }

  if (output.written != target_bytes || input.size != (frame.has_checksum ? 4 : 0)) return false;
  return !frame.has_checksum ||
         u32(xxh64::hash_of(target, target_bytes, shared.checksum)) == byte_runs::little_endian(input.bytes);
}

}  // namespace zstd
