// The one thread that runs the work of all streams. It runs work as late, and as far out of order, as the
// vector clocks allow.
#include <signal.h>
#include <sys/eventfd.h>

#include <thread>

#include "driver.h"

namespace stand_in {

constexpr Microseconds never = INT64_MAX;

void Driver::start_engine() {
    doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (doorbell < 0) violation("eventfd: %m");
    std::thread([this] { run_engine(); }).detach();
}

Clock Driver::enqueue(const char* call, int device, CUstream handle, Step step, const Clock& after) {
    Stream& target = stream(call, device, handle);
    // A stream keeps its random priority for dozens of operations, so that it can run far ahead of another.
    if (!target.delay || random_below(48) == 0) {
        target.priority = random_below(1000);
        target.delay = random_below(8) ? 500 + random_below(2000) : 10'000;
    }
    target.clock = position(call, device, handle);
    target.clock.ticks[target.index]++;
    target.queue.push_back({call, std::move(step), target.clock, after, now() + target.delay});
    if (target.queue.size() == 1) wake_at(target.queue.front().due);
    return target.clock;
}

void Driver::spawn(Microseconds not_before, Step step) {
    tasks.push_back({not_before, std::move(step)});
    wake_at(not_before);
}

bool Driver::reached(const Clock& point, const Stream* except) const {
    for (size_t i = 0; i < point.ticks.size(); i++)
        if (streams[i].get() != except && streams[i]->finished < point.ticks[i]) return false;
    return true;
}

bool Driver::query(const Clock& point) {
    if (reached(point)) {
        host.join(point);
        return true;
    }
    if (!in_background() && !wanted.covers(point)) {
        wanted.join(point);
        wake_at(0);
    }
    return false;
}

void Driver::block_until(const std::function<bool()>& done) { progressed.wait(mutex, done); }

void Driver::synchronize(Clock point) {
    wanted.join(point);
    if (!reached(point)) wake_at(0);
    block_until([&] { return query(point); });
}

void Driver::wake_on(int fd, short events) { watched.push_back({fd, events, 0}); }

void Driver::wake_at(Microseconds time) {
    if (time >= next_wake) return;
    next_wake = time;
    if (asleep) eventfd_write(doorbell, 1);
    asleep = false;
}

// Work that the host did not ask about is held back until it is due. The exception is a host that waits for a peer,
// since that peer may be waiting for just this work.
Stream* Driver::pick_stream() {
    Stream *best = nullptr, *held_back = nullptr;
    Microseconds time = now(), first_due = never;
    for (auto& stream : streams) {
        if (stream->queue.empty() || stream->stalled) continue;
        const Operation& head = stream->queue.front();
        if (!reached(head.clock, stream.get()) || !reached(head.after)) continue;
        bool eligible = head.due <= time || stream->finished < wanted.at(stream->index);
        Stream*& choice = eligible ? best : held_back;
        if (!choice || stream->priority > choice->priority) choice = stream.get();
        first_due = std::min(first_due, head.due);
    }
    if (best) return best;
    if (!reached(wanted)) return held_back;
    wake_at(first_due);
    return nullptr;
}

bool Driver::run_streams() {
    bool any_finished = false;
    for (auto& stream : streams) stream->stalled = false;
    while ((running = pick_stream())) {
        running->stalled = !running->queue.front().step();
        if (running->stalled) continue;
        running->queue.pop_front();
        running->finished++;
        any_finished = true;
    }
    return any_finished;
}

// Returns whether a task has begun and not finished.
bool Driver::run_tasks() {
    bool any_waiting = false;
    tasks.remove_if([&](Task& task) {
        if (task.not_before > now()) {
            wake_at(task.not_before);
            return false;
        }
        bool finished = task.step();
        any_waiting |= !finished;
        return finished;
    });
    return any_waiting;
}

void Driver::sleep() {
    Microseconds left = std::clamp<Microseconds>(next_wake - now(), 0, 1'000'000'000);
    timespec timeout = {left / 1'000'000, left % 1'000'000 * 1000};
    wake_on(doorbell, POLLIN);
    asleep = true;
    unlock();
    progressed.notify_all();
    ppoll(watched.data(), watched.size(), &timeout, nullptr);
    eventfd_t rings;
    if (watched.back().revents) eventfd_read(doorbell, &rings);
    lock();
    asleep = false;
}

void Driver::run_engine() {
    prctl(PR_SET_NAME, "stand-in");
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    open_arena_to_this_thread();
    lock();
    for (;;) {
        watched.clear();
        next_wake = never;
        bool tasks_waiting = run_tasks();
        // A task may be waiting for what the streams have just finished.
        if (run_streams() && tasks_waiting) wake_at(0);
        sleep();
    }
}

}  // namespace stand_in

extern "C" stand_in::Runtime* stand_in_runtime() { return &stand_in::driver; }
