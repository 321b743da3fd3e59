package redisstore

import "time"

const (
	// While Redis keeps up, a link may have one more batch in flight for each
	// batchSpacing of its round trip. A batch has a fixed cost of up to 40 µs, so
	// this holds that cost to a fifth of a core.
	batchSpacing = 200 * time.Microsecond
	// minHold is the least time for which a batch that may not leave is held back.
	minHold = time.Millisecond
	// fairBatch is a size at which a batch's fixed cost is a small part of its work.
	fairBatch = 64
	// opTime is about what one op takes in Redis, at best.
	opTime = 5 * time.Microsecond
)

// A link is a node's connection, with the batches in flight on it. Redis runs
// and answers them in the order in which they were written.
type link struct {
	*conn
	node *node
	// login and renewAt tell the keeper when the link is out of date.
	login   login
	renewAt time.Time
	// ended is closed once every call on the link has ended.
	ended chan struct{}

	// The rest is under the node's mu.
	batches   []*batch // oldest first
	ops, work int      // in those batches
	lastSent  time.Time
	// heldSince is when the next batch was first held back, or zero.
	heldSince time.Time
	// fastest is the shortest round trip so far, which stands for the distance.
	fastest, latest time.Duration
	// Redis's clock showed no more than clock, in microseconds, at clockAt, which is
	// zero until the first answer.
	clock   int64
	clockAt time.Time
	// watchedSince is when the read deadline was set, or zero if there is none.
	watchedSince time.Time
	// drainingSince is when the link stopped taking batches, or zero.
	drainingSince time.Time
}

// isFull reports whether enough work is in flight to keep Redis busy. More would
// only wait there, and make a sound server look slow.
func (l *link) isFull() bool { return l.work >= 2*maxBatch+int(l.fastest/opTime) }

// isWorthSending reports whether so many waiting ops should leave with no hold. They should if
// they fill a batch. So should a fairBatch while at most one batch is in flight: it keeps
// Redis busy while this process hands out the answers to that one.
func (l *link) isWorthSending(waiting int) bool {
	return waiting >= maxBatch || waiting >= fairBatch && len(l.batches) < 2
}

// hold returns how long after the last batch the next may leave.
//
// Time on the wire is no reason to wait, so while answers come about as quickly
// as ever, a batch leaves at once. When they lag, Redis or this process is the
// bottleneck, and waiting makes the batch larger and each op cheaper. On
// loopback there is no wire to speak of, so a small batch waits for the one before.
func (l *link) hold() time.Duration {
	lag := l.latest - l.fastest
	window := 1
	if lag <= l.fastest/2 {
		window += int(l.fastest / batchSpacing)
	}
	if len(l.batches) < window {
		return 0
	}
	return min(max(lag/4, minHold), l.tick())
}

// deadline returns when, on Redis's clock, the callers of a batch that leaves now
// will have given up. It errs on the late side.
func (l *link) deadline() int64 {
	if l.clockAt.IsZero() {
		return noDeadline
	}
	return l.clock + (time.Since(l.clockAt) + l.node.store.timeout).Microseconds()
}

// drain makes the link take no more batches, and waits until it has closed: when
// those in flight are answered, or Redis has been silent on them for the timeout.
func (l *link) drain() {
	l.node.mu.Lock()
	l.drainingSince = time.Now()
	l.closeIfDrained()
	l.node.mu.Unlock()
	<-l.ended
}

func (l *link) isDraining() bool { return !l.drainingSince.IsZero() }

// closeIfDrained needs the node's mu.
func (l *link) closeIfDrained() {
	if l.isDraining() && len(l.batches) == 0 {
		l.close()
	}
}
