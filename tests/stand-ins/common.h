// Settings, the call log, violations and seeded randomness. Each library has its own copy, so that it loads alone.
#pragma once

#include <fcntl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

namespace stand_in {

inline void write_line(int fd, const char* prefix, const char* format, va_list arguments) {
    char line[1024];
    size_t length = snprintf(line, sizeof line, "%s", prefix);
    length = std::min(length + vsnprintf(line + length, sizeof line - length, format, arguments), sizeof line - 1);
    line[length++] = '\n';
    // A single write keeps the lines of different threads and processes apart.
    if (write(fd, line, length) < 0) abort();
}

[[noreturn, gnu::format(printf, 1, 2)]] inline void violation(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line(STDERR_FILENO, "stand-in: ", format, arguments);
    va_end(arguments);
    abort();
}

inline long long setting(const char* name, long long otherwise) {
    const char* text = getenv(name);
    if (!text || !*text) return otherwise;
    char* end;
    long long value = strtoull(text, &end, 10);
    if (*end) violation("%s must be a number, but is \"%s\"", name, text);
    return value;
}

[[gnu::format(printf, 1, 2)]] inline void log_call(const char* format, ...) {
    static const int fd = [] {
        const char *folder = getenv("STAND_IN_LOG"), *rank = getenv("RANK");
        if (!folder || !*folder) return -1;
        std::string path = std::string(folder) + "/" + (rank ? rank : std::to_string(getpid())) + ".log";
        int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
        if (fd < 0) violation("STAND_IN_LOG: cannot open %s: %m", path.c_str());
        return fd;
    }();
    if (fd < 0) return;
    va_list arguments;
    va_start(arguments, format);
    write_line(fd, "", format, arguments);
    va_end(arguments);
}

// Whether this is one of devicemesh's own threads. Their polls are not logged and do not hurry held-back work.
inline bool in_background() {
    thread_local const bool background = [] {
        char name[16] = {};
        prctl(PR_GET_NAME, name);
        return std::string_view(name).starts_with("devicemesh-");
    }();
    return background;
}

// FNV-1a.
inline uint64_t hash(std::string_view text) {
    uint64_t value = 0xcbf29ce484222325;
    for (unsigned char byte : text) value = (value ^ byte) * 0x100000001b3;
    return value;
}

// A seeded number below `bound` (SplitMix64), different on each rank. Call it under the runtime's lock.
inline uint64_t random_below(uint64_t bound) {
    static uint64_t state = hash(std::to_string(setting("STAND_IN_SEED", 0)) + "/" + (getenv("RANK") ?: ""));
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (z ^ z >> 31) % bound;
}

using Microseconds = int64_t;

inline Microseconds now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1'000'000 + time.tv_nsec / 1000;
}

}  // namespace stand_in
