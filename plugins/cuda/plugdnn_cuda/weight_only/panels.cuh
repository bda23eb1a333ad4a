// The packed weights of wgmma.cu, which are the same for every tiling.
//
// Panel   64 outputs by a STEP of inputs, in one piece for TMA: [chunk][slot] of 16 bytes, then for
//         each RUN of inputs the outputs' scales in 16 bits and, if ZEROS, their zero points as
//         bytes. The panels of 64 outputs follow one another along the inputs.
// Slot    Is wgmma's row. Row g + 8 h of warp w has output 8 g + 2 w + h, so that the epilogue
//         finds eight adjacent outputs without bank conflicts.
// Chunk   Word t has the inputs that wgmma wants from lane t of four, paired for weight_pair.
#pragma once
#include "common/common.cuh"
#include "settings.cuh"

constexpr int PANEL = 64, STEP = 128, CHUNKS = STEP / per_chunk(WEI), RUNS = STEP / RUN;
constexpr int LEVEL_BYTES = CHUNKS * PANEL * 16, RUN_BYTES = PANEL * (2 + ZEROS);
constexpr int TABLE_BYTES = RUNS * RUN_BYTES, PANEL_BYTES = LEVEL_BYTES + TABLE_BYTES;
