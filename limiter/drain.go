package limiter

import (
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

const (
	// roundEvery is the longest that an account rests while Redis is up.
	roundEvery = 100 * time.Millisecond
	// delayedAfter is the age from which any debt counts as delayed.
	delayedAfter = time.Second

	// storelessRounds is for how many rounds the outbox is kept with no store. A config
	// with no Redis may yet be refused, and the one before it come back.
	storelessRounds = 10

	// maxDraining bounds the work that the drain has in flight. It is a fraction
	// of what a store takes, so live decisions always find room, and wait little.
	maxDraining = 512
	// drainChunk is how many accounts are taken from a shard at a time.
	drainChunk = 8
	// sweepChunk is how many accounts of a parked line are checked for expiry in a round.
	sweepChunk = 32
)

// drain sends the accounts that no request has carried, until the outbox is stopped.
func (o *outbox) drain() {
	rounds := time.NewTicker(roundEvery)
	defer rounds.Stop()
	next, storeless := 0, 0
	for {
		select {
		case <-o.stopped:
			return
		case <-rounds.C:
			storeless++
			o.startRound()
		case <-o.wakeUp:
			if o.hurried.Swap(false) {
				o.startRound()
			}
		}
		store := o.store()
		if store != nil {
			storeless = 0
		} else if storeless <= storelessRounds {
			continue
		}
		next = o.sendLines(store, next, func(shard *outboxShard) *line { return &shard.urgent })
		next = o.sendLines(store, next, func(shard *outboxShard) *line { return &shard.due })
	}
}

// wake makes the drain look at its lines. It never blocks.
func (o *outbox) wake() {
	select {
	case o.wakeUp <- struct{}{}:
	default:
	}
}

// hurry starts the next round now.
func (o *outbox) hurry() {
	o.hurried.Store(true)
	o.wake()
}

// startRound makes the resting accounts due, and the parked ones whose server is back.
func (o *outbox) startRound() {
	store := o.store()
	for i := range o.shards {
		shard := &o.shards[i]
		shard.mu.Lock()
		shard.makeDue(&shard.resting)
		for server, parked := range shard.parked {
			if parked.first == nil || store == nil || store.Up(parked.first.id) {
				shard.makeDue(parked)
				delete(shard.parked, server)
			} else {
				o.sweep(parked)
			}
		}
		if len(shard.accounts) == 0 {
			shard.accounts = nil // a map never shrinks
		}
		shard.mu.Unlock()
	}
}

// makeDue empties a line into the two that are sent. It needs the shard.
func (shard *outboxShard) makeDue(from *line) {
	for from.first != nil {
		if a := from.first; a.isUrgent() {
			shard.urgent.push(a)
		} else {
			shard.due.push(a)
		}
	}
}

// sweep closes some parked accounts that have run out, so that a long outage
// holds only what still matters. It needs their shard.
func (o *outbox) sweep(parked *line) {
	for range sweepChunk {
		a := parked.first
		if a == nil {
			return
		}
		parked.push(a)
		o.expire(a)
		o.review(a)
	}
}

// sendLines sends one line of each shard, a chunk at a time and starting with the
// given shard, until all are empty or enough is in flight. It returns the shard
// to start with next time.
func (o *outbox) sendLines(store tokenbucket.Remote, first int, lineOf func(*outboxShard) *line) (next int) {
	next = first
	for idle := 0; idle < shardCount && o.keys.Load() > 0 && o.draining.Load() < maxDraining; next = (next + 1) % shardCount {
		shard := &o.shards[next]
		var room [drainChunk]*shipment
		shard.mu.Lock()
		line := lineOf(shard)
		if line.first == nil {
			idle++
		} else {
			idle = 0
		}
		shipments := o.takeChunk(store, shard, line, room[:0])
		shard.mu.Unlock()

		for _, s := range shipments {
			store.Send(s.ops, s)
		}
	}
	return next
}

// takeChunk appends the shipments of the first accounts in a line, and parks
// those whose server is down. It needs the shard.
func (o *outbox) takeChunk(store tokenbucket.Remote, shard *outboxShard, from *line, shipments []*shipment) []*shipment {
	for n := 0; n < drainChunk && from.first != nil && o.draining.Load() < maxDraining; n++ {
		a := from.first
		a.leaveLine()
		a.delayed = a.delayed || o.now()-a.since > delayedAfter
		switch {
		case store == nil: // Redis has left the config, and is owed nothing
			a.reset()
			a.debt, a.permits, a.poll = tokenbucket.Debt{}, nil, false
			o.review(a)
		case !store.Up(a.id):
			a.delayed, a.poll = true, false
			shard.park(a, store.ServerOf(a.id))
		default:
			if s := o.ship(a); s != nil {
				work := s.work()
				o.draining.Add(work)
				s.arrived = func() { o.drained(work) }
				shipments = append(shipments, s)
			}
		}
	}
	return shipments
}

// drained takes work off what the drain has in flight, and wakes it when that falls to half its bound.
func (o *outbox) drained(work int64) {
	left := o.draining.Add(-work)
	if left <= maxDraining/2 && left+work > maxDraining/2 {
		o.wake()
	}
}

// park puts a in the line that waits for its server to come back. It needs the shard.
func (shard *outboxShard) park(a *account, server string) {
	if shard.parked == nil {
		shard.parked = map[string]*line{}
	}
	if shard.parked[server] == nil {
		shard.parked[server] = new(line)
	}
	shard.parked[server].push(a)
}
