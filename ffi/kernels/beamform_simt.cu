// Beams without tensor cores, with any detector of detect.cuh: int8 operands by dp4a, or complex64 ones by fused
// multiply-adds. Voltages are (sample, pol, antenna) and weights (beam, pol, antenna).
//
// A warp forms 4 beams, and each of its lanes has DEPTH rows. LANES neighbouring rows share a segment, which is a
// window or one of its PARTS, and take its samples in turn. The block stages CHUNK elements of its rows and beams at a
// time, so a value read from shared memory serves several products. An element is 8 bytes: one complex64, or the real
// and then the imaginary parts of four int8 antennas. Nothing is negated, so -128 is exact.
#include "antennas.cuh"
#include "detect.cuh"

constexpr int THREADS = 32 * WARPS, ROWS = 32 * DEPTH, BLOCK_BEAMS = 4 * WARPS;
constexpr int ELEMENTS = INT8 ? ceil_div(ANTENNAS, 4) : ANTENNAS, ROW_BYTES = ANTENNAS * (INT8 ? 2 : 8);
constexpr i64 SEGMENTS = i64(WINDOWS) * PARTS;
constexpr u32 BEAM_BLOCKS = ceil_div(BEAMS, BLOCK_BEAMS), ROW_BLOCKS = ceil_div(SEGMENTS * LANES, ROWS);

// One beam's sum over the antennas of a chunk: of wr xr, of wi xi, and of the imaginary part.
struct Products {
  PART straight = 0, crossed = 0, imaginary = 0;

  DEVICE void add(uint2 w, uint2 x) {
    if constexpr (INT8) {
      straight = __dp4a(int(w.x), int(x.x), int(straight));
      crossed = __dp4a(int(w.y), int(x.y), int(crossed));
      imaginary = __dp4a(int(w.y), int(x.x), __dp4a(int(w.x), int(x.y), int(imaginary)));
    } else {
      const float wr = __uint_as_float(w.x), wi = __uint_as_float(w.y);
      const float xr = __uint_as_float(x.x), xi = __uint_as_float(x.y);
      straight = fmaf(-wi, xi, fmaf(wr, xr, straight));
      imaginary = fmaf(wi, xr, fmaf(wr, xi, imaginary));
    }
  }
};

// An element of a row, or zeros if the row is null or ends before it.
DEVICE uint2 load_element(const char* row, int element) {
  if (!row || element >= ELEMENTS) return {};
  return load_antennas<uint2, ROW_BYTES>(row, 8 * element);
}

