// A communicator's life: init, split, polling, and its three ends.
#include "comm.h"

#include <sys/random.h>

namespace stand_in {

constexpr std::string_view id_prefix = "stand-in ";

static ncclComm& live(const char* call, ncclComm_t comm) {
    if (std::find(live_comms.begin(), live_comms.end(), comm) == live_comms.end())
        violation("%s: communicator %p was aborted, destroyed or never made", call, comm);
    return *comm;
}

ncclComm& ready(const char* call, ncclComm_t handle) {
    ncclComm& comm = live(call, handle);
    if (comm.state() == ncclInProgress)
        violation("%s: %s on communicator %d is still in progress", call, comm.in_progress, comm.serial);
    return comm;
}

void require_device(const char* call, const ncclComm& comm) {
    int current = runtime().current_device(call);
    if (current != comm.device)
        violation("%s: communicator %d is on device %d, but %d is current", call, comm.serial, comm.device, current);
}

static void forbid_group(const char* call) {
    if (in_group()) violation("%s inside a group is not modelled", call);
}

static ncclComm& make_comm(int device, bool blocking) {
    static int made = 0;
    ncclComm* comm = new ncclComm{.serial = made++, .device = device, .blocking = blocking};
    comm->notices_loss = random_below(2);
    live_comms.push_back(comm);
    return *comm;
}

// Sends a value to each of the ranks, and expects one from each.
static Round tell(ncclComm& comm, const std::vector<int>& ranks, const char* call, const Bytes& value) {
    Round round;
    Tag tag = {setup, int32_t(hash(call))};
    for (int rank : ranks) {
        comm.links.send(rank, tag, value);
        round.expected.push_back({rank, tag});
    }
    return round;
}

static std::vector<int> all_ranks(const ncclComm& comm) {
    std::vector<int> ranks;
    for (int rank = 0; rank < comm.size; rank++) ranks.push_back(rank);
    return ranks;
}

// Connects the ranks, and compares their GPUs.
static Step join(ncclComm& comm) {
    CUuuid gpu = runtime().uuid(comm.device);
    Bytes identity = Bytes(gpu.bytes, sizeof gpu) + (getenv("NCCL_HOSTID") ?: "");
    return [&comm, identity, round = Round()]() mutable {
        if (round.expected.empty()) {
            Links::Progress progress = comm.links.connect(comm.name, comm.rank, comm.size);
            if (progress == Links::Progress::waiting) return false;
            if (progress == Links::Progress::rank_taken) {
                fail(&comm, ncclInvalidUsage, "rank " + std::to_string(comm.rank) + " has already checked in");
                return true;
            }
            round = tell(comm, all_ranks(comm), "join", identity);
        }
        if (!round.advance(comm.links)) return false;
        for (int i = 0; i < comm.size; i++) {
            if (round.received[i].substr(sizeof(CUuuid)) == identity.substr(sizeof(CUuuid))) {
                comm.neighbours.push_back(i);
                comm.neighbour_gpus.push_back(round.received[i][sizeof(CUuuid) - 1]);
            }
            for (int j = 0; j < i; j++)
                if (round.received[i] == round.received[j])
                    fail(&comm, ncclInvalidUsage,
                         "Duplicate GPU detected: ranks " + std::to_string(j) + " and " + std::to_string(i));
        }
        return true;
    };
}

// Keeps the communicator in progress until the step has finished, and for a moment even if it has nothing to wait for.
static ncclResult_t begin(ncclComm& comm, const char* call, Step step) {
    comm.in_progress = call;
    runtime().spawn(now() + 500 + random_below(1500), [&comm, step = std::move(step)] {
        if (!comm.ended_by && !step()) return false;
        comm.in_progress = nullptr;
        return true;
    });
    if (comm.blocking) runtime().block_until([&] { return comm.state() != ncclInProgress; });
    return comm.state();
}

static void hand_over_child(ncclComm& parent) {
    if (parent.child) __atomic_store_n(parent.child_out, parent.child, __ATOMIC_RELEASE);
    parent.child = nullptr;
}

// Gives the child its rank and size, from the "colour key" of each of the parent's ranks.
static void place_child(const ncclComm& parent, const std::vector<Bytes>& choices, int colour, int key) {
    ncclComm& child = *parent.child;
    child.name = parent.name + "/" + std::to_string(parent.splits) + ":" + std::to_string(colour);
    for (int rank = 0; rank < parent.size; rank++) {
        int their_colour, their_key;
        if (sscanf(choices[rank].c_str(), "%d %d", &their_colour, &their_key) != 2 || their_colour != colour) continue;
        child.size++;
        child.rank += std::pair(their_key, rank) < std::pair(key, parent.rank);
    }
}

static Step split(ncclComm& parent, int colour, int key) {
    Round round = tell(parent, all_ranks(parent), "split", std::to_string(colour) + " " + std::to_string(key));
    return [&parent, colour, key, round, joining = Step()]() mutable {
        if (!joining) {
            if (!round.advance(parent.links)) return false;
            if (!parent.child) return true;
            place_child(parent, round.received, colour, key);
            joining = join(*parent.child);
        }
        if (!joining()) return false;
        if (parent.child->error) parent.error = parent.child->error;
        hand_over_child(parent);
        return true;
    };
}

static void end(ncclComm& comm, const char* call) {
    comm.ended_by = call;
    comm.links.close();
    std::erase(live_comms, &comm);
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    log_call("ncclGetUniqueId");
    if (!id) return ncclInvalidArgument;
    id_prefix.copy(id->internal, id_prefix.size());
    // Every byte of the id counts, so that an id which was truncated on its way finds no peers.
    size_t rest = sizeof id->internal - id_prefix.size();
    return getrandom(id->internal + id_prefix.size(), rest, 0) == ssize_t(rest) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
    if (!find_runtime()) return fail(nullptr, ncclUnhandledCudaError, "no CUDA driver");
    Locked locked(runtime());
    forbid_group(__func__);
    bool blocking = !config || check_config(__func__, *config);
    std::string name(id.internal, sizeof id.internal);
    if (!name.starts_with(id_prefix)) violation("%s: the id is not from ncclGetUniqueId", __func__);
    if (!out || rank < 0 || rank >= size) return fail(nullptr, ncclInvalidArgument, "invalid rank requested");

    static bool version_shown = false;
    if (rank == 0 && !std::exchange(version_shown, true)) debug_line("NCCL version 2.28.9+cuda13.0");

    ncclComm& comm = make_comm(runtime().current_device(__func__), blocking);
    log_call("%s comm=%d rank=%d size=%d device=%d", __func__, comm.serial, rank, size, comm.device);
    comm.name = name + std::to_string(size);
    comm.rank = rank;
    comm.size = size;
    *out = &comm;
    return begin(comm, __func__, join(comm));
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int colour, int key, ncclComm_t* out, ncclConfig_t* config) {
    Locked locked(runtime());
    forbid_group(__func__);
    ncclComm& parent = ready(__func__, handle);
    require_device(__func__, parent);
    if (parent.finalized) violation("%s: communicator %d was finalized", __func__, parent.serial);
    if (!out || colour < NCCL_SPLIT_NOCOLOR) violation("%s: no out-pointer, or a negative colour", __func__);
    // A child that is given a config inherits nothing from its parent's.
    bool blocking = config ? check_config(__func__, *config) : parent.blocking;
    if (parent.state()) return parent.state();

    *out = nullptr;
    parent.child = colour == NCCL_SPLIT_NOCOLOR ? nullptr : &make_comm(parent.device, blocking);
    parent.child_out = out;
    parent.splits++;
    log_call("%s comm=%d color=%d key=%d child=%d", __func__, parent.serial, colour, key,
             parent.child ? parent.child->serial : -1);
    ncclResult_t result = begin(parent, __func__, split(parent, colour, key));
    // NCCL reports success here while the split is still in progress.
    return result == ncclInProgress ? ncclSuccess : result;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
    Locked locked(runtime());
    ncclComm& comm = live(__func__, handle);
    if (!in_background()) {
        log_call("%s comm=%d [poll]", __func__, comm.serial);
        if (comm.launch && comm.polls_before_launch-- == 0) finish_launch(comm);
    }
    *state = comm.state();
    if (*state == ncclRemoteError) fail(nullptr, *state, "connection closed by remote peer");
    return ncclSuccess;
}

// It waits for the communicator's operations, and then for the other ranks of this host.
ncclResult_t ncclCommFinalize(ncclComm_t handle) {
    if (!handle) return ncclSuccess;
    Locked locked(runtime());
    forbid_group(__func__);
    ncclComm& comm = ready(__func__, handle);
    log_call("%s comm=%d", __func__, comm.serial);
    if (comm.finalized) violation("%s: communicator %d was finalized already", __func__, comm.serial);
    if (comm.state()) return comm.state();
    comm.finalized = true;
    return begin(comm, __func__, [&comm, round = Round()]() mutable {
        if (!runtime().query(comm.last)) return false;
        if (round.expected.empty()) round = tell(comm, comm.neighbours, "finalize", {});
        return round.advance(comm.links);
    });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
    if (!handle) return ncclSuccess;
    Locked locked(runtime());
    ncclComm& comm = ready(__func__, handle);
    log_call("%s comm=%d", __func__, comm.serial);
    if (!comm.finalized || comm.state())
        violation("%s: communicator %d has no completed ncclCommFinalize", __func__, comm.serial);
    end(comm, __func__);
    return ncclSuccess;
}

// It returns once the communicator's operations have left their streams. One that is queued behind a stuck operation of
// another communicator leaves only when that is aborted too.
ncclResult_t ncclCommAbort(ncclComm_t handle) {
    if (!handle) return ncclSuccess;
    Locked locked(runtime());
    ncclComm& comm = live(__func__, handle);
    log_call("%s comm=%d [sync]", __func__, comm.serial);
    if (comm.launch) finish_launch(comm);
    // An interrupted split still writes its out-pointer, with a child that is good only for aborting.
    if (comm.child) {
        fail(comm.child, ncclInternalError, "the split was aborted");
        comm.child->links.close();
        hand_over_child(comm);
    }
    end(comm, __func__);
    runtime().block_until([&] { return runtime().query(comm.last); });
    return ncclSuccess;
}

}  // extern "C"
}  // namespace stand_in
