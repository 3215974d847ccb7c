// The fused GPU kernels. They perform the operations of cpu_kernels.py in the same order; change
// the two together. cuda_kernels.py compiles this file once for each ELEMENT type, with fused
// multiply-add off and subnormals kept, and defines the constants that Python shares with it.
//
// It includes no header, so that NVRTC alone can compile it.

typedef long long Index;
typedef unsigned long long Bits;

// Element types. Half-precision conversions round to nearest, ties to even, and turn every NaN
// into 0x7FFF. They are integer code, which memory traffic hides and which a host can run too.

__device__ __forceinline__ unsigned drop_bits(unsigned bits, int count) {
    return (bits + ((1u << (count - 1)) - 1) + ((bits >> count) & 1)) >> count;
}

template <class T> struct Full {
    typedef T Stored;
    typedef T Wide;
    static __device__ __forceinline__ T absent() { return -T(0); }
    static __device__ __forceinline__ T widen(T value) { return value; }
    static __device__ __forceinline__ T narrow(T value) { return value; }
};
typedef Full<double> float64;
typedef Full<float> float32;

struct Half {
    typedef unsigned short Stored;
    typedef float Wide;
    static __device__ __forceinline__ Stored absent() { return 0x8000; }
};

struct bfloat16 : Half {
    static __device__ __forceinline__ float widen(unsigned bits) {
        return __uint_as_float(bits << 16);
    }
    static __device__ __forceinline__ Stored narrow(float value) {
        const unsigned bits = __float_as_uint(value);
        return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : drop_bits(bits, 16);
    }
};

struct float16 : Half {
    static constexpr unsigned REBIAS = (127 - 15) << 23;

    static __device__ __forceinline__ float widen(unsigned bits) {
        const unsigned magnitude = bits & 0x7FFF;
        // Floats in [0.5, 1) are 2**-24 apart, as float16's subnormals are.
        const unsigned subnormal = __float_as_uint(__uint_as_float(0x3F000000 | magnitude) - 0.5f);
        unsigned result = magnitude < 0x0400 ? subnormal : (magnitude << 13) + REBIAS;
        result = magnitude >= 0x7C00 ? result | 0x7F800000 : result;
        return __uint_as_float(result | (bits ^ magnitude) << 16);
    }
    static __device__ __forceinline__ Stored narrow(float value) {
        const unsigned bits = __float_as_uint(value), magnitude = bits & 0x7FFFFFFF;
        const unsigned subnormal = __float_as_uint(__uint_as_float(magnitude) + 0.5f) - 0x3F000000;
        unsigned result = magnitude < 0x38800000 ? subnormal : drop_bits(magnitude - REBIAS, 13);
        result = magnitude >= 0x47800000 ? 0x7C00 : result;
        return magnitude > 0x7F800000 ? 0x7FFF : result | (bits ^ magnitude) >> 16;
    }
};

typedef ELEMENT Element;
typedef Element::Stored Stored;
typedef Element::Wide Wide;
constexpr bool IS_HALF = sizeof(Stored) == 2;

// Memory access. A thread takes LANES elements: one 16-byte access of the stored type.

constexpr int LANES = 16 / sizeof(Stored);

template <class T, int N = LANES> struct alignas(N == 1 ? sizeof(T) : 16) Vector {
    T at[N];
};

template <class T, int N = LANES>
__device__ __forceinline__ Vector<T, N> load(const T* from) {
    return *reinterpret_cast<const Vector<T, N>*>(from);
}

template <class T, int N>
__device__ __forceinline__ void store(T* to, const Vector<T, N>& values) {
    *reinterpret_cast<Vector<T, N>*>(to) = values;
}

// Users' gradients may start anywhere. They are then read one element at a time, as tails are.
__device__ __forceinline__ bool is_aligned(const void* at) {
    return reinterpret_cast<Bits>(at) % 16 == 0;
}

__device__ __forceinline__ Index first_element() {
    return (Index(blockIdx.x) * THREADS + threadIdx.x) * LANES;
}

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

