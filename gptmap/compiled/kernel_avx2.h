/* kernel.c's loops for x86 processors with AVX2 and F16C, eight values at a time. */

static int has_vectors;

__attribute__((constructor)) static void detect_vectors(void) {
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    has_vectors = __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

/* ---- Casting ---- */

VECTOR INLINE __m256 load8(const void *from, int kind) {
    if (kind == SINGLE) return _mm256_loadu_ps(from);
    __m128i narrow = _mm_loadu_si128(from);
    if (kind == HALF) return _mm256_cvtph_ps(narrow);
    return (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16);
}

VECTOR INLINE void store8(void *to, int kind, __m256 values) {
    if (kind == SINGLE) {
        _mm256_storeu_ps(to, values);
    } else if (kind == HALF) {
        _mm_storeu_si128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    } else {
        __m256i is_odd = _mm256_srli_epi32((__m256i)values, 16) & _mm256_set1_epi32(1);
        __m256i nudge = _mm256_add_epi32(is_odd, _mm256_set1_epi32(0x7FFF));
        __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32((__m256i)values, nudge), 16);
        _mm_storeu_si128(to, _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1)));
    }
}

VECTOR INLINE int cast8(Rows from, int from_kind, Rows to, int to_kind, int64_t height, int64_t width) {
    __m256i largest = _mm256_setzero_si256();
    for (int64_t row = 0; row < height; row++, from.start += from.stride, to.start += to.stride)
        for (int64_t column = 0; column < width; column += 8) {
            __m256 values = load8(from.start + column * SIZE[from_kind], from_kind);
            largest = _mm256_max_epi32(largest, (__m256i)values & _mm256_set1_epi32(0x7FFFFFFF));
            store8(to.start + column * SIZE[to_kind], to_kind, values);
        }
    return !_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, _mm256_set1_epi32(OVERFLOWS[to_kind] - 1)));
}

/* Halves that only move need no widening. */
VECTOR INLINE int copy16(Rows from, Rows to, int64_t height, int64_t width) {
    __m256i largest = _mm256_setzero_si256();
    for (int64_t row = 0; row < height; row++, from.start += from.stride, to.start += to.stride)
        for (int64_t column = 0; column < width; column += 16) {
            __m256i halves = _mm256_loadu_si256((void *)(from.start + column * 2));
            largest = _mm256_max_epi16(largest, halves & _mm256_set1_epi16(0x7FFF));
            _mm256_storeu_si256((void *)(to.start + column * 2), halves);
        }
    return !_mm256_movemask_epi8(_mm256_cmpgt_epi16(largest, _mm256_set1_epi16(0x7BFF)));
}

VECTOR static int cast_vectors(Rows from, int from_kind, Rows to, int to_kind, int64_t height, int64_t width) {
    if (from_kind == HALF && to_kind == HALF && width % 16 == 0) return copy16(from, to, height, width);
    return WITH_KINDS(cast8, height, width);
}

/* ---- Transposing ---- */

/* Each 128-bit lane holds a square of `side` rows. Interleaving them log2(side) times transposes it. */
VECTOR INLINE void transpose_squares(const char *from, int64_t from_stride, char *to, int64_t to_stride, int side) {
    __m256i rows[8], mixed[8];
    for (int n = 0; n < side; n++) {
        __m128i upper = _mm_loadu_si128((const void *)(from + n * from_stride));
        __m128i lower = _mm_loadu_si128((const void *)(from + (n + side) * from_stride));
        rows[n] = _mm256_inserti128_si256(_mm256_castsi128_si256(upper), lower, 1);
    }
    for (int round = 1; round < side; round *= 2) {
        for (int n = 0; n < side / 2; n++) {
            __m256i a = rows[n], b = rows[n + side / 2];
            mixed[2 * n] = side == 8 ? _mm256_unpacklo_epi16(a, b) : _mm256_unpacklo_epi32(a, b);
            mixed[2 * n + 1] = side == 8 ? _mm256_unpackhi_epi16(a, b) : _mm256_unpackhi_epi32(a, b);
        }
        for (int n = 0; n < side; n++) rows[n] = mixed[n];
    }
    for (int n = 0; n < side; n++) _mm256_storeu_si256((void *)(to + n * to_stride), rows[n]);
}

