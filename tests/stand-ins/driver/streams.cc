// Streams and events. All ordering is arithmetic on clocks: an event is a copy of one, and a wait joins it.
#include "driver.h"

namespace stand_in {

struct Event {
    int device;
    bool timed;
    Clock clock;
    // When the latest record executed. Each record has its own, as an earlier one may still be queued.
    std::shared_ptr<Microseconds> time;
};

static auto& events = *new Handles<CUevent, Event>;

// A new stream reuses a drained stream's index, which keeps vector clocks short. It continues that stream's
// count of operations, so that old clocks stay valid.
Stream& Driver::open_stream(int device, bool joins_null_stream) {
    size_t index = 0;
    while (index < streams.size() && !(streams[index]->destroyed && streams[index]->queue.empty())) index++;
    if (index == streams.size()) streams.push_back(std::make_unique<Stream>());
    Stream& stream = *streams[index];
    stream = {index, device, nullptr, joins_null_stream, false, {}, {}, stream.finished};
    stream.clock.ticks.resize(index + 1);
    stream.clock.ticks[index] = stream.finished;
    return stream;
}

Stream& Driver::stream(const char* call, int device, CUstream handle) {
    if (!handle || handle == CU_STREAM_LEGACY) return *devices[device].null_stream;
    if (handle == CU_STREAM_PER_THREAD) violation("%s: the per-thread stream is not modelled", call);
    Stream& found = *stream_handles.get(call, handle);
    if (found.device != device)
        violation("%s: stream %p belongs to device %d, not to device %d", call, handle, found.device, device);
    return found;
}

Clock Driver::position(const char* call, int device, CUstream handle) {
    Stream &target = stream(call, device, handle), &null_stream = *devices[device].null_stream;
    Clock clock = target.clock;
    clock.join(host);
    if (target.joins_null_stream) clock.join(null_stream.clock);
    if (&target == &null_stream)
        for (auto& other : streams)
            if (other->device == device && other->joins_null_stream) clock.join(other->clock);
    return clock;
}

void Driver::synchronize_device(int device) {
    Clock everything;
    for (auto& stream : streams)
        if (stream->device == device) everything.join(stream->clock);
    synchronize(everything);
}

static Event& own_event(const char* call, CUevent handle) {
    Event& event = events.get(call, handle);
    driver.require_current(call, event.device);
    return event;
}

static CUresult create_stream(const char* call, CUstream* handle, unsigned flags) {
    if (flags & ~CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    Locked locked(driver);
    Stream& stream = driver.open_stream(driver.current_device(call), !flags);
    *handle = stream.handle = driver.stream_handles.add(&stream);
    log_call("%s stream=%p", call, *handle);
    return CUDA_SUCCESS;
}

extern "C" {

CUresult cuStreamCreate(CUstream* stream, unsigned flags) { return create_stream(__func__, stream, flags); }

// A priority is only a hint, so nothing may depend on it.
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
    return create_stream(__func__, stream, flags);
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    log_call("cuCtxGetStreamPriorityRange");
    Locked locked(driver);
    driver.current_device(__func__);
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
    log_call("cuStreamDestroy stream=%p", handle);
    Locked locked(driver);
    Stream& stream = *driver.stream_handles.get("cuStreamDestroy", handle);
    driver.require_current("cuStreamDestroy", stream.device);
    stream.destroyed = true;
    driver.stream_handles.remove(handle);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    log_call("cuStreamSynchronize stream=%p [sync]", stream);
    Locked locked(driver);
    driver.synchronize(driver.position(__func__, driver.current_device(__func__), stream));
    driver.release_pools();
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    if (!in_background()) log_call("cuStreamQuery stream=%p [query]", stream);
    Locked locked(driver);
    bool idle = driver.query(driver.position(__func__, driver.current_device(__func__), stream));
    return idle ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    log_call("cuStreamWaitEvent stream=%p event=%p", stream, event);
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    Locked locked(driver);
    driver.stream(__func__, driver.current_device(__func__), stream).clock.join(events.get(__func__, event).clock);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    if (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) return CUDA_ERROR_INVALID_VALUE;
    Locked locked(driver);
    *event = events.add({driver.current_device(__func__), !(flags & CU_EVENT_DISABLE_TIMING)});
    log_call("cuEventCreate event=%p", *event);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    log_call("cuEventDestroy event=%p", event);
    Locked locked(driver);
    own_event("cuEventDestroy", event);
    events.remove(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
    log_call("cuEventRecord event=%p stream=%p", handle, stream);
    Locked locked(driver);
    Event& event = own_event(__func__, handle);
    event.time = std::make_shared<Microseconds>();
    event.clock = driver.enqueue(__func__, event.device, stream, [time = event.time] {
        *time = now();
        return true;
    });
    return CUDA_SUCCESS;
}

// This call needs no current context, and cudarc sets none for it.
CUresult cuEventQuery(CUevent event) {
    if (!in_background()) log_call("cuEventQuery event=%p [query]", event);
    Locked locked(driver);
    return driver.query(events.get(__func__, event).clock) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    log_call("cuEventSynchronize event=%p [sync]", event);
    Locked locked(driver);
    driver.synchronize(own_event(__func__, event).clock);
    driver.release_pools();
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    log_call("cuEventElapsedTime start=%p end=%p [query]", start, end);
    Locked locked(driver);
    Event &first = own_event("cuEventElapsedTime", start), &last = own_event("cuEventElapsedTime", end);
    if (!first.timed || !last.timed || !first.time || !last.time) return CUDA_ERROR_INVALID_HANDLE;
    if (!driver.query(first.clock) || !driver.query(last.clock)) return CUDA_ERROR_NOT_READY;
    *milliseconds = (*last.time - *first.time) / 1000.0f;
    return CUDA_SUCCESS;
}

// The name that CUDA 12's headers use.
#undef cuEventElapsedTime
[[gnu::alias("cuEventElapsedTime_v2")]] CUresult cuEventElapsedTime(float*, CUevent, CUevent);

}  // extern "C"
}  // namespace stand_in
