// Streams and events. Work runs as late as CUDA allows: once something waits for it or keeps
// polling it. So a missing wait gives wrong numbers every time.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <set>

#include "memory.h"

struct Stream;

// The point behind a stream's first `position` pieces of work.
struct Mark {
    Stream* stream = nullptr;
    uint64_t position = 0;
};

struct Work {
    std::vector<Mark> after;
    std::function<void()> run;
};

// Never freed, since a destroyed stream still finishes its work.
struct Stream {
    int gpu;
    bool is_blocking;
    std::deque<Work> waiting;
    uint64_t finished = 0;
    int64_t polls = 0;

    Mark end() { return {this, finished + waiting.size()}; }
};

struct Event {
    int gpu;
    Mark mark;
    int64_t polls = 0;
    std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

constexpr unsigned NON_BLOCKING = 1;
constexpr int64_t DEFAULT_POLLS = 3;

inline auto& busy = lasting<std::set<Stream*>>();
inline int64_t polls_until_done = DEFAULT_POLLS;  // For CuPy's events and streams.

inline Stream* default_stream(int gpu) {
    static Stream* streams[MOST_GPUS];
    return streams[gpu] ?: streams[gpu] = new Stream{gpu, true};
}

// The handles 0 and 1 both name the legacy default stream.
inline Stream* resolve(Stream* handle) {
    return reinterpret_cast<uintptr_t>(handle) <= 1 ? default_stream(current) : handle;
}

// The default stream and the blocking streams of a GPU wait for each other's earlier work.
inline Mark enqueue(Stream* handle, std::function<void()> run, std::vector<Mark> after = {}) {
    Stream *stream = resolve(handle), *legacy = default_stream(stream->gpu);
    if (stream == legacy) {
        for (Stream* other : busy)
            if (other != legacy && other->is_blocking && other->gpu == stream->gpu)
                after.push_back(other->end());
    } else if (stream->is_blocking) {
        after.push_back(legacy->end());
    }
    stream->waiting.push_back({std::move(after), std::move(run)});
    busy.insert(stream);
    return stream->end();
}

inline bool is_reached(Mark mark) { return !mark.stream || mark.stream->finished >= mark.position; }

inline void run_until(Mark mark) {
    while (!fault && !is_reached(mark)) {
        Stream* stream = mark.stream;
        for (Mark earlier : stream->waiting.front().after) run_until(earlier);
        if (fault) return;
        const Work work = std::move(stream->waiting.front());
        stream->waiting.pop_front();
        ++stream->finished;
        if (stream->waiting.empty()) busy.erase(stream);
        if (work.run) work.run();
    }
}

inline int wait_for(Mark mark) {
    run_until(mark);
    arena.set_open(false);
    return fault;
}

inline int wait_for_gpu() {
    for (Stream* stream : std::vector(busy.begin(), busy.end()))
        if (stream->gpu == current) wait_for(stream->end());
    return fault;
}

inline int poll(Mark mark, int64_t& polls, int64_t needed) {
    if (!is_reached(mark) && ++polls < needed) return NOT_READY;
    polls = 0;
    return wait_for(mark);
}

inline int record(Event* event, Stream* stream) {
    if (event->gpu != resolve(stream)->gpu) return INVALID_HANDLE;
    auto time = std::make_shared<std::chrono::steady_clock::time_point>();
    event->mark = enqueue(stream, [time] { *time = std::chrono::steady_clock::now(); });
    event->time = time;
    event->polls = 0;
    return OK;
}

// Work that reads device memory by the addresses that programs hold.
inline int enqueue_kernel(Stream* stream, const std::string& name, std::function<void()> run) {
    if (resolve(stream)->gpu != current) return INVALID_HANDLE;
    ++counts["launches " + name];
    enqueue(stream, [run = std::move(run)] { arena.set_open(true), run(); });
    return OK;
}

// Pageable memory is read and written late too: CUDA only says that such a copy may block.
inline int enqueue_copy(void* to, const void* from, size_t size, Stream* stream, const char* who) {
    if (size == 0) return OK;
    char *target = readable(to, size), *source = readable(from, size);
    if (!target || !source) return INVALID_VALUE;
    const bool up = on_device(to), down = on_device(from);
    if (up || down) {
        const char* route = up && down ? " on_device" : up ? " from_host" : " to_host";
        counts[who + std::string(route)] += size;
        ++counts[who + std::string(" copies")];
        counts[who + std::string(" read_backs")] += !region_of(to);
    }
    enqueue(stream, [=] { memmove(target, source, size); });
    return OK;
}

inline int enqueue_fill(void* to, int byte, size_t size, Stream* stream) {
    char* target = on_device(to) ? readable(to, size) : nullptr;
    if (!target) return size ? INVALID_VALUE : OK;
    enqueue(stream, [=] { memset(target, byte, size); });
    return OK;
}