// Fills `tile` from element `first` on of the rows `row(0)`, `row(1)`, ...
template <int COUNT, int PITCH, class Row>
DEVICE void stage(uint2 (&tile)[COUNT][PITCH], int first, Row row) {
  constexpr u32 BATCH = 8;  // Loads in flight.
#pragma unroll 1
  for (u32 start = threadIdx.x; start < COUNT * CHUNK; start += BATCH * THREADS) {
    uint2 loaded[BATCH];
#pragma unroll
    for (u32 n = 0, i = start; n < BATCH && n * THREADS < COUNT * CHUNK; ++n, i += THREADS)
      loaded[n] = load_element(i < COUNT * CHUNK ? row(i / CHUNK) : nullptr, first + i % CHUNK);
#pragma unroll
    for (u32 n = 0, i = start; n < BATCH && n * THREADS < COUNT * CHUNK; ++n, i += THREADS) {
      const auto [low, high] = loaded[n];
      const uint2 planes = {__byte_perm(low, high, 0x6420), __byte_perm(low, high, 0x7531)};
      if (i < COUNT * CHUNK) tile[i / CHUNK][i % CHUNK] = INT8 ? planes : loaded[n];
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void kernel(
    const char* voltages, const char* weights, float* result, const __grid_constant__ Batch batch) {
  constexpr bool KEPT = ELEMENTS == CHUNK && WEIGHT_POLS <= 2;  // Whether the weights are staged only once.
  constexpr int HELD_POLS = KEPT ? WEIGHT_POLS : 1;
  __shared__ uint2 x[ROWS][CHUNK | 1];  // An odd pitch spreads rows over the banks.
  __shared__ __align__(16) uint2 w[HELD_POLS][BLOCK_BEAMS][CHUNK + CHUNK % 2];
  __shared__ const char* samples[ROWS];
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, item = blockIdx.x / (BEAM_BLOCKS * ROW_BLOCKS);
  const i64 first_beam = blockIdx.x % BEAM_BLOCKS * BLOCK_BEAMS;
  const i64 first_row = i64(blockIdx.x / BEAM_BLOCKS % ROW_BLOCKS) * ROWS;
  voltages += batch.item(0, item) * SAMPLES * VOLTAGE_POLS * ROW_BYTES;
  weights += batch.item(1, item) * BEAMS * WEIGHT_POLS * ROW_BYTES;
  result += u64(item) * BEAMS * SEGMENTS * RESULT_FLOATS;

  // Where the thread's beam b of row r goes, or null.
  const auto target = [&](int b, int r) {
    const i64 beam = first_beam + 4 * warp + b, segment = (first_row + 32 * r + lane) / LANES;
    const bool exists = beam < BEAMS && segment < SEGMENTS && lane % LANES == 0;
    return exists ? result + (beam * SEGMENTS + segment) * RESULT_FLOATS : nullptr;
  };

  Detected detected[4][DEPTH];
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    for (u32 r = threadIdx.x; r < ROWS; r += THREADS) {
      const u64 segment = u64(first_row + r) / LANES, within = (segment % PARTS * STEPS + step) * LANES + r % LANES;
      const bool exists = segment < SEGMENTS && within < INTEGRATE;
      samples[r] = exists ? voltages + (segment / PARTS * INTEGRATE + within) * VOLTAGE_POLS * ROW_BYTES : nullptr;
    }
    constexpr int JOINT = DETECTOR == COHERENCY ? 2 : 1;
    float2 y[4][DEPTH][JOINT];
#pragma unroll JOINT
    for (int pol = 0; pol < POLS; ++pol) {
      TOTAL real[4][DEPTH] = {}, imaginary[4][DEPTH] = {};
#pragma unroll 1
      for (int first = 0; first < ELEMENTS; first += CHUNK) {
        __syncthreads();
        if (VOLTAGE_POLS > 1 || ELEMENTS > CHUNK || pol == 0)
          stage(x, first, [&](u32 r) {
            return samples[r] ? samples[r] + i64(pol % VOLTAGE_POLS) * ROW_BYTES : nullptr;
          });
        if (!KEPT || step == 0)
          stage(w[pol % HELD_POLS], first, [&](u32 b) {
            const i64 beam = first_beam + b;
            return beam < BEAMS ? weights + (beam * WEIGHT_POLS + pol % WEIGHT_POLS) * ROW_BYTES : nullptr;
          });
        __syncthreads();
        Products products[4][DEPTH];
#pragma unroll 4
        for (int k = 0; k < CHUNK; ++k)
#pragma unroll
          for (int i = 0; i < 4 * DEPTH; ++i) {
            const int b = i / DEPTH, r = i % DEPTH;
            products[b][r].add(w[pol % HELD_POLS][4 * warp + b][k], x[32 * r + lane][k]);
          }
#pragma unroll
        for (int i = 0; i < 4 * DEPTH; ++i) {
          const Products& sum = products[i / DEPTH][i % DEPTH];
          real[i / DEPTH][i % DEPTH] += sum.straight - sum.crossed;
          imaginary[i / DEPTH][i % DEPTH] += sum.imaginary;
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * DEPTH; ++i) {
        const int b = i / DEPTH, r = i % DEPTH;
        y[b][r][pol % JOINT] = {float(real[b][r]), float(imaginary[b][r])};
        if (DETECTOR != VOLTAGE && pol % JOINT == JOINT - 1) detected[b][r].add(y[b][r]);
        if (DETECTOR == VOLTAGE && target(b, r)) ((float2*)target(b, r))[pol] = y[b][r][0];
      }
    }
  }

  if constexpr (DETECTOR != VOLTAGE) {
#pragma unroll
    for (int i = 0; i < 4 * DEPTH; ++i) {
      const int b = i / DEPTH, r = i % DEPTH;
      detected[b][r].add_lanes<1, LANES>();
      if (target(b, r)) detected[b][r].store(target(b, r));
    }
  }
}
