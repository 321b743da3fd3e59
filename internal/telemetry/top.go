package telemetry

import (
	"cmp"
	"hash/maphash"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

const (
	// topWindow is how long a refusal counts in Top, at least; at most, twice that.
	topWindow = 5 * time.Minute

	topRows, topWays = 256, 8
)

var topSeed = maphash.MakeSeed()

// Top finds the keys that were refused most, lately, in fixed memory. A key can
// sit in one of a few places, and when those are taken it displaces the least
// refused key there with a chance of 1 in that key's count squared. So one-off
// keys churn among themselves, and a count is never too high.
type Top struct {
	mu   sync.Mutex
	rows *[topRows][topWays]topEntry // nil until the first refusal
}

type topEntry struct {
	id                tokenbucket.ID
	current, previous uint32 // refusals in the window of last, and in the one before
	last              int64  // Unix nanoseconds
	key               string
}

// A Hitter is a key in Top.
type Hitter struct {
	ID       tokenbucket.ID
	Key      string
	Refusals uint64
	Last     time.Time
}

// windows returns the entry's counts for the window of now, and the one before.
func (e *topEntry) windows(now int64) (current, previous uint32) {
	switch now/int64(topWindow) - e.last/int64(topWindow) {
	case 0:
		return e.current, e.previous
	case 1:
		return 0, e.current
	default:
		return 0, 0
	}
}

func (e *topEntry) count(now int64) uint64 {
	current, previous := e.windows(now)
	return uint64(current) + uint64(previous)
}

// Add counts a refusal. It calls describe only if the key is new here.
func (t *Top) Add(id tokenbucket.ID, describe func() string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now().UnixNano()
	if t.rows == nil {
		t.rows = new([topRows][topWays]topEntry)
	}
	row := &t.rows[maphash.Bytes(topSeed, id[:])%topRows]
	for i := range row {
		if e := &row[i]; e.id == id && e.last != 0 {
			e.current, e.previous = e.windows(now)
			e.current, e.last = e.current+1, now
			return
		}
	}
	least := &row[0]
	for i := range row {
		if e := &row[i]; cmp.Or(cmp.Compare(e.count(now), least.count(now)), cmp.Compare(e.last, least.last)) < 0 {
			least = e
		}
	}
	if count := float64(least.count(now)); rand.Float64()*count*count < 1 {
		*least = topEntry{id: id, current: 1, last: now, key: describe()}
	}
}

// Hitters returns at most n keys, the most refused first.
func (t *Top) Hitters(n int) []Hitter {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.rows == nil {
		return nil
	}
	now := time.Now().UnixNano()
	var all []Hitter
	for i := range t.rows {
		for _, e := range &t.rows[i] {
			if count := e.count(now); count > 0 {
				all = append(all, Hitter{e.id, e.key, count, time.Unix(0, e.last)})
			}
		}
	}
	slices.SortFunc(all, func(a, b Hitter) int { return cmp.Or(cmp.Compare(b.Refusals, a.Refusals), b.Last.Compare(a.Last)) })
	return all[:min(n, len(all))]
}
