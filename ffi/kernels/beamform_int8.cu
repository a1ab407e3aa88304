// Beams of int8 voltages (sample, pol, antenna, 2) and int8 weights (beam, pol, antenna, 2) on tensor cores, exact in
// int32, with any detector of detect.cuh. WGMMA chooses between wgmma and mma.sync, whose fragments are alike.
//
// A block keeps the weights of PASSES times WIDTH beams in shared memory. Each warp streams its own samples through
// registers (beam_rows.cuh) and multiplies them by all of those weights, WIDTH beams a pass. A tile's rows are windows,
// so summing over time is element-wise and beam voltages never leave the registers. Converting and squaring them costs
// two instructions each, as long as the product itself takes at 32 antennas. So the loop holds little else, one pass is
// detected while the next is multiplied, and warps never wait for each other, so that one fills another's gaps.
//
// Re y needs -wi, which int8 lacks for -128. The complement ~wi = -wi - 1 always exists, and leaves Re y short by the
// sum of xi, which is added afterwards. With wgmma, a block whose weights hold no -128 negates them and skips that.
#include "antennas.cuh"
#include "beam_rows.cuh"
#include "hopper.cuh"

constexpr int THREADS = 32 * WARPS, BLOCK_BEAMS = PASSES * WIDTH, BEAM_BLOCKS = ceil_div(BEAMS, BLOCK_BEAMS);
constexpr u32 TILES = ceil_div(SEGMENTS, TILE_SEGMENTS);
constexpr u32 IMAGINARY = 0xFF00FF00, IMAGINARY_ONES = 0x01000100;
static_assert(CHUNKS == 1 || DEPTH == PASSES, "sums over several chunks stay in registers");
static_assert(WGMMA || PASSES == 1);

// Weights lie in panels of 128 bytes a column, swizzled; a column's bytes are its pols, each padded to whole chunks.
// mma.sync has a column (wr, wi) for each beam. wgmma has 8 columns (wr, -wi), then the same 8 beams as (wi, wr).
constexpr int FORMS = WGMMA ? 2 : 1, PANEL_BYTES = FORMS * BLOCK_BEAMS * 128, POL_PIECES = 2 * SLICES * CHUNKS;
constexpr int WEIGHT_PIECES = WEIGHT_POLS * POL_PIECES, WEIGHT_BYTES = ceil_div(WEIGHT_PIECES, 8) * PANEL_BYTES;

DEVICE u32 weight_offset(u32 beam, u32 piece) {
  return piece / 8 * PANEL_BYTES + swizzled(beam / 8 * FORMS * 8 + beam % 8, piece % 8);
}

DEVICE u32 swap_parts(u32 pairs) { return __byte_perm(pairs, 0, 0x2301); }

template <class Function>
DEVICE uint4 each(uint4 v, Function f) {
  return {f(v.x), f(v.y), f(v.z), f(v.w)};
}

// Eight antennas of one beam and pol, with zeros past the last antenna or beam.
DEVICE uint4 load_weights(const char* weights, u32 beam, u32 piece) {
  const u32 antenna = piece % POL_PIECES * 8;
  if (beam >= BEAMS || antenna >= ANTENNAS) return {};
  return load_antennas<uint4, ROW_BYTES>(weights + (u64(beam) * WEIGHT_POLS + piece / POL_PIECES) * ROW_BYTES, 2 * antenna);
}

// Fills shared memory, and returns whether it holds complemented weights.
DEVICE bool stage_weights(char* to, const char* weights, u32 first_beam) {
  u32 lowest = 0;
#pragma unroll 4
  for (u32 i = threadIdx.x; i < BLOCK_BEAMS * WEIGHT_PIECES; i += THREADS) {
    const uint4 w = load_weights(weights, first_beam + i / WEIGHT_PIECES, i % WEIGHT_PIECES);
    char* column = to + weight_offset(i / WEIGHT_PIECES, i % WEIGHT_PIECES);
    *(uint4*)column = !WGMMA ? w : each(w, [&](u32 v) {
      lowest |= v & ((v & IMAGINARY ^ IMAGINARY) + IMAGINARY_ONES);  // Only -128 is negative along with its negation.
      return v ^ IMAGINARY;
    });
    if (WGMMA) *(uint4*)(column + 1024) = each(w, swap_parts);
  }
  const bool complemented = __syncthreads_or(lowest & 0x80008000) && WGMMA;
  if constexpr (WGMMA) {
    if (!complemented)
      for (u32 i = threadIdx.x; i < BLOCK_BEAMS * WEIGHT_PIECES; i += THREADS) {
        uint4& w = *(uint4*)(to + weight_offset(i / WEIGHT_PIECES, i % WEIGHT_PIECES));
        w = each(w, [](u32 v) { return ((v & IMAGINARY) + IMAGINARY_ONES) & IMAGINARY | v & ~IMAGINARY; });
      }
    fence_async_proxy();
    __syncthreads();
  }
  return complemented;
}

