// Decodes the streams on standard input, each from and into memory of just the size that a decoder may touch.
// In: three 64-bit sizes (source, target, scratch) and the stream. Out: 1 and the decoded bytes, or 0.
#include <cstdio>
#include <cstdlib>

#include "decode.cu"

int main() {
  for (i64 sizes[3]; fread(sizes, sizeof sizes, 1, stdin) == 1;) {
    u8 *source = (u8*)malloc((sizes[0] + 15) / 16 * 16), *target = (u8*)malloc(sizes[1]);
    u8 *scratch = (u8*)malloc(sizes[2]), is_decoded;
    if (fread(source, 1, sizes[0], stdin) != u64(sizes[0])) return 1;
    const Chunk chunk{0, sizes[0], 0, sizes[1]};
    decode(&chunk, 1, source, target, scratch, sizes[2], &is_decoded);
    putchar(is_decoded);
    if (is_decoded) fwrite(target, 1, sizes[1], stdout);
    free(source), free(target), free(scratch);
  }
}