// Packing. A piece fills `span` elements at `offset`: `count` from `source`, then absent ones.

struct Piece {
    Index start;  // Where the piece begins among the elements that the launch covers.
    const Stored* source;
    Index count, offset, span;
};

__device__ __forceinline__ void copy_piece(Stored* buffer, const Piece piece) {
    const Index i = first_element() - piece.start;
    Stored* to = buffer + piece.offset;
    if (i + LANES <= piece.count && is_aligned(piece.source) && is_aligned(to)) {
        // Intrinsics, because NVRTC splits a plain store here into single elements.
        const uint4 bits = __ldg(reinterpret_cast<const uint4*>(piece.source + i));
        return __stwb(reinterpret_cast<uint4*>(to + i), bits);
    }
#pragma unroll 1
    for (Index k = i; k < i + LANES && k < piece.span; ++k)
        to[k] = k < piece.count ? piece.source[k] : Element::absent();
}

template <class Table>
__device__ __forceinline__ Piece own_piece(const Table& pieces, Index piece_count) {
    Index low = 0, high = piece_count;
    while (high - low > 1) {
        const Index middle = (low + high) / 2;
        if (pieces[middle].start <= first_element()) low = middle;
        else high = middle;
    }
    return pieces[low];
}

struct Pieces {
    Piece at[MAX_PIECES];
};

KERNEL pack_few(Stored* buffer, const Pieces pieces, Index piece_count) {
    copy_piece(buffer, own_piece(pieces.at, piece_count));
}

KERNEL pack_many(Stored* buffer, const Piece* pieces, Index piece_count) {
    copy_piece(buffer, own_piece(pieces, piece_count));
}

// The ordered sum.

struct Terms {
    const Stored* arrays[MAX_TERMS];
    Wide weights[MAX_TERMS];
};

template <int N>
__device__ __forceinline__ void sum_at(Index i, Wide* out, const Terms& terms, int count,
                                       bool fresh) {
    Vector<Wide, N> sum;
#pragma unroll
    for (int k = 0; k < N; ++k) sum.at[k] = -Wide(0);  // Adding to it changes no term's bits.
    if (!fresh) sum = load<Wide, N>(out + i);

    constexpr int AT_ONCE = 4;  // Loads in flight.
    for (int first = 0; first < count; first += AT_ONCE) {
        Vector<Stored, N> term[AT_ONCE];
#pragma unroll
        for (int t = 0; t < AT_ONCE; ++t)
            if (first + t < count) term[t] = load<Stored, N>(terms.arrays[first + t] + i);
#pragma unroll
        for (int t = 0; t < AT_ONCE; ++t) {
            if (first + t >= count) break;
#pragma unroll
            for (int k = 0; k < N; ++k)
                sum.at[k] = sum.at[k] + terms.weights[first + t] * Element::widen(term[t].at[k]);
        }
    }
    store(out + i, sum);
}

KERNEL ordered_sum(Wide* out, Index size, const Terms terms, Index count, Index fresh) {
    const Index i = first_element();
    bool is_whole = i + LANES <= size && is_aligned(out);
    for (int t = 0; t < count; ++t) is_whole &= is_aligned(terms.arrays[t]);
    if (is_whole) return sum_at<LANES>(i, out, terms, count, fresh);
#pragma unroll 1
    for (Index k = i; k < i + LANES && k < size; ++k) sum_at<1>(k, out, terms, count, fresh);
}

// Block norms. A block's squares are folded in half until one is left. The first two folds are
// shared by a team of threads, whose loads are then side by side; one thread does the rest.

constexpr int QUARTER = BLOCK / 4, TEAMS = THREADS / TEAM, SHARE = QUARTER / TEAM;

// What is left at `at` once a quarter has been folded down to WIDTH elements.
template <int WIDTH> __device__ __forceinline__ double folded(const double* at) {
    return folded<2 * WIDTH>(at) + folded<2 * WIDTH>(at + WIDTH);
}
template <> __device__ __forceinline__ double folded<QUARTER>(const double* at) { return *at; }

