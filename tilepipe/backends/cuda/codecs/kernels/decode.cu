// A team decodes a chunk with the decoder that CODEC names, whose header has
//
//   struct Shared;
//   DEVICE bool decode(const u8* source, u32 source_bytes, u8* target, u32 target_bytes, u8* scratch, Shared&);
//
// It gives true only for a sound stream of just `target_bytes`. Whatever the stream, it ends, and keeps to its buffers.
// `source` and `target` begin at multiples of 16, and `source` may be read up to the next one after its end.
#include "team.cuh"

#define QUOTED(text) #text
#define HEADER_OF(codec) QUOTED(codec.cuh)
#include HEADER_OF(CODEC)

struct Chunk {
  i64 source, source_bytes, target, target_bytes;
};

KERNEL decode(const Chunk* chunks, i64 count, const u8* encoded, u8* decoded, u8* scratch, i64 scratch_bytes,
              u8* is_decoded) {
  SHARED CODEC::Shared shared;
  EACH_TEAM(number, count) {
    const Chunk chunk = chunks[number];
    const bool is_sound = CODEC::decode(encoded + chunk.source, u32(chunk.source_bytes), decoded + chunk.target,
                                        u32(chunk.target_bytes), scratch + number * scratch_bytes, shared);
    ONE_LANE is_decoded[number] = is_sound;
  }
}
