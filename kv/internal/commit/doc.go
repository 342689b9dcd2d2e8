// Package commit makes a call on the store atomic, whatever its keys and servers.
//
// A call is a transaction. A [Coordinator] runs it in the client, and a [Participant] in each server. To follow a push:
//
//  1. Stage. Each server takes in its share beside the stored values, and writes that to its log. No lock is held.
//  2. Lock. Each server locks the keys, checks its share against them, and reserves the memory to apply it.
//     It answers once its log is synced. From then on it can commit, and cannot abort by itself.
//  3. Commit. When all have answered, the client tells all. Each logs that, applies its share, and lets the keys go.
//
// A transaction holds all its locks at one moment, so every server applies commits in the order of those moments.
// A pull takes the same steps with shared locks, and its commit only takes hold of the values, which are sent
// afterwards. A transaction on one server needs no Lock, and most need no Commit message either.
//
// The client tries all locks at once. If some are taken, it lets go of those on the servers above the first such, and waits there.
// A transaction thus waits only at a server above all those where it has locks, and no deadlock can form.
//
// A transaction has committed if any server has committed it. So if a server has locked it and then loses the client,
// it stops taking the client's word, and asks the other servers. Each says whether it has committed, and if not
// stops taking the client's word too. A server that starts again does the same for all that its log leaves open.
// To answer, a server keeps a receipt for each commit. Those also tell a client that comes back what became of its call.
//
// A snapshot of the whole store takes no lock. All servers pause the granting of locks for one round trip, and then go on
// with a higher stamp. A commit carries the highest stamp that its locks were given, and so lies on the same side of the snapshot everywhere.
//
// The types here are state machines. They have no goroutine, lock, socket or clock, and act through an interface
// that their owner implements, which is the real client and server, or the simulator.
package commit