// One pass of JOINT pols. Element 8 i + 4 part + 2 half + j is of beam 8 i + 2 (lane % 4) + j and row g + 8 half.
using Sums = int[JOINT][WIDTH];

// Starts a pass on wgmma. `pieces` is where this chunk of the first pol starts in a column.
template <class Product>
DEVICE void multiply_wgmma(Product (&y)[JOINT], const Fragments& x, u32 weights, int pass, u32 pieces, bool accumulate) {
  wgmma_fence();
#pragma unroll
  for (int pol = 0; pol < JOINT; ++pol)
#pragma unroll
    for (int k = 0; k < SLICES; ++k) {
      const u32 piece = pieces + pol % WEIGHT_POLS * POL_PIECES + 2 * k;
      const u64 columns = descriptor(0) >> 32 << 32 | weights + weight_offset(pass * WIDTH, piece) / 16;
      wgmma_s8(y[pol], x[pol % LOADED][k], columns, accumulate || k);
    }
  wgmma_commit();
}

DEVICE void multiply_mma(Sums& y, const Fragments& x, u32 weights, u32 pieces, bool accumulate) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int pol = 0; pol < JOINT; ++pol) {
    int imaginary[4] = {};
#pragma unroll
    for (int k = 0; k < SLICES; ++k) mma_s8(imaginary, x[pol % LOADED][k], IMAGINARY_ONES, IMAGINARY_ONES);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) y[pol][i] = (accumulate ? y[pol][i] : 0) + (i % 8 < 4 ? imaginary[i % 4] : 0);
#pragma unroll
    for (int k = 0; k < SLICES; ++k) {
      const auto& a = x[pol % LOADED][k];
      const u32 swapped[4] = {swap_parts(a[0]), swap_parts(a[1]), swap_parts(a[2]), swap_parts(a[3])};
      const u32 piece = pieces + pol % WEIGHT_POLS * POL_PIECES + 2 * k + lane / 8 % 2;
      u32 columns = weights + weight_offset(lane / 16 * 8 + lane % 8, piece);
      pin(columns);
#pragma unroll
      for (int beam = 0; beam < WIDTH; beam += 16) {
        u32 w[4];
        load_matrices(w, columns + weight_offset(beam, 0));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 flip = i % 2 ? 0 : IMAGINARY;
          mma_s8((int(&)[4])y[pol][beam + 4 * i], i % 2 ? swapped : a, w[i / 2 * 2] ^ flip, w[i / 2 * 2 + 1] ^ flip);
        }
      }
    }
  }
}

template <class Product>
DEVICE void multiply(Product (&y)[JOINT], const Fragments& x, u32 weights, int pass, u32 group, u32 chunk) {
  const u32 pieces = group * JOINT % WEIGHT_POLS * POL_PIECES + chunk * 2 * SLICES;
  if constexpr (WGMMA) multiply_wgmma(y, x, weights, pass, pieces, chunk > 0);
  else multiply_mma(y, x, weights, pieces, chunk > 0);
}

// Waits until at most PENDING passes are unfinished, `y` not among them.
template <int PENDING>
DEVICE void finish(Sums& y) {
  if constexpr (WGMMA) {
    wgmma_wait<PENDING>();
    pin(y);
  }
}

// Adds the imaginary parts of the thread's two rows, over the four threads that share them.
DEVICE void add_imaginary(int (&sums)[LOADED][2], const Fragments& x) {
#pragma unroll
  for (int i = 0; i < 2 * LOADED; ++i) {
    int sum = 0;
#pragma unroll
    for (int j = 0; j < 2 * SLICES; ++j) sum = __dp4a(int(x[i / 2][j / 2][j % 2 * 2 + i % 2]), int(IMAGINARY_ONES), sum);
    sum += __shfl_xor_sync(~0u, sum, 1);
    sums[i / 2][i % 2] += sum + __shfl_xor_sync(~0u, sum, 2);
  }
}

