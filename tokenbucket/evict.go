package tokenbucket

import (
	"math/rand/v2"
	"time"
)

const (
	sweepEvery     = 5 * time.Second
	evictionSample = 16
)

// SetMaxKeys changes the bound. Buckets above a lowered one go at the next sweep.
func (m *Memory) SetMaxKeys(maxKeys int) { m.maxKeys.Store(int64(max(1, maxKeys))) }

// Evicted returns how many buckets were dropped before they were full again.
func (m *Memory) Evicted() uint64 { return m.evicted.Load() }

// account records a change in the buckets held, and makes room for new ones.
// No shard may be locked.
func (m *Memory) account(added int) {
	if added == 0 {
		return
	}
	excess := m.held.Add(int64(added)) - m.maxKeys.Load()
	for range min(excess, int64(added)) {
		m.evictOne()
	}
}

// evictOne drops the bucket that matters least in a random sample.
func (m *Memory) evictOne() {
	for now := m.now(); ; {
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

func (m *Memory) sample(now int64) (victim entry, found bool) {
	seen, first := 0, rand.IntN(shardCount)
	for i := 0; i < shardCount && seen < evictionSample; i++ {
		shard := &m.shards[(first+i)%shardCount]
		shard.mu.Lock()
		t := &shard.buckets
		cell := t.home(rand.Uint64())
		for left := min(t.count, evictionSample-seen); left > 0; cell = t.next(cell) {
			if e := &t.cells[cell]; e.hash != 0 {
				if seen == 0 || e.goesBefore(&victim, now) {
					victim = *e
				}
				seen++
				left--
			}
		}
		shard.mu.Unlock()
	}
	return victim, seen > 0
}

func (e *entry) goesBefore(other *entry, now int64) bool {
	if e.banned(now) != other.banned(now) {
		return other.banned(now)
	}
	return e.expires < other.expires
}

func (e *entry) banned(now int64) bool {
	return e.bucket.BanFor > 0 && e.bucket.At+e.bucket.BanFor > now
}

// sweepUntil visits one shard at a time, so that no request waits for more
// than a 64th of the table.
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
		shard.sweepSlots(now)
		shard.mu.Unlock()

		for range m.held.Add(int64(-expired)) - m.maxKeys.Load() {
			m.evictOne()
		}
	}
}
