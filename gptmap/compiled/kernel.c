/* The optional inner loops. Each has a twin in numpy that gives the same bytes. Only `multiply`, whose results are
 * never written, may round differently.
 *
 * No Python header is needed: ctypes loads the library, and releases the GIL for each call.
 * Strides are in bytes, and no pointer need be aligned.
 */
#define _FILE_OFFSET_BITS 64
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#if defined(__x86_64__) && !defined(PORTABLE)
#include <cpuid.h>
#include <immintrin.h>
#define VECTOR __attribute__((target("avx2,f16c")))
#endif
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum { HALF, BFLOAT, SINGLE };
enum { TILE_ROWS = 64, TILE_COLUMNS = 128, CACHE_LINE = 64, TOKENS = 32 };
static const int SIZE[] = {2, 2, 4};
/* The bits of the least float32 that rounds to infinity in each kind. Those of NaN are larger. */
static const uint32_t OVERFLOWS[] = {0x477FF000, 0x7F7F8000, 0x7F800000};

/* ---- One value at a time, for any processor. Values travel as the bits of a float32. ---- */

INLINE float as_float(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE uint32_t as_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
/* A choice without a branch, which compilers can vectorise. */
INLINE uint32_t choose(int condition, uint32_t yes, uint32_t no) { return no ^ ((yes ^ no) & -(uint32_t)condition); }

INLINE uint32_t load(const char *from, int kind) {
    uint32_t wide;
    uint16_t narrow;
    if (kind == SINGLE) { memcpy(&wide, from, 4); return wide; }
    memcpy(&narrow, from, 2);
    if (kind == BFLOAT) return (uint32_t)narrow << 16;
    uint32_t magnitude = narrow & 0x7FFF;
    uint32_t normal = (magnitude << 13) + choose(magnitude < 0x7C00, 112 << 23, 224 << 23);
    uint32_t subnormal = as_bits((float)(int32_t)magnitude * 0x1p-24f);
    return (uint32_t)(narrow & 0x8000) << 16 | choose(magnitude < 0x400, subnormal, normal);
}

INLINE void store(char *to, int kind, uint32_t bits) {
    if (kind == SINGLE) { memcpy(to, &bits, 4); return; }
    uint16_t narrow = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    if (kind == HALF) {
        uint32_t magnitude = bits & 0x7FFFFFFF;
        uint32_t normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
        uint32_t subnormal = as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f); /* the addition rounds */
        narrow = (bits >> 16 & 0x8000) | choose(magnitude < 113 << 23, subnormal, normal);
    }
    memcpy(to, &narrow, 2);
}

typedef struct { char *start; int64_t stride; } Rows;

INLINE int cast_plainly(Rows from, int from_kind, Rows to, int to_kind, int64_t height, int64_t left, int64_t right) {
    int overflows = 0;
    for (int64_t row = 0; row < height; row++, from.start += from.stride, to.start += to.stride)
        for (int64_t column = left; column < right; column++) {
            uint32_t bits = load(from.start + column * SIZE[from_kind], from_kind);
            overflows |= (bits & 0x7FFFFFFF) >= OVERFLOWS[to_kind];
            store(to.start + column * SIZE[to_kind], to_kind, bits);
        }
    return !overflows;
}

INLINE void transpose_plainly(Rows from, Rows to, int size, int top, int bottom, int left, int right) {
    for (int column = left; column < right; column++)
        for (int row = top; row < bottom; row++)
            memcpy(to.start + column * to.stride + row * size, from.start + row * from.stride + column * size, size);
}

/* Constant kinds let the compiler make a loop of its own for each pair. */
#define WITH_TARGET(cast, from_kind, ...)                                     \
    (to_kind == HALF     ? cast(from, from_kind, to, HALF, __VA_ARGS__)       \
     : to_kind == BFLOAT ? cast(from, from_kind, to, BFLOAT, __VA_ARGS__)     \
                         : cast(from, from_kind, to, SINGLE, __VA_ARGS__))
#define WITH_KINDS(cast, ...)                                                 \
    (from_kind == HALF     ? WITH_TARGET(cast, HALF, __VA_ARGS__)             \
     : from_kind == BFLOAT ? WITH_TARGET(cast, BFLOAT, __VA_ARGS__)           \
                           : WITH_TARGET(cast, SINGLE, __VA_ARGS__))

