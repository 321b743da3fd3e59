package limiter

import (
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// renewEvery lets a few renewals fail before a lease runs out.
const renewEvery = tokenbucket.Lease / 4

// A lease keeps a permit held for as long as its request runs. It is held in this
// process as well as in Redis, so that the fallback counts it. It is under its
// key's shard of the outbox, which tells Redis its state.
type lease struct {
	zone   *Zone
	key    tokenbucket.Key
	holder uint64
	timer  *time.Timer // nil if the permit was never kept

	// inRedis says that Redis may have the permit.
	inRedis  bool
	released bool
	// releasedAt is when its request ended, or stopped waiting for the release. It is on the outbox's clock.
	releasedAt time.Duration
	// repeated says that the release was queued a second time, because the first was slow.
	repeated bool
	// confirmed says that Redis has answered a release. overtaken says that a Hold or
	// the Acquire may have run after a release, so that no such answer is proof.
	confirmed, overtaken bool
}

// op returns the op that makes a store agree with the lease.
func (l *lease) op() tokenbucket.Op {
	op := tokenbucket.Op{Kind: tokenbucket.Hold, Key: l.key, Holder: l.holder}
	if l.released {
		op.Kind = tokenbucket.Release
	}
	return op
}

// addPermit notes that Redis is to be told l's state.
func (a *account) addPermit(l *lease) {
	if a.permits == nil {
		a.permits = map[*lease]struct{}{}
	}
	a.permits[l] = struct{}{}
}

// settlePermit handles the report on an op that told Redis of l. The state is sent again if
// the op failed, or was a Hold that may have run after its Release. A repeat is harmless.
func (a *account) settlePermit(l *lease, sent tokenbucket.Kind, fate tokenbucket.Fate) {
	answered := fate == tokenbucket.Answered
	switch {
	case sent == tokenbucket.Release && answered:
		l.confirmed = true
	case sent == tokenbucket.Hold && l.released && fate != tokenbucket.NotSent:
		l.overtaken = true
	}
	if answered && (sent == tokenbucket.Release || !l.released) {
		a.setLate(l, false)
		return
	}
	a.addPermit(l)
	a.setLate(l, l.released)
}

// setLate says whether l's release should have reached Redis by now. One that Redis
// has confirmed is not late, whatever becomes of a repeat.
func (a *account) setLate(l *lease, late bool) {
	if !late || l.confirmed && !l.overtaken {
		delete(a.lateReleases, l)
		return
	}
	if a.lateReleases == nil {
		a.lateReleases = map[*lease]struct{}{}
	}
	a.lateReleases[l] = struct{}{}
}

// leaseFor returns a lease on what claim i asked for. It needs the key's shard of the outbox.
func (r *request) leaseFor(i int) *lease {
	c, op := &r.claims[i], &r.ops[i]
	l := &lease{zone: c.zone, key: op.Key, holder: op.Holder}
	if c.source == FromRedis {
		l.inRedis = c.state == granted
	} else if c.question != nil {
		l.inRedis, c.question.lease = c.question.fate != tokenbucket.NotSent, l
	}
	return l
}

// keepPermit starts the lease of claim i, in an admitted request.
func (r *request) keepPermit(i int) {
	c, o := &r.claims[i], r.limiter.outbox
	if c.state != granted && c.state != uncounted { // a dry run's
		r.dropPermit(i)
		return
	}
	shard := o.shardOf(r.ops[i].Key.ID)
	shard.mu.Lock()
	defer shard.mu.Unlock()
	l := r.leaseFor(i)
	doHere(o.buckets, l.op())
	if c.source == FromFallback {
		o.review(o.owePermit(l))
	}
	l.timer = time.AfterFunc(renewEvery, func() { o.renew(l) })
	c.lease = l
}

// renew extends a lease that is still held.
func (o *outbox) renew(l *lease) {
	shard := o.shardOf(l.key.ID)
	shard.mu.Lock()
	defer shard.mu.Unlock()
	if l.released {
		return
	}
	doHere(o.buckets, l.op())
	l.timer.Reset(renewEvery)
	if l.zone.store() != nil {
		o.review(o.owePermit(l))
	}
}

// owePermit notes that Redis is to be told l's state. It needs the key's shard.
func (o *outbox) owePermit(l *lease) *account {
	op := l.op()
	a := o.open(l.zone, &op)
	a.addPermit(l)
	return a
}

// dropPermit frees whatever permit claim i has, or may yet be given. Call deliver afterwards.
func (r *request) dropPermit(i int) {
	c, o := &r.claims[i], r.limiter.outbox
	if c.state != granted && c.source != FromFallback {
		return
	}
	shard := o.shardOf(r.ops[i].Key.ID)
	shard.mu.Lock()
	defer shard.mu.Unlock()
	l := c.lease
	if l == nil {
		l = r.leaseFor(i)
	} else {
		l.timer.Stop()
	}
	c.lease, l.released, l.releasedAt = nil, true, o.now()
	doHere(o.buckets, l.op())

	if l.inRedis {
		a := o.owePermit(l)
		a.setLate(l, c.source == FromFallback || !r.isUp(a))
		r.shipLater(a)
	} else if a := o.find(l.zone, l.key.ID); a != nil {
		delete(a.permits, l) // Redis never needs to know
		o.review(a)
	}
}

// releasePermits ends the request's leases. Call deliver afterwards.
func (r *request) releasePermits() {
	for i := range r.claims {
		if r.claims[i].lease != nil {
			r.dropPermit(i)
		}
	}
}