template <bool COMPLEMENTED>
DEVICE void form_beams(const Rows& rows, u32 weights, u32 first_beam, float* result) {
  constexpr int HALVES = LANES > 1 ? 1 : 2;
  const u32 lane = threadIdx.x % 32, own_beam = first_beam + lane % 4 * 2;
  u32 turn = 0;
#pragma unroll 1
  for (u32 round = 0; round < rows.rounds; ++round) {
    // Where the thread's n-th beam goes, and whether it exists.
    const auto segment = [&](int half) { return (rows.tile + round * WARPS) * TILE_SEGMENTS + tile_row(lane / 4, half) / LANES; };
    const auto target = [&](int n, int half) {
      return result + (u64(own_beam) * SEGMENTS + segment(half)) * RESULT_FLOATS + u64(n / 2 * 8 + n % 2) * SEGMENTS * RESULT_FLOATS;
    };
    const auto exists = [&](int n, int half) {
      return segment(half) < SEGMENTS && (BEAMS % BLOCK_BEAMS == 0 || int(own_beam) < BEAMS - (n / 2 * 8 + n % 2));
    };

    Detected detected[BLOCK_BEAMS / 4][HALVES];
#pragma unroll 1
    for (u32 step = 0; step < STEPS * GROUPS; ++step) {
      const u32 group = step % GROUPS;
      Fragments x;
      Sums y[DEPTH];
      int imaginary[LOADED][2] = {};
      const auto begin_chunk = [&](u32 chunk) {
        rows.read(x, turn);
#pragma unroll
        for (int pass = 0; pass < DEPTH; ++pass) multiply(y[pass], x, weights, pass, group, chunk);
        rows.refill(turn++);
        if (COMPLEMENTED) add_imaginary(imaginary, x);
      };
      begin_chunk(0);
#pragma unroll 1
      for (u32 chunk = 1; chunk < CHUNKS; ++chunk) {
#pragma unroll
        for (int pass = 0; pass < DEPTH; ++pass) finish<0>(y[pass]);
        begin_chunk(chunk);
      }

#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        Sums& sums = y[pass % DEPTH];
        if (DEPTH > 1 && pass + 1 < PASSES) finish<1>(sums);
        else finish<0>(sums);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; ++i) {
          const int n = pass * WIDTH / 4 + i / 4 * 2 + i % 2, half = i / 2 % 2, real = i / 4 * 8 + i % 4;
          float2 beam[JOINT];
#pragma unroll
          for (int pol = 0; pol < JOINT; ++pol)
            beam[pol] = {float(sums[pol][real] + imaginary[pol % LOADED][half]), float(sums[pol][real + 4])};
          if constexpr (DETECTOR != VOLTAGE) {
            detected[n][half % HALVES].add(beam);
            pin(detected[n][half % HALVES].sum);
          } else if (exists(n, half)) {
            if constexpr (JOINT == 2) *(float4*)target(n, half) = {beam[0].x, beam[0].y, beam[JOINT - 1].x, beam[JOINT - 1].y};
            else ((float2*)target(n, half))[group] = beam[0];
          }
        }
        if (pass + DEPTH < PASSES) multiply(sums, x, weights, pass + DEPTH, group, 0);
      }
    }

    if constexpr (DETECTOR != VOLTAGE) {
#pragma unroll
      for (int n = 0; n < BLOCK_BEAMS / 4; ++n) {
        if constexpr (LANES > 1) {
          detected[n][0].template add_lanes<4, 2 * LANES>();
          if (tile_row(lane / 4, 0) % LANES == 0 && exists(n, 0)) detected[n][0].store(target(n, 0));
        } else if constexpr (PAIRED) {
          if (exists(n, 0)) *(float2*)target(n, 0) = {detected[n][0].result(0), detected[n][HALVES - 1].result(0)};
        } else {
#pragma unroll
          for (int half = 0; half < HALVES; ++half)
            if (exists(n, half)) detected[n][half].store(target(n, half));
        }
      }
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void kernel(
    const char* voltages, const char* weights, float* result, const __grid_constant__ Batch batch) {
  extern __shared__ __align__(1024) char shared[];
  // Blocks that read the same samples are neighbours, so all but one of them find those in the cache.
  const u32 first_beam = blockIdx.x % BEAM_BLOCKS * BLOCK_BEAMS, split = blockIdx.x / BEAM_BLOCKS % SPLITS;
  const u32 item = blockIdx.x / (BEAM_BLOCKS * SPLITS), warp = warp_index();
  const u32 tile = split * ROUNDS * WARPS + warp, leader = WGMMA ? tile / 4 * 4 : tile;
  const u32 rounds = min((TILES + WARPS - 1 - leader) / WARPS, u32(ROUNDS));
  const Rows rows{voltages + batch.item(0, item) * (u64(SAMPLES) * SAMPLE_BYTES),
                  shared + WEIGHT_BYTES + warp * RING_BYTES, tile, rounds};
  rows.start();
  weights += batch.item(1, item) * (u64(BEAMS) * WEIGHT_POLS * ROW_BYTES);
  result += item * (u64(BEAMS) * SEGMENTS * RESULT_FLOATS);
  const u32 columns = __shfl_sync(~0u, WGMMA ? u32(descriptor(shared_address(shared))) : shared_address(shared), 0);
  if (stage_weights(shared, weights, first_beam)) form_beams<true>(rows, columns, first_beam, result);
  else form_beams<false>(rows, columns, first_beam, result);
  copy_wait<0>();
}
