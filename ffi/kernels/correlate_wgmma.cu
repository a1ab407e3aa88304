// Visibilities on Hopper's wgmma, in tiles of up to 128 x 128, or one of up to 160 x 160. Layouts and the complex
// product: correlate.cuh.
//
// Two warp groups copy and transpose panels. Two more multiply, 64 rows each. Their rows pass through registers, where
// rotating them is cheap. Shared memory's bandwidth is the limit.
//
// A diagonal tile mirrors itself, which saves work. Its groups take the first and the last 64 rows. The upper group
// computes real parts for all COLUMNS, and imaginary parts for all but the last 64. The lower one computes imaginary parts
// for all, and real parts for all but the first 64. Inputs in the MIDDLE, which neither has as rows, then lack only their
// products with each other, which a few warps add on mma.sync.
#include "correlate_panel.cuh"
#include "hopper.cuh"

constexpr int MULTIPLIERS = 256, LOADERS = 8, THREADS = MULTIPLIERS + 32 * LOADERS;
constexpr int NARROW = COLUMNS - 64, MIDDLE = COLUMNS - 128;
constexpr int PANEL_BYTES = (MIDDLE > 0 ? COLUMNS : 128) * 128, PANELS = 14 * 128 * 128 / PANEL_BYTES;
constexpr int LOADER_REGISTERS = SIDE == 1 && MIDDLE <= 0 ? 96 : 80;
enum { ALL_MULTIPLIED = 1, TILE_COMPLETE };

// Shared memory holds PANELS. Columns have a ring of RAW copies and one of READY transposed panels. On the diagonal
// they are the rows too. Elsewhere rows have the same rings or, if aligned, stay where they were copied: the
// multipliers then transpose them as they load them.
template <bool DIAGONAL>
struct Rings {
  static constexpr int READY = DIAGONAL ? PANELS / 2 - 1 : 3, RAW = DIAGONAL ? PANELS - READY : 4, BOTH = RAW + READY;
  static constexpr bool ROWS_STAY = !DIAGONAL && INPUTS % 8 == 0;
  u32 start;

  DEVICE u32 ready_columns(u32 panel) const { return start + panel % READY * PANEL_BYTES; }
  DEVICE u32 raw_columns(u32 panel) const { return start + (READY + panel % RAW) * PANEL_BYTES; }
  DEVICE u32 ready_rows(u32 panel) const { return ROWS_STAY ? raw_rows(panel) : ready_columns(panel) + !DIAGONAL * BOTH * PANEL_BYTES; }
  DEVICE u32 raw_rows(u32 panel) const { return start + (BOTH + (ROWS_STAY ? panel % BOTH : READY + panel % RAW)) * PANEL_BYTES; }
};

struct Shared {
  u64 full[Rings<true>::READY], empty[Rings<true>::READY];
  int column_sums[WIDTH];
};

template <bool DIAGONAL>
DEVICE void prepare(const char* voltages, const Work& work, Rings<DIAGONAL> rings, Shared& shared) {
  PanelLoader<LOADERS, false> rows(voltages, work, work.first_row, warp_index() % LOADERS);
  PanelLoader<LOADERS, !DIAGONAL> columns(voltages, work, work.first_column, warp_index() % LOADERS);
  const int panels = count_panels(work);
#pragma unroll 1
  for (int panel = -rings.RAW; panel < panels; ++panel) {
    if (panel >= 0) {
      const u32 slot = u32(panel) % rings.READY;
      copy_wait<rings.RAW - 1>();
      barrier_wait(shared.empty + slot, (u32(panel) / rings.READY & 1) ^ 1);
      __syncwarp();
      columns.transpose(rings.raw_columns(panel), rings.ready_columns(panel));
      if (!DIAGONAL && !rings.ROWS_STAY) rows.transpose(rings.raw_rows(panel), rings.ready_rows(panel));
      fence_async_proxy();
      barrier_arrive(shared.full + slot);
      __syncwarp();  // The next copies overwrite bricks that other lanes have just read.
    }
    if (const int later = panel + rings.RAW; later < panels) {
      columns.fetch(later, rings.raw_columns(later));
      if (!DIAGONAL) rows.fetch(later, rings.raw_rows(later));
    }
    copy_commit();
  }
  if (!DIAGONAL) columns.add_sums(shared.column_sums);
}

// One plane of one 16 x 16 block of the MIDDLE's lower triangle, or nothing.
template <bool IMAGINARY>
struct MiddleSums {
  const int block = (warp_index() + IMAGINARY) % 4, row = 64 + (block + 1) / 2 * 16, column = 64 + block / 2 * 16;
  int sums[2][4] = {};

  DEVICE bool exists() const { return MIDDLE > 0 && row < NARROW && block < 3; }

  DEVICE void add_panel(u32 panel) {
    if (!exists()) return;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      u32 a[4], b[4];
      load_rows(a, panel, row, step), load_columns(b, panel, column, step);
      if (IMAGINARY)
        for (u32& word : a) word = rotated(word);
      mma_s8(sums[0], a, b[0], b[1]), mma_s8(sums[1], a, b[2], b[3]);
    }
  }
};

