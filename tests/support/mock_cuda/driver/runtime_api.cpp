// The runtime API, as far as CuPy needs it here. attach.py sends CuPy's calls to these functions.

#include "streams.h"

API int mock_unsupported() { return NOT_SUPPORTED; }

// GPUs. Asking which there are makes no context, and still works after a fault.

API int cudaGetLastError() { return fault; }
API int cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
API int cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_VERSION); }
API int cudaGetDeviceCount(int* count) { return answer(count, visible().size()) ?: check_gpu(0); }
API int cudaGetDevice(int* gpu) { return check_gpu(0) ?: answer(gpu, std::max(current, 0)); }

API int cudaSetDevice(int gpu) {
    UNLESS_FAULTED;
    return use_gpu(gpu);
}
API int cudaDeviceGetAttribute(int* value, int attribute, int gpu) {
    return read_attribute(value, attribute, gpu);
}
API int cudaDeviceGetPCIBusId(char* text, int length, int gpu) {
    return write_bus_id(text, length, gpu);
}

// The start of CUDA 13's cudaDeviceProp.
struct Properties {
    char name[256] = "Mock GPU", identifiers[28] = {};
    size_t memory = capacity, shared_bytes = 48 << 10;
    int registers = 1 << 16, warp = 32;
    size_t pitch = INT32_MAX;
    int threads = 1024, block[3] = {1024, 1024, 64}, grid[3] = {INT32_MAX, 65535, 65535};
    size_t constant_bytes = 64 << 10;
    int major = 9, minor = 0;
    size_t texture_alignments[2] = {512, 32};
    int multiprocessors = 1, others[80] = {};
};
API int cudaGetDeviceProperties(Properties* properties, int gpu) {
    return check_gpu(gpu) ?: answer(properties, Properties{});
}

// Memory. Freeing waits for the whole GPU, as it does on a card.

static int host_wait(int status) {
    ++counts["cupy waits"];
    return status;
}

API int cudaMalloc(void** address, size_t size) {
    RUNTIME_CALL;
    return arena.allocate(address, size);
}
API int cudaFree(void* address) {
    RUNTIME_CALL;
    return address ? host_wait(wait_for_gpu()) ?: arena.release(address) : OK;
}
API int cudaHostAlloc(void** address, size_t size, unsigned) {
    RUNTIME_CALL;
    char* bytes = static_cast<char*>(aligned_alloc(PAGE, whole_pages(size)));
    if (!bytes) return OUT_OF_MEMORY;
    memset(bytes, POISON, size);
    return answer(address, add_region(bytes, bytes, size, NONE));
}
API int cudaFreeHost(char* address) {
    RUNTIME_CALL;
    if (int status = host_wait(wait_for_gpu())) return status;
    if (!regions.erase(address)) return INVALID_VALUE;
    free(address);
    return OK;
}
API int cudaMemGetInfo(size_t* unused, size_t* total) {
    RUNTIME_CALL;
    *total = capacity;
    return answer(unused, std::max<int64_t>(capacity - in_use, 0));
}

struct PointerAttributes {
    int type, gpu;
    const void *on_device, *on_host;
};
API int cudaPointerGetAttributes(PointerAttributes* attributes, const void* address) {
    RUNTIME_CALL;
    enum { UNKNOWN, HOST, DEVICE };
    if (const Region* region = on_device(address))
        *attributes = {DEVICE, region->gpu, address, nullptr};
    else if (region_of(address))
        *attributes = {HOST, current, address, address};
    else
        *attributes = {UNKNOWN, -2, nullptr, address};
    return OK;
}

API int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, Stream* stream) {
    RUNTIME_CALL;
    constexpr int INFERRED = 4;
    if (size && kind != INFERRED && kind != !!on_device(to) + 2 * !!on_device(from))
        return INVALID_VALUE;
    return enqueue_copy(to, from, size, stream, "cupy");
}
API int cudaMemcpy(void* to, const void* from, size_t size, int kind) {
    RUNTIME_CALL;
    if (int status = cudaMemcpyAsync(to, from, size, kind, nullptr)) return status;
    return on_device(to) && on_device(from) ? OK : host_wait(wait_for(resolve(nullptr)->end()));
}
API int cudaMemsetAsync(void* to, int byte, size_t size, Stream* stream) {
    RUNTIME_CALL;
    return enqueue_fill(to, byte, size, stream);
}
API int cudaMemset(void* to, int byte, size_t size) {
    return cudaMemsetAsync(to, byte, size, nullptr);
}

// Streams and events.

API int cudaDeviceSynchronize() {
    RUNTIME_CALL;
    return host_wait(wait_for_gpu());
}
API int cudaStreamCreateWithFlags(Stream** stream, unsigned flags) {
    RUNTIME_CALL;
    return answer(stream, new Stream{current, !(flags & NON_BLOCKING)});
}
API int cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
    return cudaStreamCreateWithFlags(stream, flags);
}
API int cudaStreamCreate(Stream** stream) { return cudaStreamCreateWithFlags(stream, 0); }
API int cudaStreamDestroy(Stream*) { return fault; }
API int cudaStreamIsCapturing(Stream*, int* status) { return fault ?: answer(status, 0); }

API int cudaStreamGetFlags(Stream* stream, unsigned* flags) {
    RUNTIME_CALL;
    return answer(flags, resolve(stream)->is_blocking ? 0 : NON_BLOCKING);
}
API int cudaStreamSynchronize(Stream* stream) {
    RUNTIME_CALL;
    return host_wait(wait_for(enqueue(stream, nullptr)));
}
API int cudaStreamQuery(Stream* stream) {
    RUNTIME_CALL;
    return poll(resolve(stream)->end(), resolve(stream)->polls, polls_until_done);
}
API int cudaStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    RUNTIME_CALL;
    enqueue(stream, nullptr, {event->mark});
    return OK;
}
API int cudaLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
    RUNTIME_CALL;
    enqueue(stream, [=] { arena.set_open(false), function(argument); });
    return OK;
}

API int cudaEventCreateWithFlags(Event** event, unsigned) {
    RUNTIME_CALL;
    return answer(event, new Event{current});
}
API int cudaEventDestroy(Event* event) {
    UNLESS_FAULTED;
    delete event;
    return OK;
}
API int cudaEventRecord(Event* event, Stream* stream) {
    RUNTIME_CALL;
    return record(event, stream);
}
API int cudaEventQuery(Event* event) {
    UNLESS_FAULTED;
    return poll(event->mark, event->polls, polls_until_done);
}
API int cudaEventSynchronize(Event* event) {
    UNLESS_FAULTED;
    return host_wait(wait_for(event->mark));
}
API int cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    UNLESS_FAULTED;
    if (!start->time || !end->time) return INVALID_HANDLE;
    if (!is_reached(start->mark) || !is_reached(end->mark)) return NOT_READY;
    using Milliseconds = std::chrono::duration<float, std::milli>;
    return answer(milliseconds, Milliseconds(*end->time - *start->time).count());
}
