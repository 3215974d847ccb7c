// The driver API: all that Open MPI calls, and CuPy's modules and launches. Only MPI copies
// through it, which is how the counters tell the two apart.

#include <dlfcn.h>

#include "grid.h"

// Contexts and GPUs. A context's handle is its GPU's number plus one.

static thread_local std::vector<int> pushed;

API int cuInit(unsigned) { return check_gpu(0); }
API int cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
API int cuDeviceGetCount(int* count) { return answer(count, visible().size()); }
API int cuDeviceGet(int* device, int gpu) { return check_gpu(gpu) ?: answer(device, gpu); }
API int cuDeviceCanAccessPeer(int* can, int gpu, int peer) { return answer(can, gpu != peer); }
API int cuCtxGetCurrent(intptr_t* context) { return answer(context, current + 1); }
API int cuCtxSetCurrent(intptr_t context) { return answer(&current, context - 1); }

API int cuDeviceGetAttribute(int* value, int attribute, int gpu) {
    return read_attribute(value, attribute, gpu);
}
API int cuDeviceGetPCIBusId(char* text, int length, int gpu) {
    return write_bus_id(text, length, gpu);
}
API int cuCtxGetDevice(int* gpu) {
    return current == NONE ? INVALID_CONTEXT : answer(gpu, current);
}
API int cuCtxPushCurrent_v2(intptr_t context) {
    pushed.push_back(current);
    return cuCtxSetCurrent(context);
}
API int cuCtxPopCurrent_v2(intptr_t* context) {
    if (pushed.empty()) return INVALID_CONTEXT;
    if (context) *context = current + 1;
    current = pushed.back();
    pushed.pop_back();
    return OK;
}
API int cuDevicePrimaryCtxGetState(int gpu, unsigned* flags, int* active) {
    return check_gpu(gpu) ?: (*flags = 0, answer(active, has_context[gpu]));
}
API int cuDevicePrimaryCtxRetain(intptr_t* context, int gpu) {
    return check_gpu(gpu) ?: (has_context[gpu] = true, answer(context, gpu + 1));
}

