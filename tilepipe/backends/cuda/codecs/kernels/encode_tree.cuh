// The steps toward a Huffman code that one lane takes, whatever the format.
#pragma once
#include "team.cuh"

namespace encode {

// Van Leeuwen's two queues: the inner nodes arise in order of weight. Both arrays have the leaves, rarest first, and
// from `LEAVES` on the inner nodes.
template <u32 LEAVES, class Node>
DEVICE void join_leaves(u16* sums, Node* parents, u32 used) {
  constexpr u32 NONE = ~0u;
  u32 leaf = 0, inner = 0, leaf_sum = sums[0], inner_sum = NONE;
  for (u32 node = 0; node + 1 < used; ++node) {
    u32 sum = 0;
    for (int child = 0; child < 2; ++child) {
      if (leaf_sum <= inner_sum) {
        sum += leaf_sum, parents[leaf++] = Node(node);
        leaf_sum = leaf < used ? sums[leaf] : NONE;
      } else {
        sum += inner_sum, parents[LEAVES + inner++] = Node(node);
        inner_sum = inner < node ? sums[LEAVES + inner] : NONE;
      }
    }
    sums[LEAVES + node] = u16(sum);
    if (inner == node) inner_sum = sum;
  }
}

// Codes that were cut to the limit overfill the tree. Each turn moves one of them beside a shorter code.
template <u32 LONGEST>
DEVICE void limit_lengths(u32* of_length) {
  u32 filled = 0;
  for (u32 length = 1; length <= LONGEST; ++length) filled += of_length[length] << (LONGEST - length);
  for (; filled > 1 << LONGEST; --filled) {
    u32 length = LONGEST - 1;
    while (!of_length[length]) --length;
    --of_length[length], of_length[length + 1] += 2, --of_length[LONGEST];
  }
}

}  // namespace encode
