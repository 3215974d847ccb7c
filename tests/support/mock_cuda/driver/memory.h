// Device and pinned memory. Device memory is one file, which other ranks can map, mapped twice:
// at the addresses that programs get, which fault except while a kernel runs, and for copies.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "machine.h"

constexpr size_t ARENA = 64ul << 30, PAGE = 4096;
constexpr int POISON = 0xFF;  // NaN in every floating-point type.

struct Region {
    char *base, *readable;
    size_t size;
    int gpu;  // NONE for pinned memory.
    uint64_t id;
};

inline auto& regions = lasting<std::map<const char*, Region>>();
inline int64_t capacity = 16l << 30, in_use;

inline char* add_region(char* base, char* readable, size_t size, int gpu) {
    static uint64_t ids;
    regions[base] = {base, readable, size, gpu, ++ids};
    return base;
}

inline const Region* region_of(const void* address) {
    auto next = regions.upper_bound(static_cast<const char*>(address));
    if (next == regions.begin()) return nullptr;
    const Region& region = (--next)->second;
    return address < region.base + region.size ? &region : nullptr;
}

inline const Region* on_device(const void* address) {
    const Region* region = region_of(address);
    return region && region->gpu != NONE ? region : nullptr;
}

// Where the host can reach these bytes, or null if they run past their allocation.
inline char* readable(const void* address, size_t size) {
    char* bytes = static_cast<char*>(const_cast<void*>(address));
    const Region* region = on_device(address);
    if (!region) return bytes;
    const size_t offset = bytes - region->base;
    return offset + size <= region->size ? region->readable + offset : nullptr;
}

inline char* map_file(int file, size_t offset, size_t size, int access) {
    void* address = mmap(nullptr, size, access, MAP_SHARED | MAP_NORESERVE, file, offset);
    if (address == MAP_FAILED) perror("the mock GPU cannot map its memory"), abort();
    return static_cast<char*>(address);
}

inline size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

class Arena {
    std::multimap<size_t, size_t> freed_;  // Offsets by size.
    size_t end_ = 0;

public:
    const int file = memfd_create("mock-gpu", MFD_CLOEXEC);
    char* const base = map_file(file, 0, ARENA, PROT_NONE);
    char* const shadow = map_file(file, 0, ARENA, PROT_READ | PROT_WRITE);

    Arena() {
        if (ftruncate(file, ARENA)) perror("the mock GPU cannot size its memory"), abort();
    }

    // A freed address comes back, as on a card, which tries MPI's cache of mappings.
    int allocate(void** address, size_t size) {
        if (size == 0) return answer(address, nullptr);
        if (size > ARENA - end_ || in_use + int64_t(size) > capacity) return OUT_OF_MEMORY;
        size_t offset = end_;
        if (auto found = freed_.find(whole_pages(size)); found != freed_.end()) {
            offset = found->second;
            freed_.erase(found);
        } else {
            end_ += whole_pages(size);
        }
        in_use += size;
        memset(shadow + offset, POISON, size);
        return answer(address, add_region(base + offset, shadow + offset, size, current));
    }

    int release(void* address) {
        const Region* region = on_device(address);
        if (!region || region->base != address) return INVALID_VALUE;
        const size_t offset = region->base - base, size = whole_pages(region->size);
        fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
        freed_.emplace(size, offset);
        in_use -= region->size;
        regions.erase(base + offset);
        return OK;
    }

    void set_open(bool wanted) {
        static bool is_open;
        if (is_open != wanted) mprotect(base, end_, wanted ? PROT_READ | PROT_WRITE : PROT_NONE);
        is_open = wanted;
    }
};

inline auto& arena = lasting<Arena>();

struct IpcHandle {
    int process, file;
    uint64_t offset, size, id, unused[4];
};
static_assert(sizeof(IpcHandle) == 64);

inline int export_memory(IpcHandle* handle, const void* address) {
    const Region* region = on_device(address);
    if (!region) return INVALID_VALUE;
    *handle = {getpid(), arena.file, uint64_t(region->base - arena.base), region->size, region->id};
    return OK;
}

inline int import_memory(void** address, const IpcHandle& handle) {
    if (handle.process == getpid()) return INVALID_CONTEXT;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.file);
    const int file = open(path, O_RDWR);
    if (file < 0) return INVALID_HANDLE;
    char* base = map_file(file, handle.offset, handle.size, PROT_NONE);
    char* shadow = map_file(file, handle.offset, handle.size, PROT_READ | PROT_WRITE);
    close(file);
    return answer(address, add_region(base, shadow, handle.size, current));
}

inline int close_import(void* address) {
    const Region* region = on_device(address);
    if (!region || region->base != address) return INVALID_VALUE;
    munmap(region->base, region->size);
    munmap(region->readable, region->size);
    regions.erase(static_cast<char*>(address));
    return OK;
}
