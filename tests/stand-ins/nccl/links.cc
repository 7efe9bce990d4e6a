#include "links.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

namespace stand_in {
namespace {

struct Header {
    Tag tag;
    uint64_t length;
};

// Binds or connects a new socket to a rank's address, or returns -1.
int open_socket(const std::string& name, int rank, int (*action)(int, const sockaddr*, socklen_t)) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) violation("socket: %m");
    sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "stand-in-nccl-%016lx-%d", hash(name), rank);
    if (action(fd, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) return fd;
    close(fd);
    return -1;
}

}  // namespace

// Each rank calls the lower ones and says who it is.
Links::Progress Links::connect(const std::string& name, int rank, int size) {
    if (links.empty()) {
        self = rank;
        links.resize(size);
        listener = open_socket(name, rank, bind);
        if (listener < 0) return Progress::rank_taken;
        listen(listener, size);
    }
    for (int peer = 0; peer < rank; peer++) {
        int& fd = links[peer].fd;
        if (fd >= 0) continue;
        fd = open_socket(name, peer, ::connect);
        if (fd >= 0)
            ::send(fd, &rank, sizeof rank, MSG_NOSIGNAL);
        else
            runtime().wake_at(now() + 3000);
    }
    for (int fd; (fd = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;) unnamed.push_back(fd);
    std::erase_if(unnamed, [&](int fd) {
        int peer;
        ssize_t got = recv(fd, &peer, sizeof peer, 0);
        if (got < 0 && errno == EAGAIN) {
            runtime().wake_on(fd, POLLIN);
            return false;
        }
        if (got == sizeof peer && peer > rank && peer < size && links[peer].fd < 0)
            links[peer].fd = fd;
        else
            ::close(fd);
        return true;
    });
    for (int peer = 0; peer < size; peer++) {
        if (peer == rank || links[peer].fd >= 0) continue;
        runtime().wake_on(listener, POLLIN);
        return Progress::waiting;
    }
    ::close(listener);
    listener = -1;
    return Progress::connected;
}

void Links::close() {
    for (Link& link : links) unnamed.push_back(link.fd);
    unnamed.push_back(listener);
    for (int fd : unnamed)
        if (fd >= 0) ::close(fd);
    *this = {};
    // A socket stays open for as long as the engine polls it.
    runtime().wake_at(0);
}

void Links::send(int peer, Tag tag, std::string_view payload) {
    Link& link = links[peer];
    if (peer == self) return link.inbox[tag.channel].push_back({tag, Bytes(payload)});
    Header header = {tag, payload.size()};
    link.out.append(reinterpret_cast<char*>(&header), sizeof header).append(payload);
}

bool Links::flush() {
    bool flushed = true;
    for (Link& link : links) {
        while (link.written < link.out.size()) {
            ssize_t put = ::send(link.fd, &link.out[link.written], link.out.size() - link.written, MSG_NOSIGNAL);
            if (put < 0) break;
            link.written += put;
        }
        if (link.written == link.out.size()) {
            link.out.clear();
            link.written = 0;
            continue;
        }
        flushed = false;
        if (errno == EAGAIN)
            runtime().wake_on(link.fd, POLLOUT);
        else
            lost = true;
    }
    return flushed;
}

void Links::read(Link& link, Channel awaited) {
    static char chunk[1 << 16];
    for (ssize_t got = sizeof chunk; got == sizeof chunk && link.fd >= 0 && !link.ended;) {
        got = recv(link.fd, chunk, sizeof chunk, 0);
        if (got > 0)
            link.in.append(chunk, got);
        else
            link.ended = got == 0 || errno != EAGAIN;
    }
    size_t used = 0;
    for (Header header; link.in.size() - used >= sizeof header; used += sizeof header + header.length) {
        memcpy(&header, &link.in[used], sizeof header);
        if (link.in.size() - used - sizeof header < header.length) break;
        link.inbox[header.tag.channel].push_back({header.tag, link.in.substr(used + sizeof header, header.length)});
        // Another step may be asleep on this socket, waiting for what has just been taken from it.
        if (header.tag.channel != awaited) runtime().wake_at(0);
    }
    link.in.erase(0, used);
}

void Links::read_ahead(int peer) {
    Link& link = links[peer];
    read(link, channel_count);
    if (!link.ended) runtime().wake_on(link.fd, POLLIN);
}

bool Links::receive(int peer, Tag tag, Bytes& payload) {
    Link& link = links[peer];
    std::deque<Message>& inbox = link.inbox[tag.channel];
    if (inbox.empty()) read(link, tag.channel);
    if (inbox.empty()) {
        if (link.ended)
            lost = true;
        else
            runtime().wake_on(link.fd, POLLIN);
        return false;
    }
    if (inbox.front().tag != tag) return false;
    payload = std::move(inbox.front().payload);
    inbox.pop_front();
    return true;
}

bool Round::advance(Links& links) {
    bool flushed = links.flush();
    for (Bytes payload; received.size() < expected.size(); received.push_back(std::move(payload))) {
        const Expected& next = expected[received.size()];
        if (links.receive(next.peer, next.tag, payload)) continue;
        // The transfers of a group are independent, so a late peer must not hold up a sender with a full socket.
        for (size_t i = received.size() + 1; i < expected.size(); i++)
            if (expected[i].tag.channel == sent) links.read_ahead(expected[i].peer);
        return false;
    }
    return flushed;
}

}  // namespace stand_in
