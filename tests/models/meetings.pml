/* The protocols of kernels/native/compiled/{steps,tree,slots}.py, under sequential consistency.
 *
 * Each rank makes three meetings, with data, around one broadcast through slots. A datum is the
 * number of the step or chunk that it belongs to, so reading one too early or too late fails an
 * assertion. Any rank may bring an odd signature to the first meeting.
 *
 * -DRADIX=2 meets through the tree. Each -DBUG_... plants a fault that the search must find.
 */
#ifndef N
#define N 3
#endif
#define SLOTS 2
#define CHUNKS 3
#define ROOT 1

#ifdef BUG_ONE_HEADER
#define HEADER(r, s) (2 * (r))
#else
#define HEADER(r, s) (2 * (r) + (s) % 2)
#endif
#ifdef BUG_SLOT_REUSED_EARLY
#define ROOM (SLOTS + 1)
#else
#define ROOM SLOTS
#endif
/* With radix 2 a rank's parent lacks its lowest bit. */
#define PARENT(r) ((r) & ((r) - 1))

byte flag[2 * N], datum[2 * N], report[N], verdict[N], progress[N], slot[SLOTS];
bit signature[2 * N], reported_signature[N], odd[N];

inline meet_directly() {
    for (peer : 0 .. N - 1) {
        flag[HEADER(peer, step)] == step;
        disagreed = disagreed || signature[HEADER(peer, step)] != mine
    }
}

inline meet_through_tree() {
    for (peer : 1 .. N - 1) {
        if
        :: PARENT(peer) == me ->
            report[peer] >= 2 * step;
#ifndef BUG_SUBTREE_UNHEARD
            disagreed = disagreed || report[peer] % 2;
#endif
            disagreed = disagreed || reported_signature[peer] != mine
        :: else
        fi
    }
    if
    :: me > 0 ->
        reported_signature[me] = mine;
        report[me] = 2 * step + disagreed;
        verdict[PARENT(me)] >= 2 * step;
        disagreed = verdict[PARENT(me)] % 2
    :: else
    fi;
    verdict[me] = 2 * step + disagreed
}

inline meet() {
    mine = step == 1 && odd[me];
    disagreed = 0;
    datum[HEADER(me, step)] = step;
    signature[HEADER(me, step)] = mine;
    flag[HEADER(me, step)] = step;
#ifdef RADIX
    meet_through_tree();
#else
    meet_directly();
#endif
    atomic {
        differ = 0;
        for (peer : 0 .. N - 1) {
            assert(datum[HEADER(peer, step)] == step);
            differ = differ || (step == 1 && odd[peer] != odd[0])
        }
        assert(disagreed == differ);
        step++
    }
}

inline broadcast() {
    for (chunk : 0 .. CHUNKS - 1) {
        if
        :: me == ROOT ->
            for (peer : 0 .. N - 1) { progress[peer] + ROOM > chunk }
            slot[chunk % SLOTS] = chunk + 1
        :: else ->
            progress[ROOT] > chunk;
            assert(slot[chunk % SLOTS] == chunk + 1)
        fi;
        progress[me] = chunk + 1
    }
}

proctype rank(byte me) {
    byte step = 1, peer, chunk;
    bit mine, disagreed, differ;
    meet();
    meet();
    broadcast();
    meet();
    /* The slots lie in the root's boards, which the next call may write to. */
    if
    :: me == ROOT -> slot[0] = 0; slot[1] = 0
    :: else
    fi
}

init {
    byte r;
    atomic {
        for (r : 1 .. N - 1) {
            if
            :: odd[r] = 1
            :: skip
            fi
        }
        for (r : 0 .. N - 1) { run rank(r) }
    }
}
