// Kernels that come compiled, and so have host versions here: cuBLAS's real matrix products, and
// the uniform numbers of CuPy's generator. Neither gives a card's bits.

#include "streams.h"

enum { BLAS_NOT_SUPPORTED = 15, BLAS_EXECUTION_FAILED = 13 };
enum DataType { FLOAT32 = 0, FLOAT64 = 1, FLOAT16 = 2 };

struct Blas {
    Stream* stream = nullptr;
};

API int cublasCreate_v2(Blas** handle) { return answer(handle, new Blas); }
API int cublasDestroy_v2(Blas* handle) { return delete handle, OK; }
API int cublasGetMathMode(Blas*, int* mode) { return answer(mode, 0); }
API int cublasSetStream_v2(Blas* handle, Stream* stream) { return answer(&handle->stream, stream); }

// By columns, as in BLAS.
struct Matrix {
    void* data;
    int leading;
    long long stride;
    bool is_transposed;

    template <class T> T& at(int batch, long row, long column) const {
        if (is_transposed) std::swap(row, column);
        return static_cast<T*>(data)[batch * stride + column * leading + row];
    }
};

template <class T, class Sum>
static std::function<void()> product(int m, int n, int k, int batches, Matrix a, Matrix b, Matrix c,
                                     const void* alpha, const void* beta) {
    if (*static_cast<const Sum*>(alpha) != 1 || *static_cast<const Sum*>(beta) != 0) return nullptr;
    return [=] {
        std::vector<Sum> left(size_t(m) * k), sums(m);
        for (int batch = 0; batch < batches; ++batch) {
            for (long p = 0; p < k; ++p)
                for (int i = 0; i < m; ++i) left[p * m + i] = a.at<T>(batch, i, p);
            for (int j = 0; j < n; ++j) {
                sums.assign(m, 0);
                for (long p = 0; p < k; ++p) {
                    const Sum factor = b.at<T>(batch, p, j);
#pragma omp simd
                    for (int i = 0; i < m; ++i) sums[i] += left[p * m + i] * factor;
                }
                for (int i = 0; i < m; ++i) c.at<T>(batch, i, j) = sums[i];
            }
        }
    };
}

API int cublasGemmStridedBatchedEx(Blas* handle, int a_turns, int b_turns, int m, int n, int k,
                                   const void* alpha, void* a, int a_type, int a_leading,
                                   long long a_stride, void* b, int b_type, int b_leading,
                                   long long b_stride, const void* beta, void* c, int type,
                                   int c_leading, long long c_stride, int batches) {
    LOCKED;
    if (fault) return BLAS_EXECUTION_FAILED;
    if (a_type != type || b_type != type || type > FLOAT16) return BLAS_NOT_SUPPORTED;
    const auto make = type == FLOAT32   ? product<float, float>
                      : type == FLOAT64 ? product<double, double>
                                        : product<_Float16, float>;
    const auto work = make(m, n, k, batches, {a, a_leading, a_stride, a_turns != 0},
                           {b, b_leading, b_stride, b_turns != 0}, {c, c_leading, c_stride, false},
                           alpha, beta);
    if (!work) return BLAS_NOT_SUPPORTED;
    return enqueue_kernel(handle->stream, "cublas_gemm", work) ? BLAS_EXECUTION_FAILED : 0;
}

API int cublasGemmEx(Blas* handle, int a_turns, int b_turns, int m, int n, int k, const void* alpha,
                     void* a, int a_type, int a_leading, void* b, int b_type, int b_leading,
                     const void* beta, void* c, int type, int c_leading) {
    return cublasGemmStridedBatchedEx(handle, a_turns, b_turns, m, n, k, alpha, a, a_type,
                                      a_leading, 0, b, b_type, b_leading, 0, beta, c, type,
                                      c_leading, 0, 1);
}

// SplitMix64, with its state in the first word of the generator's.

API void mock_seed(int, uint64_t* state, uint64_t seed, long, Stream* stream) {
    LOCKED;
    enqueue_kernel(stream, "curand_seed", [=] { *state = seed; });
}

API void mock_uniform(int, uint64_t* state, long, float* out, long count, Stream* stream) {
    LOCKED;
    enqueue_kernel(stream, "curand_uniform", [=] {
        for (long i = 0; i < count; ++i) {
            uint64_t bits = *state += 0x9E3779B97F4A7C15;
            bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
            bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
            out[i] = (bits >> 40) * 0x1p-24f;
        }
    });
}

// CuPy does not check whether these launches succeeded, so an error code would go unnoticed.
API void mock_cannot_launch() {
    fputs("the mock GPU cannot run this kernel, which comes compiled in CuPy's wheel\n", stderr);
    abort();
}
