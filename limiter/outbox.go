package limiter

import (
	"context"
	"hash/maphash"
	"math"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

const (
	shardCount = 64
	// evictionSample is how many accounts are compared to find one to drop.
	evictionSample = 8
)

// The outbox owns all that this process owes Redis: what the fallback admitted,
// bans that it started, permits to release, late costs, refunds, and an eventual
// zone's use. It has an account for each such key.
//
// A key's view in buckets is always Redis's last report plus its account. So
// with Redis, a view changes only under its key's shard of the outbox.
type outbox struct {
	buckets *tokenbucket.Memory
	store   func() tokenbucket.Remote
	started time.Time
	shards  [shardCount]outboxShard

	keys, maxKeys atomic.Int64
	dropped       atomic.Uint64

	// These are the drain's: see drain.go.
	draining atomic.Int64
	hurried  atomic.Bool
	wakeUp   chan struct{}
	stopped  <-chan struct{}
	stop     context.CancelFunc
}

// An outboxShard has the accounts of some keys. An account with something to send
// and nothing in flight is in exactly one of the lines.
type outboxShard struct {
	mu       sync.Mutex
	accounts map[tokenbucket.Key]*account

	// urgent goes before due. resting becomes one or the other at the next round.
	urgent, due, resting line
	// parked has a line for each server that is down.
	parked map[string]*line
}

func newOutbox(buckets *tokenbucket.Memory, store func() tokenbucket.Remote) *outbox {
	ctx, stop := context.WithCancel(context.Background())
	return &outbox{buckets: buckets, store: store, started: time.Now(), wakeUp: make(chan struct{}, 1), stopped: ctx.Done(), stop: stop}
}

func (o *outbox) now() time.Duration { return time.Since(o.started) }

// lag returns how much earlier than the fallback Redis may have dated the same request. That is
// one timeout for the wait, and one for the error in this process's idea of Redis's clock.
func (o *outbox) lag() time.Duration {
	if store := o.store(); store != nil {
		return 2 * store.Timeout()
	}
	return 0
}

var shardSeed = maphash.MakeSeed()

// shardIndex is seeded, so that no client can aim its keys at one shard.
func shardIndex(id tokenbucket.ID) uint64 { return maphash.Bytes(shardSeed, id[:]) % shardCount }

func (o *outbox) shardOf(id tokenbucket.ID) *outboxShard { return &o.shards[shardIndex(id)] }

// A shardSet has a bit for each shard.
type shardSet uint64

// lock locks the shards of all the ops' keys.
func (o *outbox) lock(ops []tokenbucket.Op) (set shardSet) {
	for i := range ops {
		set |= 1 << shardIndex(ops[i].Key.ID)
	}
	for rest := uint64(set); rest != 0; rest &= rest - 1 {
		o.shards[bits.TrailingZeros64(rest)].mu.Lock()
	}
	return set
}

func (o *outbox) unlock(set shardSet) {
	for rest := uint64(set); rest != 0; rest &= rest - 1 {
		o.shards[bits.TrailingZeros64(rest)].mu.Unlock()
	}
}

// The rest of this file needs the key's shard.

// find returns a key's account, or nil.
func (o *outbox) find(z *Zone, id tokenbucket.ID) *account {
	return o.shardOf(id).accounts[z.accountKey(id)]
}

// open returns the account of op's key, making one if need be. Review it after the change.
func (o *outbox) open(z *Zone, op *tokenbucket.Op) *account {
	shard := o.shardOf(op.Key.ID)
	a := o.find(z, op.Key.ID)
	if a == nil {
		if o.keys.Load() >= o.maxKeys.Load() {
			o.evictFrom(shard)
		}
		if shard.accounts == nil {
			shard.accounts = map[tokenbucket.Key]*account{}
		}
		a = &account{id: op.Key.ID, limit: z.policy.Limit, since: o.now(), refilled: o.now()}
		shard.accounts[z.accountKey(op.Key.ID)] = a
		o.keys.Add(1)
	}
	a.zone = z
	if isCharge(op.Kind) && op.CanFit() {
		a.limit = op.Limit
	}
	return a
}

// review puts a changed account where it now belongs, or closes it if nothing is owed.
func (o *outbox) review(a *account) {
	shard := o.shardOf(a.id)
	switch {
	case len(a.permits) == 0 && a.isAwaited():
		a.leaveLine() // the report brings it here again
	case len(a.permits) == 0 && !a.owesBucket():
		o.close(a)
	case a.line != nil && a.line != &shard.resting && a.line != &shard.due:
		// It is urgent already, or parked, and stays so.
	case a.isUrgent():
		shard.urgent.push(a)
		o.wake()
	case a.line == nil:
		shard.resting.push(a)
	}
}

func (o *outbox) close(a *account) {
	a.leaveLine()
	delete(o.shardOf(a.id).accounts, a.zone.accountKey(a.id))
	o.keys.Add(-1)
}

// evictFrom drops an account from a random sample: the one that matters least, of
// the zone that has most there. So a spray of keys in one zone costs no other.
func (o *outbox) evictFrom(shard *outboxShard) {
	var room [evictionSample]*account
	sample := room[:0]
	for _, a := range shard.accounts {
		sample = append(sample, a)
		if len(sample) == evictionSample {
			break
		}
	}
	var victim *account
	var least float64
	most := 0
	for _, a := range sample {
		peers, worth := 0, o.worthOf(a)
		for _, other := range sample {
			if other.zone.policy.Name == a.zone.policy.Name {
				peers++
			}
		}
		if !math.IsInf(worth, 1) && (peers > most || peers == most && worth < least) {
			victim, least, most = a, worth, peers
		}
	}
	if victim == nil {
		return
	}
	if least > 0 {
		o.dropped.Add(1)
	}
	o.close(victim)
}

// worthOf ranks an account by what would be lost with it. As a rule, that is its debt as a
// share of the burst. A ban, or use of a quota, which someone bills by, ranks above any share.
//
// An account with permits, or one that awaits a report, is worth infinity and is never
// dropped. The requests in progress bound the number of those.
func (o *outbox) worthOf(a *account) float64 {
	if len(a.permits) > 0 || a.isAwaited() {
		return math.Inf(1)
	}
	o.expire(a)
	if a.ban || a.unban || isQuota(a.limit) && !a.debt.IsZero() {
		return math.MaxFloat64
	}
	return math.Abs(a.debt.Share(a.limit))
}

// expire drops what has refilled or run out since it was owed, and returns the key's view.
func (o *outbox) expire(a *account) tokenbucket.Result {
	now := o.now()
	a.refill(now)
	view := doHere(o.buckets, a.op(tokenbucket.Peek))
	a.debt.DropNeedless(a.limit, view)
	a.ban = a.ban && view.BanLeft > 0
	for l := range a.permits {
		if l.released && now-l.releasedAt > tokenbucket.Lease {
			delete(a.permits, l)
			a.setLate(l, false)
		}
	}
	return view
}
