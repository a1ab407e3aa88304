// Beam voltages, power or coherency where an operand is complex64: voltages (sample, pol, antenna) of type Voltage and
// weights (beam, pol, antenna) of type Weight. detect.cuh has the results' layouts.
//
// A block splits the weights of TILE_BEAMS beams into bfloat16 pieces in shared memory, and streams samples past them.
// Samples go straight from global memory to registers, one chunk ahead of the tensor cores. Weights that do not fit
// (RESIDENT is false) are split again for every chunk, into one buffer while the tensor cores read the other.
//
// A window is cut into PARTS spans. The 2 LANES rows that share a span work through it in TURNS, so that detection is
// element-wise and lanes meet only once a span. Warp groups run freely, and one detects while another multiplies.
#include "complex_product.cuh"
#include "detect.cuh"

// With no integration, time is one long window whose rows are stored one by one.
constexpr bool EACH_ROW = INTEGRATE == 1;
constexpr u32 WINDOW = EACH_ROW ? SAMPLES : INTEGRATE, SPANS = SAMPLES / WINDOW * PARTS;
constexpr u32 TILE_SPANS = THREADS / 4 / LANES, BEAM_TILES = ceil_div(BEAMS, TILE_BEAMS);

// A beam has LENGTH results of so many FLOATS.
constexpr u32 LENGTH = EACH_ROW ? SAMPLES : SPANS, FLOATS = DETECTOR == VOLTAGE ? 2 * POLS : PRODUCTS;

// Voltages with one pol meet all the weights' pols in one product.
constexpr int FAN = POLS / VOLTAGE_POLS, COLUMNS = FAN * TILE_BEAMS, WEIGHT_SETS = WEIGHT_POLS / FAN;
constexpr int THREAD_BEAMS = TILE_BEAMS / 4;
constexpr int ROW_STRIDE = SECTIONS * ANTENNAS;
using Weights = Columns<Weight, COLUMNS>;

// Where a thread's two rows are, in one turn of a span.
struct Samples {
  const Voltage* first;
  int available;

  DEVICE Samples(const Voltage* voltages, u32 span, u32 turn) {
    const u32 offset = (span % PARTS * TURNS + turn) * 2 * LANES + threadIdx.x / 4 % LANES;
    first = voltages + (u64(span / PARTS) * WINDOW + offset) * (VOLTAGE_POLS * ROW_STRIDE);
    available = span < SPANS ? int(WINDOW - offset) : 0;
  }

  DEVICE void load(Rows<Voltage>& rows, int pol, int chunk) const {
#pragma unroll
    for (int h = 0; h < 2; ++h)
      rows.load(h, first + (h * LANES * VOLTAGE_POLS + pol) * ROW_STRIDE, chunk, available > h * LANES);
  }
};

struct Beams {
  float y[VOLTAGE_POLS][COLUMNS];

  DEVICE float2 at(int h, int beam, int pol) const {
    const float* pair = y[pol / FAN] + 4 * (pol % FAN * THREAD_BEAMS + beam) + 2 * h;
    return {pair[0], pair[1]};
  }
};

// Takes the beams of each turn, and writes a span's results.
struct Detector {
  Detected sums[1 + EACH_ROW][THREAD_BEAMS];
  float* result;
  u32 first_beam, span;

  // Where the result of row h of this thread's `beam` goes, and whether this thread is to write it.
  DEVICE bool locate(int h, int beam, float*& to) const {
    const u32 g = threadIdx.x % 32 / 4, column = EACH_ROW ? 16 * span + 8 * h + g : span;
    to = result + (u64(first_beam) * LENGTH + column) * FLOATS + u64(4 * beam) * LENGTH * FLOATS;
    const bool exists = BEAMS % TILE_BEAMS == 0 || first_beam + 4 * beam < BEAMS;
    return exists && column < LENGTH && (EACH_ROW || g % LANES == 0);
  }

