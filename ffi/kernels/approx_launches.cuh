// Which part of the product one of approx_dense.cu's launches takes.
#pragma once

// The first of the COUNTS[side] tiles, along the rows (side 0) or the columns, of launch number `*launch`.
// The last launch along a side overlaps its neighbour.
DEVICE int first_tile(const int* launch, int side) {
  constexpr int ALL[] = ALL_TILES, COUNTS[] = LAUNCH_TILES, LAUNCHES_ACROSS = ceil_div(ALL[1], COUNTS[1]);
  if (COUNTS[side] == ALL[side]) return 0;
  const int index = side ? __ldg(launch) % LAUNCHES_ACROSS : __ldg(launch) / LAUNCHES_ACROSS;
  return min(index * COUNTS[side], ALL[side] - COUNTS[side]);
}

// The first of its PIECES of K. Launches that share K take all the tiles.
DEVICE int first_piece(const int* launch) { return DEPTH_PARTS > 1 ? __ldg(launch) * PIECES : 0; }