/* Whole cache lines go straight to memory, which spares fetching their old contents. */
VECTOR INLINE void stream(const char *from, char *to, int length) {
    for (int byte = 0; byte < length; byte += 32)
        _mm256_stream_si256((void *)(to + byte), _mm256_load_si256((const void *)(from + byte)));
}

/* The processor cannot foresee such short runs. A prefetch beyond the array does no harm. */
INLINE void prefetch(const char *start, int length) {
    for (int byte = 0; byte < length + CACHE_LINE - 1; byte += CACHE_LINE) __builtin_prefetch(start + byte);
}

VECTOR INLINE void transpose_tile(Rows from, Rows to, int size, int height, int width) {
    enum { ROWS_AHEAD = 16 };
    _Alignas(CACHE_LINE) char runs[8][TILE_ROWS * 4];
    int side = 16 / size, length = height * size;
    int streams = ((uintptr_t)to.start | to.stride | length) % CACHE_LINE == 0;
    for (int column = 0; column < width; column += side, to.start += side * to.stride) {
        Rows target = streams ? (Rows){runs[0], sizeof runs[0]} : to;
        for (int row = 0; row < height; row += 2 * side) {
            const char *source = from.start + row * from.stride + column * size;
            transpose_squares(source, from.stride, target.start + row * size, target.stride, side);
        }
        for (int n = 0; n < side; n++) {
            if (streams) stream(runs[n], to.start + n * to.stride, length);
            else prefetch(to.start + (n + ROWS_AHEAD) * to.stride, length);
        }
    }
}

VECTOR static void transpose_vectors(Rows from, Rows to, int size, int height, int width) {
    if (size == 2) transpose_tile(from, to, 2, height, width);
    else transpose_tile(from, to, 4, height, width);
}

/* ---- Summing ---- */

VECTOR INLINE void add4(double *totals, __m128 values) {
    _mm256_storeu_pd(totals, _mm256_loadu_pd(totals) + _mm256_cvtps_pd(values));
}

VECTOR static int add_row_vectors(const uint16_t *halves, int64_t height, int64_t width, double *totals) {
    for (int64_t row = 0; row < height; row++, halves += width)
        for (int64_t column = 0; column < width; column += 8) {
            __m256 values = load8(halves + column, HALF);
            add4(totals + column, _mm256_castps256_ps128(values));
            add4(totals + column + 4, _mm256_extractf128_ps(values, 1));
        }
    return 1;
}

/* ---- Quantising: four_bit.py's arithmetic, step for step ---- */

VECTOR INLINE __m256 round8(__m256 values) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

VECTOR INLINE float round1(float value) { return _cvtsh_ss(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)); }

VECTOR INLINE int measure_group(const uint16_t *halves, int64_t group, uint16_t *scale, uint16_t *bias) {
    __m256 lows = load8(halves, HALF), highs = lows;
    for (int64_t n = 8; n < group; n += 8) {
        lows = _mm256_min_ps(lows, load8(halves + n, HALF));
        highs = _mm256_max_ps(highs, load8(halves + n, HALF));
    }
    /* Negated, the highs are reduced by the same minimum, in the upper lane. */
    __m256 both = _mm256_min_ps(_mm256_permute2f128_ps(lows, -highs, 0x20), _mm256_permute2f128_ps(lows, -highs, 0x31));
    both = _mm256_min_ps(both, _mm256_permute_ps(both, 0x4E));
    both = _mm256_min_ps(both, _mm256_permute_ps(both, 0xB1));
    float low = both[0], high = -both[4];
    float step = round1(round1(high - low) / 15);
    *scale = _cvtss_sh(step, _MM_FROUND_TO_NEAREST_INT) & 0x7FFF;
    *bias = _cvtss_sh(low, _MM_FROUND_TO_NEAREST_INT);
    if (!(*bias & 0x7FFF)) /* of zeros of both signs, the last counts */
        for (int64_t n = 0; n < group; n++)
            if (!(halves[n] & 0x7FFF)) *bias = halves[n];
    return (as_bits(round1(step * 15) + low) & 0x7FFFFFFF) < OVERFLOWS[HALF];
}