  // Called as each pol of the voltages is done. Power takes it at once, which frees its registers.
  DEVICE void add(const Beams& beams, int done) {
    constexpr int COUNT = DETECTOR == POWER ? FAN : POLS;
    if (DETECTOR != POWER && done + 1 < VOLTAGE_POLS) return;
#pragma unroll
    for (int beam = 0; beam < THREAD_BEAMS; ++beam)
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        float2 y[COUNT];
#pragma unroll
        for (int p = 0; p < COUNT; ++p) y[p] = beams.at(h, beam, (done + 1) * FAN - COUNT + p);
        if constexpr (DETECTOR != VOLTAGE) sums[h * EACH_ROW][beam].add(y);
        else if (float* to; locate(h, beam, to)) store_voltages((float2*)to, y);
      }
  }

  template <int COUNT>
  static DEVICE void store_voltages(float2* to, const float2 (&y)[COUNT]) {
#pragma unroll
    for (int p = 0; p < COUNT; p += 2 - COUNT % 2)
      if constexpr (COUNT % 2) to[p] = y[p];
      else *(float4*)(to + p) = {y[p].x, y[p].y, y[p + 1].x, y[p + 1].y};
  }

  DEVICE void store() {
#pragma unroll
    for (int beam = 0; beam < THREAD_BEAMS; ++beam)
#pragma unroll
      for (int h = 0; h <= EACH_ROW; ++h) {
        if constexpr (!EACH_ROW) sums[h][beam].add_lanes<4, 4 * LANES>();
        if (float* to; locate(h, beam, to)) sums[h][beam].store(to);
      }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void kernel(
    const Voltage* voltages, const Weight* weights, float* result, const __grid_constant__ Batch batch) {
  extern __shared__ __align__(128) char tiles[];
  const u32 section = blockIdx.x / (BEAM_TILES * SLICES), slice = blockIdx.x / BEAM_TILES % SLICES;
  const u32 item = section / SECTIONS, first_beam = blockIdx.x % BEAM_TILES * TILE_BEAMS;
  voltages += batch.item(0, item) * SAMPLES * VOLTAGE_POLS * ROW_STRIDE + section % SECTIONS * ANTENNAS;
  weights += (batch.item(1, item) * BEAMS + first_beam) * WEIGHT_POLS * ROW_STRIDE + section % SECTIONS * ANTENNAS;
  result += u64(section) * BEAMS * LENGTH * FLOATS;

  auto weight_set = [&](int set) {
    return [=](u32 column, bool& valid) {
      valid = first_beam + column % TILE_BEAMS < BEAMS;
      return weights + (column % TILE_BEAMS * WEIGHT_POLS + set + column / TILE_BEAMS) * ROW_STRIDE;
    };
  };

  const u32 my_span = threadIdx.x / 4 / LANES;
  Samples samples(voltages, slice * TILE_SPANS + my_span, 0);
  Rows<Voltage> rows;
  samples.load(rows, 0, 0);
  if constexpr (RESIDENT) {
#pragma unroll 1
    for (int set = 0; set < WEIGHT_SETS; ++set)
      Weights::fill<CHUNKS>(tiles + set * CHUNKS * Weights::BYTES, 0, weight_set(set));
    sync_columns();
  } else {
    Weights::fill<1>(tiles, 0, weight_set(0));
  }

  u32 buffer = 0;
  const u32 group_span = RESIDENT ? warp_index() / 4 * (32 / LANES) : 0;  // An idle warp group may leave early.
#pragma unroll 1
  for (u32 tile = slice * TILE_SPANS; tile + group_span < SPANS; tile += SLICES * TILE_SPANS) {
    Detector detector{{}, result, first_beam + threadIdx.x % 4, tile + my_span};
#pragma unroll 1
    for (u32 turn = 0; turn < TURNS; ++turn) {
      Beams beams = {};
#pragma unroll
      for (int pol = 0; pol < VOLTAGE_POLS; ++pol) {
#pragma unroll 1
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
          Rows<Voltage>::Pieces a;
          rows.split(a);

          const bool pol_ends = chunk + 1 == CHUNKS, span_ends = turn + 1 == TURNS;
          const int next_chunk = pol_ends ? 0 : chunk + 1, next_pol = pol_ends ? (pol + 1) % VOLTAGE_POLS : pol;
          if (pol_ends && pol + 1 == VOLTAGE_POLS)
            samples = Samples(voltages, detector.span + span_ends * SLICES * TILE_SPANS, span_ends ? 0 : turn + 1);
          samples.load(rows, next_pol, next_chunk);

          if constexpr (RESIDENT) buffer = pol % WEIGHT_SETS * CHUNKS + chunk;
          else sync_columns();
          float partial[COLUMNS];
          auto& d = CHUNKS == 1 ? beams.y[pol] : partial;
          Weights::multiply(d, a, shared_address(tiles) + buffer * Weights::BYTES);
          if constexpr (!RESIDENT)
            Weights::fill<1>(tiles + (buffer ^= 1) * Weights::BYTES, next_chunk, weight_set(next_pol % WEIGHT_SETS));
          finish(d);
          if constexpr (CHUNKS > 1) add_to(beams.y[pol], partial);
        }
        detector.add(beams, pol);
      }
    }
    if constexpr (DETECTOR != VOLTAGE) detector.store();
  }
}