// The part of a non-negative float64 that falls into one bin of an exact sum (see core/exact.py).
__device__ __forceinline__ Bits part_in_bin(Bits bits, int bin) {
    const int exponent = (bits >> 52) & 0x7FF;
    if (exponent == 0x7FF) return bin == NON_FINITE;
    const Bits mantissa = (bits & ((1ull << 52) - 1)) | Bits(exponent != 0) << 52;
    const int shift = (exponent ? exponent - 1 : 0) - bin * BIN_BITS;
    if (shift >= BIN_BITS || shift <= -64) return 0;
    return (shift >= 0 ? mantissa << shift : mantissa >> -shift) & ((1ull << BIN_BITS) - 1);
}

KERNEL add_squares(Bits* bins, const Wide* __restrict__ values, Index block_count) {
    __shared__ double quarters[TEAMS][QUARTER + 1];  // The padding spreads rows over banks.
    __shared__ Bits totals[TEAMS];
    const int thread = threadIdx.x, team = thread / TEAM, column = thread % TEAM * SHARE;
    Bits part = 0;  // Thread b collects bin b.

    for (Index first = Index(blockIdx.x) * TEAMS; first < block_count;
         first += Index(gridDim.x) * TEAMS) {
        const Index left = block_count - first;
        if (team < left) {
            const Wide* mine = values + (first + team) * BLOCK + column;
            Vector<Wide, SHARE> part_of[4];
#pragma unroll
            for (int q = 0; q < 4; ++q) part_of[q] = load<Wide, SHARE>(mine + q * QUARTER);
#pragma unroll
            for (int k = 0; k < SHARE; ++k) {
                const double a = part_of[0].at[k], b = part_of[1].at[k];
                const double c = part_of[2].at[k], d = part_of[3].at[k];
                quarters[team][column + k] = (a * a + c * c) + (b * b + d * d);
            }
        }
        __syncthreads();
        if (thread < TEAMS)
            totals[thread] = thread < left ? __double_as_longlong(folded<1>(quarters[thread])) : 0;
        __syncthreads();
        if (thread <= NON_FINITE)
            for (int t = 0; t < TEAMS; ++t) part += part_in_bin(totals[t], thread);
    }
    if (part) atomicAdd(bins + thread, part);
}

// A checksum. Each word has an odd factor of its own, so a change to any one word shows.

KERNEL checksum(Bits* total, const unsigned* words, Index vector_count) {
    Bits sum = 0;
    for (Index i = Index(blockIdx.x) * THREADS + threadIdx.x; i < vector_count;
         i += Index(gridDim.x) * THREADS) {
        const Vector<unsigned, 4> some = load<unsigned, 4>(words + 4 * i);
        const Bits factor = Bits(i + 1) * 0x9E3779B97F4A7C15ull;
#pragma unroll
        for (int k = 0; k < 4; ++k) sum += some.at[k] * ((factor ^ factor >> (29 + k)) | 1);
    }
    if (sum) atomicAdd(total, sum);
}

// The update: scale, clip, the rule and the cast in one pass.

struct Operands {
    Stored* weights;
    Wide *master, *sums, *first, *second, *third;
    const int *block_tensors, *rows;
    const double* table;
    Index size;
};

// The coefficients for element i, or null if its tensor is to be left alone.
__device__ __forceinline__ const double* row_for(const Operands& on, Index i) {
    if (i >= on.size) return nullptr;
    const int row = on.rows[on.block_tensors[i / BLOCK]];
    return row < 0 ? nullptr : on.table + Index(row) * COLUMNS;
}

// The weights at full precision. A master that no longer rounds to its weight was edited away.
__device__ __forceinline__ Vector<Wide> load_weights(const Operands& on, Index i) {
    const Vector<Stored> stored = load(on.weights + i);
    Vector<Wide> weights;
    if (IS_HALF) weights = load(on.master + i);
#pragma unroll
    for (int k = 0; k < LANES; ++k)
        if (!IS_HALF || Element::narrow(weights.at[k]) != stored.at[k])
            weights.at[k] = Element::widen(stored.at[k]);
    return weights;
}

