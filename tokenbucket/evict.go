package tokenbucket

import (
	"math"
	"math/rand/v2"
	"time"
)

const (
	// sweepEvery is how often each shard is swept.
	sweepEvery = 5 * time.Second
	// evictionSample is how many buckets are compared to choose one to evict.
	evictionSample = 16
)

// SetMaxKeys sets the most buckets that m holds, as [NewMemory] does. If m holds
// more already, it evicts the excess at the next sweep.
func (m *Memory) SetMaxKeys(maxKeys int) {
	if maxKeys <= 0 {
		maxKeys = DefaultMaxKeys
	}
	m.maxKeys.Store(int64(maxKeys))
}

// Evicted returns how many buckets were dropped before they were full again.
func (m *Memory) Evicted() uint64 { return m.evicted.Load() }

// addHeld changes the count of buckets held by added, which may be negative. If that
// passes the bound, it evicts up to as many as were added. The caller must hold no
// shard's lock, since eviction may take any.
func (m *Memory) addHeld(added int) {
	if added == 0 {
		return
	}
	excess := m.held.Add(int64(added)) - m.maxKeys.Load()
	for range min(excess, int64(added)) {
		m.evictOne()
	}
}

// evictOne drops the bucket that matters least in a random sample, if there is
// any. The caller must hold no shard's lock. No lock is held between choosing
// and dropping, so if the bucket has gone meanwhile, evictOne chooses again.
func (m *Memory) evictOne() {
	now := m.now()
	for {
		victim, found := m.sample(now)
		if !found {
			return
		}
		shard := m.shard(victim.fingerprint())
		shard.mu.Lock()
		removed := shard.buckets.remove(victim.fingerprint())
		shard.mu.Unlock()
		if removed {
			m.held.Add(-1)
			if victim.expires > now {
				m.evicted.Add(1)
			}
			return
		}
	}
}

// sample looks at up to evictionSample buckets from a random place, and returns a
// copy of the one to evict first. It locks one shard at a time.
func (m *Memory) sample(now int64) (victim entry, found bool) {
	var room [evictionSample]entry
	seen, first := room[:0], rand.IntN(shardCount)
	for i := 0; i < shardCount && len(seen) < evictionSample; i++ {
		shard := &m.shards[(first+i)%shardCount]
		shard.mu.Lock()
		t := &shard.buckets
		cell := t.home(rand.Uint64())
		for left := min(t.count, evictionSample-len(seen)); left > 0; cell = t.next(cell) {
			if e := &t.cells[cell]; !e.free() {
				seen = append(seen, *e)
				left--
			}
		}
		shard.mu.Unlock()
	}
	if len(seen) == 0 {
		return entry{}, false
	}
	return *firstToEvict(seen, now), true
}

// firstToEvict returns an expired entry if there is one. Otherwise it returns the
// one that is worth least, of the zone that has most among them.
func firstToEvict(entries []entry, now int64) *entry {
	var ofZone [256]uint8
	for i := range entries {
		ofZone[entries[i].zone]++
	}
	var victim *entry
	var most uint8
	var least float64
	for i := range entries {
		e := &entries[i]
		if e.expires <= now {
			return e
		}
		peers, worth := ofZone[e.zone], e.worth(now)
		if peers > most || peers == most && worth < least {
			victim, most, least = e, peers, worth
		}
	}
	return victim
}

// shareOf returns used as a share of the burst, in 16 bits: 1 for a speck, and 32,768 for all of it.
func shareOf(used float64, limit Limit) uint16 {
	return uint16(min(1+used/max(1, float64(limit.burst))*(1<<15), math.MaxUint16))
}

// worth returns what dropping an entry that has not expired would hand back: its
// share as it stands now, or for a ban, more than any share.
func (e *entry) worth(now int64) float64 {
	if e.banned(now) {
		return math.MaxUint16 + float64(e.expires-now)
	}
	return float64(e.share) * float64(e.expires-now) / float64(max(e.expires-e.bucket.At, e.expires-now))
}

func (e *entry) banned(now int64) bool {
	return e.bucket.BanFor > 0 && e.bucket.At+e.bucket.BanFor > now
}

// sweepUntil frees expired buckets and permits, and evicts any buckets over the
// bound, until done is closed. It sweeps one shard at a time, so that no request
// waits for more than that.
func (m *Memory) sweepUntil(done <-chan struct{}) {
	ticker := time.NewTicker(sweepEvery / shardCount)
	defer ticker.Stop()
	for i := 0; ; i = (i + 1) % shardCount {
		select {
		case <-done:
			return
		case <-ticker.C:
		}
		shard, now := &m.shards[i], m.now()
		shard.mu.Lock()
		expired := shard.buckets.sweep(now)
		shard.sweepPermits(now)
		shard.mu.Unlock()

		held := m.held.Add(int64(-expired))
		for range held - m.maxKeys.Load() {
			m.evictOne()
		}
	}
}
