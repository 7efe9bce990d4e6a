// Collectives, sends, receives and groups on the host: their checks, and their way onto a stream.
#include "comm.h"

namespace stand_in {

struct Group {
    int depth = 0;
    ncclResult_t error = ncclSuccess;
    ncclComm* comm = nullptr;
    CUstream stream = nullptr;
    std::vector<Call> calls;
};

static thread_local Group group;

bool in_group() { return group.depth > 0; }

static bool is_transfer(const Call& call) { return call.kind == send_to || call.kind == receive_from; }

static void check_in_place(const ncclComm& comm, const Call& call) {
    if (!call.in.overlaps(call.out)) return;
    size_t offset = comm.rank * call.bytes;
    bool in_place = call.kind == all_gather       ? call.in.data == call.out.data + offset
                    : call.kind == reduce_scatter ? call.out.data == call.in.data + offset
                                                  : call.in.data == call.out.data;
    if (!in_place)
        violation("%s: the buffers overlap but are not in place for rank %d (send %p, receive %p, count of %zu bytes)",
                  call.name, comm.rank, call.in.data, call.out.data, call.bytes);
}

// A group's calls run at once, so none may write what another uses. A rank may send a buffer onto itself.
static void check_group(const ncclComm& comm, const std::vector<Call>& calls) {
    auto to_self = [&](const Call& call) { return is_transfer(call) && call.peer == comm.rank; };
    std::vector<size_t> sent_to_self, received_from_self;
    for (const Call& call : calls) {
        if (to_self(call)) (call.kind == send_to ? sent_to_self : received_from_self).push_back(call.bytes);
        for (const Call& other : calls) {
            if (&call == &other || (to_self(call) && to_self(other) && call.out == other.in)) continue;
            if (call.out.overlaps(other.in) || call.out.overlaps(other.out))
                violation("%s writes a buffer that %s in the same group uses", call.name, other.name);
        }
    }
    if (sent_to_self != received_from_self)
        violation("a rank's sends to itself need matching receives in the same group");
}

// What a launch must run after. NCCL serialises one communicator's operations, and with NCCL_LAUNCH_ORDER_IMPLICIT
// those of a device. On recent drivers they may still overlap, so this orders no memory.
static Clock predecessors(const char* call, const ncclComm& comm, CUstream stream) {
    static const bool implicit_order = setting("NCCL_LAUNCH_ORDER_IMPLICIT", 0) == 1;
    Clock after = comm.last, position = runtime().position(call, comm.device, stream);
    for (const ncclComm* other : live_comms) {
        if (other == &comm || other->device != comm.device) continue;
        if (implicit_order)
            after.join(other->last);
        else if (!position.covers(other->last))
            violation(
                "%s on communicator %d is unordered with an operation of communicator %d, and "
                "NCCL_LAUNCH_ORDER_IMPLICIT is not 1",
                call, comm.serial, other->serial);
    }
    return after;
}

void finish_launch(ncclComm& comm) {
    std::exchange(comm.launch, nullptr)();
    comm.in_progress = nullptr;
}

static ncclResult_t launch(ncclComm& comm, CUstream stream, std::vector<Call> calls) {
    const char* name = calls.size() == 1 ? calls[0].name : "ncclGroupEnd";
    check_group(comm, calls);
    if (ncclResult_t error = connect_transports(comm)) return error;
    for (const ncclComm* other : live_comms)
        if (other->device == comm.device && other->launch)
            violation("%s: a launch on communicator %d is still in progress, so their order is undefined", name,
                      other->serial);

    comm.in_progress = name;
    comm.launch = [&comm, name, stream, step = exchange(comm, std::move(calls))] {
        comm.last = runtime().enqueue(name, comm.device, stream, step, predecessors(name, comm, stream));
    };
    uint64_t serial = ++comm.launches;
    // The first launch is always late, since NCCL connects then.
    if (comm.blocking || (serial > 1 && random_below(4) == 0)) {
        finish_launch(comm);
        return ncclSuccess;
    }
    // Polling makes the launch happen sooner, which keeps tests fast. It also happens without polling.
    comm.polls_before_launch = random_below(3);
    runtime().spawn(now() + 2000, [&comm, serial] {
        if (comm.launch && comm.launches == serial) finish_launch(comm);
        return true;
    });
    return ncclInProgress;
}

static ncclResult_t check_arguments(ncclComm& comm, const Call& call) {
    if (comm.state()) return comm.state();
    if (comm.finalized) violation("%s: communicator %d was finalized", call.name, comm.serial);
    if (!size_of(call.type)) violation("%s: type %d is not modelled", call.name, call.type);
    if (unsigned(call.op) > ncclMin) violation("%s: reduction %d is not modelled", call.name, call.op);
    if (call.peer < 0 || call.peer >= comm.size)
        return fail(comm.blocking ? nullptr : &comm, ncclInvalidArgument,
                    std::string(call.name) + ": invalid root " + std::to_string(call.peer));
    return ncclSuccess;
}

static void measure_buffers(const ncclComm& comm, Call& call) {
    bool is_root = call.peer == comm.rank;
    call.in.bytes = call.bytes * (call.kind == reduce_scatter ? comm.size : 1);
    call.out.bytes = call.bytes * (call.kind == all_gather ? comm.size : 1);
    if (call.kind == receive_from || (call.kind == broadcast && !is_root)) call.in.bytes = 0;
    if (call.kind == send_to || (call.kind == reduce && !is_root)) call.out.bytes = 0;
}

static ncclResult_t submit(const char* name, Kind kind, const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, int peer, ncclComm_t handle, CUstream stream) {
    Locked locked(runtime());
    ncclComm& comm = ready(name, handle);
    log_call("%s comm=%d count=%zu type=%d op=%d peer=%d stream=%p", name, comm.serial, count, type, op, peer, stream);
    require_device(name, comm);
    Call call = {name,
                 kind,
                 count * size_of(type),
                 type,
                 op,
                 peer,
                 {static_cast<char*>(const_cast<void*>(in))},
                 {static_cast<char*>(out)}};
    if (ncclResult_t error = check_arguments(comm, call)) {
        if (in_group()) group.error = error;
        return error;
    }
    if (!count) return ncclSuccess;
    measure_buffers(comm, call);
    check_in_place(comm, call);
    if (!in_group()) return launch(comm, stream, {call});

    if (group.comm && (group.comm != &comm || group.stream != stream))
        violation("%s: a group over several communicators or streams is not modelled", name);
    group.comm = &comm;
    group.stream = stream;
    group.calls.push_back(call);
    return ncclSuccess;
}

extern "C" {

ncclResult_t ncclGroupStart() {
    log_call("ncclGroupStart");
    group.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    log_call("ncclGroupEnd");
    if (!in_group()) violation("ncclGroupEnd without ncclGroupStart");
    if (--group.depth) return ncclSuccess;
    Group ended = std::exchange(group, {});
    if (ended.error || ended.calls.empty()) return ended.error;
    Locked locked(runtime());
    return launch(ready(__func__, ended.comm), ended.stream, std::move(ended.calls));
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, all_reduce, in, out, count, type, op, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, reduce_scatter, in, out, count, type, op, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return submit(__func__, all_gather, in, out, count, type, ncclSum, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return submit(__func__, broadcast, in, out, count, type, ncclSum, root, comm, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, reduce, in, out, count, type, op, root, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return submit(__func__, send_to, in, nullptr, count, type, ncclSum, peer, comm, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, receive_from, nullptr, out, count, type, ncclSum, peer, comm, stream);
}

}  // extern "C"
}  // namespace stand_in
