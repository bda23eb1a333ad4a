// The operators between the layers, with NEON for the steps that the compiler would not find.
#include "shared.h"

#define larger_bytes vmaxq_u8
#define PANEL_VECTORS 4
#define PIN_VECTOR(v) __asm__ volatile("" : "+w"(v))

// One load serves four inputs, since FMLA takes its factor from any lane.
#define LOAD_FACTOR(x, at) vld1q_f32((x) + (at) / 4 * 4)
#define ADD_PRODUCT(sum, factor, at, v) FMLA_IN_PLACE(sum, v, factor, (at) % 4)

// Each TBX looks up 64 entries, and leaves the other bytes as they are.
#define look_up_vectors look_up_vectors
INLINE ptrdiff_t look_up_vectors(uint8_t *to, const uint8_t *from, ptrdiff_t count,
                                 const uint8_t *table) {
    uint8x16x4_t quarters[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) quarters[i] = vld1q_u8_x4(table + 64 * i);
    ptrdiff_t c = 0;
    for (; c + 16 <= count; c += 16) {
        const uint8x16_t bytes = vld1q_u8(from + c);
        uint8x16_t found = vqtbl4q_u8(quarters[0], bytes);
        UNROLLED_FOR (int i = 1; i < 4; i++)
            found = vqtbx4q_u8(found, quarters[i], bytes - (uint8_t)(64 * i));
        vst1q_u8(to + c, found);
    }
    return c;
}

#include "operators/operators.h"
