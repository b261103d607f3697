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
#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "internals.h"

namespace machine {
namespace {

constexpr size_t NAME_BYTES = 12;

struct Comm {
  int rank, size, device;
  bool blocking;
  std::vector<int> outgoing, incoming, processes;
  std::atomic<bool> aborted{false}, occupied{false};
  std::atomic<long> queued{0}, finished{0};
  std::atomic<Status> state{OK};
  std::function<Status()> deferred;  // The launch that a non-blocking one has yet to make.
  int polls = 0;
};

struct Greeting {
  int rank, size, bus, process;
  char disguise[64];
};

// What the receiver expects. The sender sends nothing until it has this.
struct Ticket {
  long kind, bytes, type, op, root, era;
};

// By peer, how often this process has changed communicators in its launches with that one.
using Eras = std::vector<long>;

struct Transfer {
  int socket;
  bool sending;
  char* data;
  Ticket ticket, heard{};
  size_t ticket_done = 0, data_done = 0;
  bool lost = false;
};

auto& comms = *new std::set<void*>;
auto& last_with = *new std::map<int, std::pair<Comm*, long>>;
auto& launching = *new std::map<int, Comm*>;
std::atomic<bool> jammed{false};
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
    if (!on_ticket && t.sending && t.ticket.era != t.heard.era)
      die("two ranks launched on their communicators in different orders");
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
  for (auto& each : transfers) tally("bytes sent", each.sending * each.ticket.bytes);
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

void run_messages(Comm* comm, const std::vector<Call>& calls, const Eras& eras) {
  std::vector<Transfer> transfers;
  for (const Call& call : calls) {
    long bytes = call.count * size_of(call.type);
    bool sending = call.kind == SEND;
    char* data = resolved(sending ? call.source : call.target, bytes, comm);
    int socket = (sending ? comm->outgoing : comm->incoming)[call.rank];
    transfers.push_back({socket, sending, data, {SEND, bytes, call.type, 0, 0, eras[call.rank]}});
  }
  complete(comm, transfers);
}

void run_collective(Comm* comm, const Call& call, const Eras& eras) {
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
    ticket.era = eras[peer];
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

Status queue_launch(Comm* comm, const std::vector<Call>& calls) {
  Eras eras(comm->size);
  Locked held(lock);
  launching[comm->device] = nullptr;
  for (const Call& call : calls)
    for (int peer = 0; peer < comm->size; peer++) {
      if (call.kind >= SEND && peer != call.rank) continue;
      auto& [last, era] = last_with[comm->processes[peer]];
      eras[peer] = era += last != comm;
      last = comm;
    }
  held.unlock();
  long number = comm->queued;
  Status status = enqueue(calls[0].stream, [=] {
    if (comm->aborted) return;
    if (comm->finished != number) die("a communicator's calls on two streams were not ordered");
    calls[0].kind >= SEND ? run_messages(comm, calls, eras) : run_collective(comm, calls[0], eras);
    comm->finished++;
  });
  comm->queued += status == OK;
  tally("launches", 1);
  return status;
}

Status launch(Comm* comm, const std::vector<Call>& calls) {
  Locked held(lock);
  if (launching[comm->device]) die("two launches on one device were under way at once");
  launching[comm->device] = comm;
  held.unlock();
  if (!comm->blocking) {
    comm->deferred = [=] { return queue_launch(comm, calls); };
    comm->polls = 0;
    return comm->state = NOT_READY;
  }
  comm->occupied = true;
  while (jammed) usleep(1000);
  comm->occupied = false;
  return queue_launch(comm, calls);
}

Status join(Comm* comm, const std::vector<unsigned char>& id, Greeting mine) {
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_un own = address_of(id.data(), comm->rank);
  if (bind(listener, (sockaddr*)&own, sizeof own) || listen(listener, comm->size)) return BAD_USE;
  for (int peer = 0; peer < comm->size; peer++) {
    if (peer == comm->rank) continue;
    sockaddr_un address = address_of(id.data(), peer);
    comm->outgoing[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    for (int pause = 100; ::connect(comm->outgoing[peer], (sockaddr*)&address, sizeof address);) {
      if (comm->aborted) return LOST;
      usleep(pause = std::min(2 * pause, 20000));
    }
    send(comm->outgoing[peer], &mine, sizeof mine, MSG_NOSIGNAL);
  }
  bool clash = false;
  for (int i = 1; i < comm->size; i++) {
    Greeting theirs;
    int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (recv(socket, &theirs, sizeof theirs, MSG_WAITALL) != sizeof theirs) return LOST;
    comm->incoming[theirs.rank] = socket, comm->processes[theirs.rank] = theirs.process;
    clash |= theirs.size != mine.size || (theirs.bus == mine.bus && !strcmp(theirs.disguise, mine.disguise));
  }
  close(listener);
  return clash ? BAD_USE : OK;
}

Status check(const Call& call, const Comm* comm) {
  int device;
  current_device(&device);
  if (!comm || !call.type || !call.count || call.rank < 0 || call.rank >= comm->size) return BAD_VALUE;
  if (device != comm->device) return BAD_DEVICE;
  if (comm->state) return BAD_USE;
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
               const char* disguise, bool blocking) {
  auto* id = (const unsigned char*)buffer;
  for (size_t i = NAME_BYTES; i < bytes; i++)
    if (id[i] != filler(id, i)) return BAD_VALUE;
  if (rank < 0 || rank >= size) return BAD_VALUE;
  auto* comm = new Comm{rank, size, 0, blocking};
  comm->outgoing = comm->incoming = comm->processes = std::vector(size, -1);
  use_context();
  current_device(&comm->device);
  Greeting mine{rank, size, 0, getpid()};
  bus_of(comm->device, &mine.bus);
  const char* host = getenv("STANDIN_HOST");  // Each loopback host has devices of its own.
  snprintf(mine.disguise, sizeof mine.disguise, "%s", disguise ? disguise : host ? host : "");
  auto joined = [=, name = std::vector(id, id + NAME_BYTES)] { comm->state = join(comm, name, mine); };
  comm->state = NOT_READY;
  blocking ? joined() : std::thread(joined).detach();
  if (blocking && comm->state) return comm->state;
  Locked held(lock);
  comms.insert(*handle = comm);
  return blocking ? OK : NOT_READY;
}

Status disconnect(void* handle, bool abort) {
  Comm* comm = find_comm(handle);
  if (!comm) return BAD_VALUE;
  if (comm->occupied) die("a communicator was ended while a thread was inside it");
  if (!abort && (comm->state || comm->finished != comm->queued)) die("a communicator was released while in use");
  comm->aborted = true;
  for (int peer = 0; !abort && peer < comm->size; peer++)
    if (peer != comm->rank) close(comm->outgoing[peer]), close(comm->incoming[peer]);
  Locked held(lock);
  comms.erase(handle);
  if (launching[comm->device] == comm) launching[comm->device] = nullptr;
  return OK;
}

Status health(void* handle) {
  Comm* comm = find_comm(handle);
  if (!comm) return BAD_VALUE;
  if (comm->deferred && !jammed && ++comm->polls > 1) {
    comm->state = comm->deferred();
    comm->deferred = nullptr;
  }
  return comm->state;
}

Status begin_group() { return group_depth++, OK; }

Status end_group() {
  if (!group_depth) return BAD_USE;
  if (--group_depth || grouped.empty()) return OK;
  std::vector<Call> calls;
  calls.swap(grouped);
  for (const Call& call : calls)
    if (call.comm != calls[0].comm || call.stream != calls[0].stream) return UNSUPPORTED;
  return launch((Comm*)calls[0].comm, calls);
}

Status submit(const Call& call) {
  Comm* comm = find_comm(call.comm);
  if (Status status = check(call, comm)) return status;
  if (call.kind < SEND) return group_depth ? UNSUPPORTED : launch(comm, {call});
  begin_group();
  grouped.push_back(call);
  return end_group();
}

}  // namespace machine

// Keeps launches from getting through on the host, as a peer that never connects does.
extern "C" void standin_jam(int on) { machine::jammed = on; }

extern "C" long standin_communicators() {
  machine::Locked held(machine::lock);
  return machine::comms.size();
}