// Puts those of a warp's sums, from `row` and `column` on, that are `wanted(row, column)` in the tile.
template <int COUNT>
DEVICE void keep(Visibilities& tile, const int (&sums)[COUNT], bool imaginary, int row, int column, bool diagonal, auto&& wanted) {
#pragma unroll
  for (int e = 0; e < COUNT; ++e) {
    const int r = row + e / 2 % 2 * 8 + threadIdx.x % 32 / 4, c = column + e / 4 * 8 + threadIdx.x % 4 * 2 + e % 2;
    const int i = diagonal ? max(r, c) : r, j = diagonal ? min(r, c) : c;
    if (wanted(r, c) && tile.holds(i, j)) tile.at(imaginary, i, j) = sums[e];
  }
}

// `wide` spans all columns, and on the diagonal `other` spans NARROW. The lower group there has their planes SWAPPED.
template <bool DIAGONAL, bool SWAPPED>
DEVICE void multiply(const Work& work, Rings<DIAGONAL> rings, Shared& shared) {
  constexpr int GROUP = DIAGONAL && MIDDLE <= 16 ? 2 : 1;  // Steps of 16 samples that start together. Registers allow no more.
  const int row = 16 * warp_index() + (SWAPPED ? MIDDLE : 0);
  int wide[COLUMNS / 2] = {}, other[(DIAGONAL ? NARROW : COLUMNS) / 2] = {};
  MiddleSums<SWAPPED> middle;
  pin(wide), pin(other);
#pragma unroll 1
  for (u32 panel = 0, panels = count_panels(work); panel < panels; ++panel) {
    const u32 rows = rings.ready_rows(panel);
    const u64 columns = descriptor(rings.ready_columns(panel));
    barrier_wait(shared.full + panel % rings.READY, panel / rings.READY & 1);
    middle.add_panel(rows);
#pragma unroll
    for (int first = 0; first < 4; first += GROUP) {  // One group of products runs while the next one's rows load.
      u32 plain[GROUP][4], turned[GROUP][4];
#pragma unroll
      for (int i = 0; i < GROUP; ++i) (rings.ROWS_STAY ? load_raw_rows : load_rows)(plain[i], rows, row, first + i);
#pragma unroll
      for (int e = 0; e < 4 * GROUP; ++e) turned[e / 4][e % 4] = rotated(plain[e / 4][e % 4]);
      pin(turned);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < GROUP; ++i) multiply_wide(wide, SWAPPED ? turned[i] : plain[i], columns + 2 * (first + i));
#pragma unroll
      for (int i = 0; i < GROUP; ++i)
        if constexpr (!DIAGONAL) multiply_wide(other, turned[i], columns + 2 * (first + i));
        else multiply_narrow(other, SWAPPED ? plain[i] : turned[i], columns + SWAPPED * (64 * 128 / 16) + 2 * (first + i));
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0 && panel > 0) barrier_arrive(shared.empty + (panel - 1) % rings.READY);
    }
  }
  wgmma_wait<0>();
  pin(wide), pin(other);

  sync_threads<MULTIPLIERS>(ALL_MULTIPLIED);
  Visibilities& tile = *shared_pointer<Visibilities>(rings.start);
  keep(tile, wide, SWAPPED, row, 0, DIAGONAL, [](int r, int c) { return !DIAGONAL || (SWAPPED ? c <= r : r <= c); });
  keep(tile, other, !SWAPPED, row, SWAPPED ? 64 : 0, DIAGONAL, [](int r, int c) {
    return !DIAGONAL || (SWAPPED ? r >= 64 && (r <= c || c < NARROW) : r < NARROW && (c <= r || c >= 64));
  });
  if (middle.exists())
    keep(tile, (const int(&)[8])middle.sums, SWAPPED, middle.row, middle.column, true, [](int r, int c) { return c <= r; });
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(
    const char* __restrict__ voltages, int2* __restrict__ result, const __grid_constant__ Batch) {
  extern __shared__ char memory[];
  __shared__ Shared shared;
  const u32 start = (shared_address(memory) + 1023) & ~1023;
  const Work work;
  if (threadIdx.x < Rings<true>::READY)
    barrier_init(shared.full + threadIdx.x, 32 * LOADERS), barrier_init(shared.empty + threadIdx.x, MULTIPLIERS);
  if (threadIdx.x < WIDTH) shared.column_sums[threadIdx.x] = 0;
  __syncthreads();

  if (warp_index() >= MULTIPLIERS / 32) {
    release_registers<LOADER_REGISTERS>();
    if (work.diagonal()) prepare<true>(voltages, work, {start}, shared);
    else prepare<false>(voltages, work, {start}, shared);
    arrive_threads<THREADS>(TILE_COMPLETE);
  } else {
    claim_registers<256 - LOADER_REGISTERS>();
    if (!work.diagonal()) multiply<false, false>(work, {start}, shared);
    else if (warp_index() < 4) multiply<true, false>(work, {start}, shared);
    else multiply<true, true>(work, {start}, shared);
    sync_threads<THREADS>(TILE_COMPLETE);
    shared_pointer<Visibilities>(start)->store<MULTIPLIERS, NARROW>(work, shared.column_sums, result);
  }
}