#ifdef VECTOR
#include "kernel_avx2.h"
#endif

static int cast(Rows from, int from_kind, Rows to, int to_kind, int64_t height, int64_t width) {
    int64_t done = 0;
#ifdef VECTOR
    done = has_vectors ? width - width % 8 : 0;
    if (done && !cast_vectors(from, from_kind, to, to_kind, height, done)) return 0;
#endif
    return done == width || WITH_KINDS(cast_plainly, height, done, width);
}

static void transpose(Rows from, Rows to, int size, int height, int width) {
    int rows_done = 0, columns_done = 0;
#ifdef VECTOR
    if (has_vectors) {
        rows_done = height - height % 16, columns_done = width - width % 8;
        transpose_vectors(from, to, size, rows_done, columns_done);
    }
#endif
    if (size == 2) {
        transpose_plainly(from, to, 2, rows_done, height, 0, columns_done);
        transpose_plainly(from, to, 2, 0, height, columns_done, width);
    } else {
        transpose_plainly(from, to, 4, rows_done, height, 0, columns_done);
        transpose_plainly(from, to, 4, 0, height, columns_done, width);
    }
}

/* Cast a matrix, rounding to nearest even. Returns 0, with `to` unfinished, if a result is not finite. */
int convert(char *from, int64_t from_stride, int from_kind, char *to, int64_t to_stride, int to_kind,
            int64_t height, int64_t width, int transposed) {
    if (!transposed) return cast((Rows){from, from_stride}, from_kind, (Rows){to, to_stride}, to_kind, height, width);

    /* Through a compact tile: a stride that is a power of two would put a whole column into one cache set. */
    _Alignas(CACHE_LINE) char memory[TILE_ROWS * TILE_COLUMNS * 4];
    int size = SIZE[to_kind];
    Rows tile = {memory, TILE_COLUMNS * size};
    int is_finite = 1;
    for (int64_t top = 0; top < height; top += TILE_ROWS)
        for (int64_t left = 0; is_finite && left < width; left += TILE_COLUMNS) {
            int rows = MIN(TILE_ROWS, height - top), columns = MIN(TILE_COLUMNS, width - left);
            Rows source = {from + top * from_stride + left * SIZE[from_kind], from_stride};
            Rows target = {to + left * to_stride + top * size, to_stride};
            is_finite = cast(source, from_kind, tile, to_kind, rows, columns);
            transpose(tile, target, size, rows, columns);
        }
#ifdef VECTOR
    _mm_sfence(); /* streamed stores are not ordered by themselves */
#endif
    return is_finite;
}

/* Read `count` runs of a file, `stride` apart, one after another into `to`. Returns how many came whole. */
int64_t gather(int file, int64_t offset, int64_t stride, char *to, int64_t length, int64_t count) {
    int64_t done = 0;
    while (done < count && pread(file, to + done * length, length, offset + done * stride) == length) done++;
    return done;
}

/* Add each row of a compact matrix of halves to the totals. Returns 0 if the work is left to numpy. */
int add_rows(const uint16_t *halves, int64_t height, int64_t width, double *totals) {
#ifdef VECTOR
    if (has_vectors && width % 8 == 0) return add_row_vectors(halves, height, width, totals);
#endif
    return 0;
}

/* Quantise groups of halves to 4 bits. Returns 0 if the work is left to numpy, as a group out of range is. */
int encode(const uint16_t *halves, int64_t groups, int64_t group, char *codes, uint16_t *scales, uint16_t *biases) {
#ifdef VECTOR
    if (has_vectors && group % 8 == 0) return encode_vectors(halves, groups, group, codes, scales, biases);
#endif
    return 0;
}

/* Add weights (outputs x inputs) times x (inputs x TOKENS) to sums (outputs x TOKENS). All are aligned float32, and
 * the steps count values. Returns 0 if the work is left to numpy. */
int multiply(const float *weights, int64_t output_step, int64_t input_step, int64_t outputs, int64_t inputs,
             const float *x, float *sums) {
#ifdef VECTOR
    if (has_vectors && __builtin_cpu_supports("fma"))
        return multiply_vectors(weights, output_step, input_step, outputs, inputs, x, sums);
#endif
    return 0;
}
