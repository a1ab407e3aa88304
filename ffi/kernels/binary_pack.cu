// Packs the signs of x (OUTER, LENGTH, INNER) into words (OUTER, ceil(LENGTH / 32), INNER), near the speed of memory.
//
// Whatever the shape, a thread reads aligned octets of 8 elements and leaves the signs of each in shared memory, as one
// byte of a stream of bits. Words are then cut from the stream at any bit, so ragged rows need no narrow loads. A block
// makes SPAN words: 256, or 248 where up to 7 elements ahead of the first share its octet.
using Bits = BITS;  // The unsigned integer as wide as an element.
constexpr int WORDS = ceil_div(LENGTH, 32), WIDTH = 8 * sizeof(Bits);
constexpr i64 SIZE = i64(OUTER) * LENGTH * INNER, RESULT_SIZE = i64(OUTER) * WORDS * INNER;

struct alignas(WIDTH == 8 ? 8 : 16) Octet {
  u32 words[WIDTH / 4];
};

// Sets the top bit of each element that gives -1: a NaN, whose magnitude lies above INFINITE, or a negative value whose
// magnitude is NORMAL or more. This serves every dtype.
DEVICE u32 mark_minus(u32 word) {
  constexpr u32 ONES = ~0u / Bits(~0u), TOPS = ONES << (WIDTH - 1);
  const u32 magnitudes = word & ~TOPS;
  return (word & (magnitudes + (TOPS - NORMAL * ONES))) | (magnitudes + (~TOPS - INFINITE * ONES));
}

// The top bytes of COUNT marked words' elements, of which there are at most four.
template <int COUNT>
DEVICE u32 top_bytes(const u32* words) {
  if constexpr (COUNT == 1)
    return mark_minus(words[0]);
  else
    return __byte_perm(top_bytes<COUNT / 2>(words), top_bytes<COUNT / 2>(words + COUNT / 2), 0x7531);
}

DEVICE u8 signs(const Octet& octet) {
  const u32 low = top_bytes<WIDTH / 8>(octet.words), high = top_bytes<WIDTH / 8>(octet.words + WIDTH / 8);
  return ((~low >> 4 & 0x08080808) | (~high & 0x80808080)) * 0x00204081 >> 24;  // The product lines up the eight bits.
}

// Reads the octet at element `at`. If that passes `end`, the end of the item, it may pass the end of the buffer too.
DEVICE Octet read_octet(const Bits* x, i64 at, i64 end) {
  if (SIZE % 8 == 0 || at + 8 <= end) return *reinterpret_cast<const Octet*>(x + at);
  Octet octet = {};
#pragma unroll
  for (int j = 0; j < 7; ++j) octet.words[j * WIDTH / 32] |= (at + j < end ? u32(x[at + j]) : 0) << j * WIDTH % 32;
  return octet;
}

DEVICE u32 cut_word(const u32* stream, u32 bit) { return __funnelshift_r(stream[bit / 32], stream[bit / 32 + 1], bit); }

// Along the contiguous axis, a block's elements are one run.
DEVICE void pack_rows(const Bits* x, i64 origin, u32* out, u32 block) {
  __shared__ u32 stream[256 + 1];
  const i64 first = i64(block) * SPAN, begin = origin + first / WORDS * LENGTH + first % WORDS * 32;
  const u32 first_word = first % WORDS, count = min(i64(SPAN), RESULT_SIZE - first);
  auto bit_of = [&](u32 word) { return word / WORDS * LENGTH + (word % WORDS - first_word) * 32 + u32(begin) % 8; };
  Octet octets[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (const u32 at = 8 * (256 * i + threadIdx.x); at < bit_of(first_word + count))
      octets[i] = read_octet(x, (begin & ~7) + at, origin + SIZE);
#pragma unroll
  for (int i = 0; i < 4; ++i) reinterpret_cast<u8*>(stream)[256 * i + threadIdx.x] = signs(octets[i]);
  __syncthreads();
  const u32 word = first_word + threadIdx.x;
  const u32 used = LENGTH % 32 != 0 && word % WORDS == WORDS - 1 ? (1u << LENGTH % 32) - 1 : ~0u;
  if (threadIdx.x < count) out[first + threadIdx.x] = cut_word(stream, bit_of(word)) & used;
}

// Along another axis, they are runs from 32 rows. Each warp cuts 32 x 32 bits and transposes them.
DEVICE void pack_columns(const Bits* x, i64 origin, u32* out, u32 block) {
  constexpr u32 ACROSS = ceil_div(INNER, SPAN);
  __shared__ u32 stream[32][8 + 1];
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, column = block % ACROSS * SPAN, word = block / ACROSS;
  const u32 rows = min(32u, LENGTH - word % WORDS * 32), columns = min(u32(SPAN), INNER - column);
  const i64 begin = origin + (i64(word / WORDS) * LENGTH + word % WORDS * 32) * INNER + column;
  auto lead = [&](u32 row) { return INNER % 8 == 0 ? 0 : (u32(begin) + row * INNER) % 8; };
  Octet octets[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (const u32 row = 8 * i + warp; row < rows && 8 * lane < lead(row) + columns)
      octets[i] = read_octet(x, begin + i64(row) * INNER + int(8 * lane - lead(row)), origin + SIZE);
#pragma unroll
  for (int i = 0; i < 4; ++i) reinterpret_cast<u8*>(stream[8 * i + warp])[lane] = signs(octets[i]);
  __syncthreads();
  u32 bits = lane < rows ? cut_word(stream[lane], lead(lane) + 32 * warp) : 0;
#pragma unroll
  for (int span = 16; span > 0; span /= 2) {  // Lanes swap blocks of span x span bits across the diagonal.
    const u32 low = ~0u / ((1u << span) + 1), kept = lane & span ? ~low : low, other = __shfl_xor_sync(~0u, bits, span);
    bits = (bits & kept) | (__funnelshift_l(other, other, lane & span ? 32 - span : span) & ~kept);
  }
  if (threadIdx.x < columns) out[i64(word) * INNER + column + threadIdx.x] = bits;
}

extern "C" __global__ __launch_bounds__(256) void kernel(const Bits* x, u32* out, const __grid_constant__ Batch batch) {
  const u32 item = blockIdx.x / BLOCKS;
  const i64 origin = batch.item(0, item) * SIZE;
  if constexpr (INNER == 1)
    pack_rows(x, origin, out + item * RESULT_SIZE, blockIdx.x % BLOCKS);
  else
    pack_columns(x, origin, out + item * RESULT_SIZE, blockIdx.x % BLOCKS);
}
