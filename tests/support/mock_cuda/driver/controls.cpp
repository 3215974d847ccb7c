// What tests can read and set. __init__.py wraps these.

#include "streams.h"

API int64_t* mock_variable(const char* name) {
    static const std::map<std::string, int64_t*> variables = {
        {"capacity", &capacity},
        {"in_use", &in_use},
        {"polls_until_done", &polls_until_done},
    };
    return variables.at(name);
}

// A line for each counter: its group, its name and its value.
API const char* mock_counts() {
    LOCKED;
    static thread_local std::string text;
    text.clear();
    for (const auto& [name, value] : counts) text += name + " " + std::to_string(value) + "\n";
    return text.c_str();
}

API int mock_queued(Stream* stream) {
    LOCKED;
    return resolve(stream)->end().position;
}

API int mock_inject_fault(int error, Stream* stream) {
    RUNTIME_CALL;
    enqueue(stream, [error] { fault = error; });
    return OK;
}

API int mock_poison(void* address, size_t size, Stream* stream) {
    RUNTIME_CALL;
    return enqueue_fill(address, POISON, size, stream ?: default_stream(on_device(address)->gpu));
}

API char* mock_readable(void* address) {
    LOCKED;
    return readable(address, 0);
}
