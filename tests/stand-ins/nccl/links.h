// Messages between the ranks of a communicator, over abstract Unix sockets, which leave no files. Nothing blocks.
#pragma once

#include <deque>

#include "runtime.h"

namespace stand_in {

using Bytes = std::string;

// Each channel is a queue of its own, because NCCL does not order one channel against another.
enum Channel : uint32_t { setup, collective, sent, receiving, channel_count };

// What both sides must agree on for a message to be taken. The type and the reduction are left out, as NCCL never
// compares them.
struct Tag {
    Channel channel;
    int32_t kind = 0;
    int64_t root = 0;
    uint64_t bytes = 0;

    bool operator==(const Tag&) const = default;
};

class Links {
public:
    enum class Progress { waiting, connected, rank_taken };

    // Connects to every other rank that uses this name. Call it until it stops waiting.
    Progress connect(const std::string& name, int rank, int size);
    void close();

    void send(int peer, Tag tag, std::string_view payload = {});
    // Takes the peer's next message on the tag's channel. One with another tag stays there, and blocks the channel.
    bool receive(int peer, Tag tag, Bytes& payload);
    // Reads what the peer has sent so far, and arranges a wake-up for more.
    void read_ahead(int peer);
    // Whether all that was sent has left this process.
    bool flush();

    // A peer that was needed has closed its end.
    bool lost = false;

private:
    struct Message {
        Tag tag;
        Bytes payload;
    };

    struct Link {
        int fd = -1;
        bool ended = false;
        Bytes in, out;
        size_t written = 0;
        std::deque<Message> inbox[channel_count];
    };

    void read(Link& link, Channel awaited);

    int self = 0, listener = -1;
    std::vector<int> unnamed;
    std::vector<Link> links;
};

// Messages that are awaited together.
struct Round {
    struct Expected {
        int peer;
        Tag tag;
    };

    std::vector<Expected> expected;
    std::vector<Bytes> received;

    // Whether all have arrived, and all that this rank sent has left.
    bool advance(Links& links);
};

}  // namespace stand_in