API int cuGetErrorName(int status, const char** name) {
    static const std::map<int, const char*> names = {
        {INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE"},
        {INVALID_IMAGE, "CUDA_ERROR_INVALID_IMAGE"},
        {INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT"},
        {214, "CUDA_ERROR_ECC_UNCORRECTABLE"},
        {INVALID_HANDLE, "CUDA_ERROR_INVALID_HANDLE"},
        {NOT_FOUND, "CUDA_ERROR_NOT_FOUND"},
        {ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS"},
        {710, "CUDA_ERROR_ASSERT"},
        {719, "CUDA_ERROR_LAUNCH_FAILED"},
    };
    return answer(name, names.count(status) ? names.at(status) : "CUDA_ERROR_UNKNOWN");
}
API int cuGetErrorString(int, const char** text) { return answer(text, "on the mock driver"); }

// Memory.

API int cuMemAlloc_v2(void** address, size_t size) {
    DRIVER_CALL;
    return arena.allocate(address, size);
}
API int cuMemFree_v2(void* address) {
    DRIVER_CALL;
    return wait_for_gpu() ?: arena.release(address);
}
API int cuMemHostRegister_v2(char* address, size_t size, unsigned) {
    DRIVER_CALL;
    add_region(address, address, size, NONE);
    return OK;
}
API int cuMemHostUnregister(char* address) {
    DRIVER_CALL;
    return regions.erase(address) ? OK : INVALID_VALUE;
}
API int cuMemGetAddressRange_v2(void** base, size_t* size, void* address) {
    DRIVER_CALL;
    const Region* region = on_device(address);
    return region ? (*base = region->base, answer(size, region->size)) : NOT_FOUND;
}
API int cuMemcpyAsync(void* to, const void* from, size_t size, Stream* stream) {
    DRIVER_CALL;
    return enqueue_copy(to, from, size, stream, "mpi");
}

// Memory that CUDA does not know has every attribute zero.
static int describe(void* value, int attribute, const Region* region) {
    enum { CONTEXT = 1, MEMORY_TYPE = 2, BUFFER_ID = 7, IS_MANAGED = 8 };
    const int gpu = region ? region->gpu : NONE;
    switch (attribute) {
        case CONTEXT: return answer(static_cast<intptr_t*>(value), gpu + 1);
        case MEMORY_TYPE: return answer(static_cast<int*>(value), !!region + (gpu != NONE));
        case BUFFER_ID: return answer(static_cast<uint64_t*>(value), region ? region->id : 0);
        case IS_MANAGED: return answer(static_cast<int*>(value), 0);
        default: return INVALID_VALUE;
    }
}
API int cuPointerGetAttribute(void* value, int attribute, void* address) {
    UNLESS_FAULTED;
    return region_of(address) ? describe(value, attribute, region_of(address)) : INVALID_VALUE;
}
API int cuPointerGetAttributes(unsigned count, int* attributes, void** values, void* address) {
    UNLESS_FAULTED;
    for (unsigned i = 0; i < count; ++i)
        if (int status = describe(values[i], attributes[i], region_of(address))) return status;
    return OK;
}
API int cuPointerSetAttribute(const void*, int, void* address) {
    UNLESS_FAULTED;
    return on_device(address) ? OK : INVALID_VALUE;
}

// Open MPI asks whether an address is from these allocators, and none is.
API int cuMemRetainAllocationHandle() { return INVALID_VALUE; }
API int cuMemGetAllocationPropertiesFromHandle() { return INVALID_VALUE; }
API int cuMemGetAccess() { return INVALID_VALUE; }
API int cuMemPoolGetAccess() { return INVALID_VALUE; }
API int cuMemRelease() { return INVALID_VALUE; }

API int cuIpcGetMemHandle(IpcHandle* handle, void* address) {
    DRIVER_CALL;
    return export_memory(handle, address);
}
API int cuIpcOpenMemHandle_v2(void** address, IpcHandle handle, unsigned) {
    DRIVER_CALL;
    return import_memory(address, handle);
}
API int cuIpcCloseMemHandle(void* address) {
    DRIVER_CALL;
    return close_import(address);
}
// Open MPI 5.0 sends an event's handle along with the memory's, but no rank opens it.
API int cuIpcGetEventHandle(IpcHandle* handle, Event*) {
    DRIVER_CALL;
    return answer(handle, IpcHandle{});
}

// Streams and events.

API int cuStreamCreate(Stream** stream, unsigned flags) {
    DRIVER_CALL;
    return answer(stream, new Stream{current, !(flags & NON_BLOCKING)});
}
API int cuStreamDestroy_v2(Stream*) { return fault; }
API int cuStreamSynchronize(Stream* stream) {
    DRIVER_CALL;
    ++counts["mpi waits"];
    return wait_for(enqueue(stream, nullptr));
}
API int cuStreamQuery(Stream* stream) {
    DRIVER_CALL;
    return poll(resolve(stream)->end(), resolve(stream)->polls, DEFAULT_POLLS);
}
API int cuEventCreate(Event** event, unsigned) {
    DRIVER_CALL;
    return answer(event, new Event{current});
}
API int cuEventDestroy_v2(Event* event) {
    UNLESS_FAULTED;
    delete event;
    return OK;
}
API int cuEventRecord(Event* event, Stream* stream) {
    DRIVER_CALL;
    return record(event, stream);
}
API int cuEventQuery(Event* event) {
    UNLESS_FAULTED;
    return poll(event->mark, event->polls, DEFAULT_POLLS);
}

// Kernels. A module's image is the path of the shared library that build.py made of it.

struct Module {
    int gpu;
    void* library;
};

struct Function {
    int gpu;
    const KernelEntry* entry;
};

API int cuModuleLoadData(Module** module, const char* image) {
    DRIVER_CALL;
    void* library = dlopen(image, RTLD_NOW);
    if (!library) fprintf(stderr, "the mock GPU cannot load a kernel: %s\n", dlerror());
    return library ? answer(module, new Module{current, library}) : INVALID_IMAGE;
}
API int cuModuleUnload(Module*) { return fault; }  // It stays, for launches that are still queued.

API int cuModuleGetFunction(Function** function, Module* module, const char* name) {
    DRIVER_CALL;
    const std::string symbol = std::string("entry_") + name;
    auto* entry = static_cast<const KernelEntry*>(dlsym(module->library, symbol.c_str()));
    return entry ? answer(function, new Function{module->gpu, entry}) : NOT_FOUND;
}
API int cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                       unsigned x, unsigned y, unsigned z, unsigned shared_bytes, Stream* stream,
                       void** arguments, void** extra) {
    DRIVER_CALL;
    if (shared_bytes || extra) return NOT_SUPPORTED;
    if (function->gpu != current) return INVALID_HANDLE;
    return grid::launch(function->entry, {grid_x, grid_y, grid_z}, {x, y, z}, stream, arguments);
}

API int mock_parameter_sizes(Function* function, unsigned* sizes) {
    const KernelEntry& entry = *function->entry;
    for (unsigned i = 0; i < entry.count; ++i) sizes[i] = entry.parameters[i].size;
    return entry.count;
}