VECTOR INLINE void code_group(const uint16_t *halves, int64_t group, char *codes, uint16_t scale, uint16_t bias) {
    __m256 low = _mm256_set1_ps(_cvtsh_ss(bias)), step = _mm256_set1_ps(scale ? _cvtsh_ss(scale) : __builtin_inff());
    for (int64_t n = 0; n < group; n += 8) {
        __m256 steps = round8(round8(load8(halves + n, HALF) - low) / step);
        __m256i code = _mm256_cvtps_epi32(_mm256_min_ps(steps, _mm256_set1_ps(15)));
        /* The first of four codes has the highest bits of its word. */
        code = _mm256_sllv_epi32(code, _mm256_setr_epi32(12, 8, 4, 0, 28, 24, 20, 16));
        __m128i words = _mm256_castsi256_si128(code) | _mm256_extracti128_si256(code, 1);
        uint64_t pair = _mm_cvtsi128_si64(words | _mm_unpackhi_epi64(words, words));
        uint32_t packed = pair | pair >> 32;
        memcpy(codes + n / 2, &packed, 4);
    }
}

VECTOR static int encode_vectors(const uint16_t *halves, int64_t groups, int64_t group, char *codes,
                                 uint16_t *scales, uint16_t *biases) {
    enum { BATCH = 64 }; /* measured together, so that their chains of roundings overlap */
    for (int64_t first = 0; first < groups; first += BATCH) {
        int64_t end = MIN(first + BATCH, groups);
        for (int64_t n = first; n < end; n++)
            if (!measure_group(halves + n * group, group, scales + n, biases + n)) return 0;
        for (int64_t n = first; n < end; n++)
            code_group(halves + n * group, group, codes + n * group / 2, scales[n], biases[n]);
    }
    return 1;
}

/* ---- Multiplying a few tokens. BLAS first repacks the weights, which takes longer than using each 32 times. ---- */

#define FUSED __attribute__((target("avx2,fma")))
enum { VECTORS = TOKENS / 8, OUTPUTS_AT_ONCE = 3, CACHED_INPUTS = 128 };

/* The sums of `count` outputs stay in registers. */
FUSED INLINE void multiply_outputs(const float *weights, int64_t output_step, int64_t input_step, int count,
                                   int64_t inputs, const float *x, float *sums) {
    __m256 totals[OUTPUTS_AT_ONCE * VECTORS];
#pragma GCC unroll 12
    for (int i = 0; i < count * VECTORS; i++) totals[i] = _mm256_loadu_ps(sums + 8 * i);
    for (int64_t input = 0; input < inputs; input++, weights += input_step, x += TOKENS) {
        __m256 factors[OUTPUTS_AT_ONCE];
#pragma GCC unroll 3
        for (int output = 0; output < count; output++) factors[output] = _mm256_set1_ps(weights[output * output_step]);
#pragma GCC unroll 4
        for (int part = 0; part < VECTORS; part++) {
            __m256 tokens = _mm256_loadu_ps(x + 8 * part);
            __asm__("" : "+x"(tokens)); /* load it once, and not for each output */
#pragma GCC unroll 3
            for (int output = 0; output < count; output++)
                totals[output * VECTORS + part] = _mm256_fmadd_ps(factors[output], tokens, totals[output * VECTORS + part]);
        }
    }
#pragma GCC unroll 12
    for (int i = 0; i < count * VECTORS; i++) _mm256_storeu_ps(sums + 8 * i, totals[i]);
}

FUSED static int multiply_vectors(const float *weights, int64_t output_step, int64_t input_step, int64_t outputs,
                                  int64_t inputs, const float *x, float *sums) {
    for (int64_t first = 0; first < inputs; first += CACHED_INPUTS) {
        int64_t count = MIN(CACHED_INPUTS, inputs - first), output = 0;
        const float *block = weights + first * input_step, *block_x = x + first * TOKENS;
        for (; output + OUTPUTS_AT_ONCE <= outputs; output += OUTPUTS_AT_ONCE)
            multiply_outputs(block + output * output_step, output_step, input_step, OUTPUTS_AT_ONCE, count, block_x,
                             sums + output * TOKENS);
        for (; output < outputs; output++)
            multiply_outputs(block + output * output_step, output_step, input_step, 1, count, block_x,
                             sums + output * TOKENS);
    }
    return 1;
}