__device__ __forceinline__ void store_weights(const Operands& on, Index i, Vector<Wide> weights) {
    Vector<Stored> stored;
#pragma unroll
    for (int k = 0; k < LANES; ++k) stored.at[k] = Element::narrow(weights.at[k]);
    store(on.weights + i, stored);
    if (IS_HALF) store(on.master + i, weights);
}

__device__ __forceinline__ float root(float value) { return sqrtf(value); }
__device__ __forceinline__ double root(double value) { return sqrt(value); }

template <bool IS_AMSGRAD> __device__ __forceinline__ void adam(const Operands& on) {
    const Index i = first_element();
    const double* row = row_for(on, i);
    if (!row) return;
    const Vector<Wide> sums = load(on.sums + i);
    Vector<Wide> first = load(on.first + i), second = load(on.second + i);
    Vector<Wide> weights = load_weights(on, i), largest;
    if (IS_AMSGRAD) largest = load(on.third + i);
    const Wide scale = row[SCALE], decay = row[L2_DECAY];
    const Wide first_rate = row[FIRST_RATE], second_rate = row[SECOND_RATE];
    const Wide beta2 = row[MOMENTUM], correction = row[SECOND_CORRECTION];
    const Wide eps = row[EPS], shrink = row[SHRINK], step_size = row[STEP_SIZE];
#pragma unroll
    for (int k = 0; k < LANES; ++k) {
        Wide gradient = sums.at[k] * scale;
        if (decay != 0) gradient = gradient + decay * weights.at[k];
        first.at[k] = first.at[k] + (gradient - first.at[k]) * first_rate;
        second.at[k] = second.at[k] * beta2 + (second_rate * gradient) * gradient;
        Wide square = second.at[k];
        if (IS_AMSGRAD) square = largest.at[k] = largest.at[k] > square ? largest.at[k] : square;
        const Wide change = step_size * (first.at[k] / (root(square) * correction + eps));
        weights.at[k] = weights.at[k] * shrink - change;
    }
    store(on.first + i, first);
    store(on.second + i, second);
    if (IS_AMSGRAD) store(on.third + i, largest);
    store_weights(on, i, weights);
}

KERNEL adam_update(const Operands on) { adam<false>(on); }

// Left to aim at more blocks on a multiprocessor, the assembler spills a register in float64.
extern "C" __global__ void __launch_bounds__(THREADS, 2) amsgrad_update(const Operands on) {
    adam<true>(on);
}

KERNEL load_update(const Operands on) {
    const Index i = first_element();
    if (row_for(on, i)) store(on.sums + i, load_weights(on, i));
}

KERNEL store_update(const Operands on) {
    const Index i = first_element();
    if (row_for(on, i)) store_weights(on, i, load(on.sums + i));
}

KERNEL sgd_update(const Operands on) {
    const Index i = first_element();
    const double* row = row_for(on, i);
    if (!row) return;
    const Vector<Wide> sums = load(on.sums + i);
    Vector<Wide> weights = load_weights(on, i), velocities;
    const Wide scale = row[SCALE], decay = row[L2_DECAY], step_size = row[STEP_SIZE];
    const Wide momentum = row[MOMENTUM], rate = row[FIRST_RATE];
    const bool nesterov = row[NESTEROV] != 0, is_first = row[IS_FIRST_UPDATE] != 0;
    if (momentum != 0) velocities = load(on.first + i);
#pragma unroll
    for (int k = 0; k < LANES; ++k) {
        Wide gradient = sums.at[k] * scale;
        if (decay != 0) gradient = gradient + decay * weights.at[k];
        if (momentum != 0) {
            velocities.at[k] = is_first ? gradient : velocities.at[k] * momentum + rate * gradient;
            gradient = nesterov ? gradient + momentum * velocities.at[k] : velocities.at[k];
        }
        weights.at[k] = weights.at[k] - step_size * gradient;
    }
    if (momentum != 0) store(on.first + i, velocities);
    store_weights(on, i, weights);
}
