// The shared relayout, compiled with NEON's conversions.
#include "shared.h"

const job_runner RUN_RELAYOUT = run_relayout;
