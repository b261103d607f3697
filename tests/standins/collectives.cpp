// The machine's communicators: a Unix socket from each rank to each other one.
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "internals.h"

namespace machine {
namespace {

constexpr size_t NAME_BYTES = 12;

struct Comm {
  int rank, size, device;
  std::vector<int> outgoing, incoming;
  std::atomic<bool> aborted{false};
  std::atomic<long> queued{0}, finished{0};
};

struct Greeting {
  int rank, size, bus;
  char disguise[64];
};

// What the receiver expects. The sender sends nothing until it has this.
struct Ticket {
  long kind, bytes, type, op, root;
};

struct Transfer {
  int socket;
  bool sending;
  char* data;
  Ticket ticket, heard{};
  size_t ticket_done = 0, data_done = 0;
  bool lost = false;
};

auto& comms = *new std::set<void*>;
thread_local int group_depth = 0;
thread_local std::vector<Call> grouped;

Comm* find_comm(void* handle) {
  Locked held(lock);
  return comms.count(handle) ? (Comm*)handle : nullptr;
}

unsigned char filler(const unsigned char* id, size_t i) { return i % 5 ? id[i % NAME_BYTES] + i : 0; }

sockaddr_un address_of(const unsigned char* id, int rank) {
  sockaddr_un address{AF_UNIX};
  char* end = address.sun_path + 1 + sprintf(address.sun_path + 1, "standin-%d-", rank);
  for (size_t i = 0; i < NAME_BYTES; i++) end += sprintf(end, "%02x", id[i]);
  return address;
}

// Moves what it can, and returns what to poll for, or 0 when it is done.
short step(Transfer& t) {
  for (;;) {
    bool on_ticket = t.ticket_done < sizeof(Ticket), writing = on_ticket != t.sending;
    if (!on_ticket && t.sending && memcmp(&t.ticket, &t.heard, sizeof(Ticket)))
      die("two ranks queued calls that do not match");
    size_t& done = on_ticket ? t.ticket_done : t.data_done;
    size_t left = (on_ticket ? sizeof(Ticket) : t.ticket.bytes) - done;
    if (!left) return 0;
    char* at = (on_ticket ? (char*)(t.sending ? &t.heard : &t.ticket) : t.data) + done;
    ssize_t moved = writing ? send(t.socket, at, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                            : recv(t.socket, at, left, MSG_DONTWAIT);
    if (moved <= 0) {
      t.lost = moved == 0 || (errno != EAGAIN && errno != EINTR);
      return writing ? POLLOUT : POLLIN;
    }
    done += moved;
  }
}

bool complete(Comm* comm, std::vector<Transfer>& transfers) {
  while (!comm->aborted) {
    std::vector<pollfd> waits;
    for (auto& each : transfers)
      if (short events = step(each)) waits.push_back({each.lost ? -1 : each.socket, events});
    if (waits.empty()) return true;
    poll(waits.data(), waits.size(), 20);
  }
  return false;
}

struct Shape {
  bool from_root, to_root, splits, joins, reduces;
};

Shape shape_of(Kind kind) {
  return {kind == BROADCAST || kind == SCATTER, kind == REDUCE || kind == GATHER,
          kind == REDUCE_SCATTER || kind == ALLTOALL || kind == SCATTER,
          kind == ALLGATHER || kind == ALLTOALL || kind == GATHER, kind <= REDUCE_SCATTER};
}

// The bytes that this rank reads and writes.
std::pair<size_t, size_t> extents(const Call& call, const Comm* comm) {
  size_t block = call.count * size_of(call.type);
  if (call.kind >= SEND) return {block * (call.kind == SEND), block * (call.kind == RECV)};
  Shape shape = shape_of(call.kind);
  bool root = comm->rank == call.rank;
  return {block * (root || !shape.from_root) * (shape.splits ? comm->size : 1),
          block * (root || !shape.to_root) * (shape.joins ? comm->size : 1)};
}

char* resolved(const void* address, size_t bytes, const Comm* comm) {
  char* real = bytes ? backing(address, bytes, comm->device) : nullptr;
  if (bytes && !real) die("memory was freed before a collective had used it");
  return real;
}

void run_messages(Comm* comm, const std::vector<Call>& calls) {
  std::vector<Transfer> transfers;
  for (const Call& call : calls) {
    long bytes = call.count * size_of(call.type);
    bool sending = call.kind == SEND;
    char* data = resolved(sending ? call.source : call.target, bytes, comm);
    int socket = (sending ? comm->outgoing : comm->incoming)[call.rank];
    transfers.push_back({socket, sending, data, {SEND, bytes, call.type}});
  }
  complete(comm, transfers);
}

void run_collective(Comm* comm, const Call& call) {
  auto [read, written] = extents(call, comm);
  char *source = resolved(call.source, read, comm), *target = resolved(call.target, written, comm);
  Shape shape = shape_of(call.kind);
  size_t block = call.count * size_of(call.type);
  Ticket ticket{call.kind, (long)block, call.type, call.op, call.rank};
  std::vector<char> inbox(written ? block * comm->size : 0);
  std::vector<const char*> parts;
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->size; peer++) {
    char *theirs = source + shape.splits * peer * block, *slot = inbox.data() + peer * block;
    bool sends = read && (!shape.to_root || peer == call.rank);
    bool receives = written && (!shape.from_root || peer == call.rank);
    if (peer == comm->rank && sends && receives) memcpy(slot, theirs, block);
    if (peer != comm->rank && sends) transfers.push_back({comm->outgoing[peer], true, theirs, ticket});
    if (peer != comm->rank && receives) transfers.push_back({comm->incoming[peer], false, slot, ticket});
    if (receives) parts.push_back(slot);
  }
  if (!complete(comm, transfers) || !written) return;
  if (shape.reduces) return reduce(call.type, call.op, target, parts.data(), comm->size, call.count);
  memcpy(target, parts[0], written);
}

Status launch(Comm* comm, void* stream, std::function<void()> run) {
  long number = comm->queued;
  Status status = enqueue(stream, [=] {
    if (comm->aborted) return;
    if (comm->finished != number) die("a communicator's calls on two streams were not ordered");
    run();
    comm->finished++;
  });
  comm->queued += status == OK;
  return status;
}

Status check(const Call& call, const Comm* comm) {
  int device;
  current_device(&device);
  if (!comm || !call.type || !call.count || call.rank < 0 || call.rank >= comm->size) return BAD_VALUE;
  if (device != comm->device) return BAD_DEVICE;
  if (call.kind >= SEND ? call.rank == comm->rank : shape_of(call.kind).reduces && !call.op)
    return BAD_VALUE;
  auto [read, written] = extents(call, comm);
  auto source = (size_t)call.source, target = (size_t)call.target, size = size_of(call.type);
  if (read && (source % size || !backing(call.source, read, device))) return BAD_VALUE;
  if (written && (target % size || !backing(call.target, written, device))) return BAD_VALUE;
  if (!read || !written || source >= target + written || target >= source + read) return OK;
  Shape shape = shape_of(call.kind);
  size_t own = comm->rank * call.count * size;
  bool in_place = source + shape.splits * own == target + shape.joins * own;
  return in_place && call.may_be_in_place && call.kind != ALLTOALL ? OK : BAD_USE;
}

}  // namespace

// All of it has to arrive, zero bytes included.
Status new_id(void* buffer, size_t bytes) {
  auto* id = (unsigned char*)buffer;
  if (getrandom(id, NAME_BYTES, 0) < 0) return LOST;
  for (size_t i = NAME_BYTES; i < bytes; i++) id[i] = filler(id, i);
  return OK;
}

Status connect(void** handle, const void* buffer, size_t bytes, int rank, int size,
               const char* disguise) {
  auto* id = (const unsigned char*)buffer;
  for (size_t i = NAME_BYTES; i < bytes; i++)
    if (id[i] != filler(id, i)) return BAD_VALUE;
  if (rank < 0 || rank >= size) return BAD_VALUE;
  auto* comm = new Comm{rank, size, 0, std::vector(size, -1), std::vector(size, -1)};
  current_device(&comm->device);
  Greeting mine{rank, size};
  bus_of(comm->device, &mine.bus);
  const char* host = getenv("STANDIN_HOST");  // Each loopback host has devices of its own.
  snprintf(mine.disguise, sizeof mine.disguise, "%s", disguise ? disguise : host ? host : "");

  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_un own = address_of(id, rank);
  if (bind(listener, (sockaddr*)&own, sizeof own) || listen(listener, size)) return BAD_USE;
  for (int peer = 0; peer < size; peer++) {
    if (peer == rank) continue;
    sockaddr_un address = address_of(id, peer);
    comm->outgoing[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    for (int pause = 100; ::connect(comm->outgoing[peer], (sockaddr*)&address, sizeof address);)
      usleep(pause = std::min(2 * pause, 20000));
    send(comm->outgoing[peer], &mine, sizeof mine, MSG_NOSIGNAL);
  }
  bool clash = false;
  for (int i = 1; i < size; i++) {
    Greeting theirs;
    int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (recv(socket, &theirs, sizeof theirs, MSG_WAITALL) != sizeof theirs) return LOST;
    comm->incoming[theirs.rank] = socket;
    clash |= theirs.size != size || (theirs.bus == mine.bus && !strcmp(theirs.disguise, mine.disguise));
  }
  close(listener);
  if (clash) return BAD_USE;
  Locked held(lock);
  comms.insert(*handle = comm);
  return OK;
}

Status disconnect(void* handle, bool abort) {
  Comm* comm = find_comm(handle);
  if (!comm) return BAD_VALUE;
  if (!abort && comm->finished != comm->queued) die("a communicator was released while in use");
  comm->aborted = true;
  for (int peer = 0; !abort && peer < comm->size; peer++)
    if (peer != comm->rank) close(comm->outgoing[peer]), close(comm->incoming[peer]);
  Locked held(lock);
  comms.erase(handle);
  return OK;
}

Status health(void* handle) { return find_comm(handle) ? OK : BAD_VALUE; }

Status begin_group() { return group_depth++, OK; }

Status end_group() {
  if (!group_depth) return BAD_USE;
  if (--group_depth || grouped.empty()) return OK;
  std::vector<Call> calls;
  calls.swap(grouped);
  for (const Call& call : calls)
    if (call.comm != calls[0].comm || call.stream != calls[0].stream) return UNSUPPORTED;
  auto* comm = (Comm*)calls[0].comm;
  return launch(comm, calls[0].stream, [=] { run_messages(comm, calls); });
}

Status submit(const Call& call) {
  Comm* comm = find_comm(call.comm);
  if (Status status = check(call, comm)) return status;
  if (call.kind < SEND)
    return group_depth ? UNSUPPORTED : launch(comm, call.stream, [=] { run_collective(comm, call); });
  begin_group();
  grouped.push_back(call);
  return end_group();
}

}  // namespace machine

extern "C" long standin_communicators() {
  machine::Locked held(machine::lock);
  return machine::comms.size();
}
