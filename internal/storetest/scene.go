// Package storetest is the contract of a tokenbucket.Store, as tests that every store must pass.
package storetest

import (
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	tb "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// A Clock is the time of a store under test. It moves only when told to.
type Clock struct{ micros atomic.Int64 }

// NewClock starts at an instant with 16 significant digits.
func NewClock() *Clock {
	c := new(Clock)
	c.micros.Store(1_790_000_000_123_457)
	return c
}

// Now returns the present.
func (c *Clock) Now() time.Time { return time.UnixMicro(c.micros.Load()) }

// Pass moves the clock, backwards too.
func (c *Clock) Pass(d time.Duration) { c.micros.Add(d.Microseconds()) }

// Set moves the clock to an instant, which is written as in RFC 3339.
func (c *Clock) Set(instant string) {
	t, err := time.Parse(time.RFC3339, instant)
	if err != nil {
		panic(err) // a mistake in a test
	}
	c.micros.Store(t.UnixMicro())
}

// An Opener returns an empty store that runs on clock.
type Opener func(t *testing.T, clock *Clock) tb.Store

// A scene is a store and its clock, with the verbs that timelines are written in.
type scene struct {
	*Clock
	t     *testing.T
	store tb.Store
}

// Key returns a key in the zone of that name, with an ID that other names do not share.
func Key(name string) tb.Key { return tb.Key{Zone: name, ID: tb.NewID([]byte(name))} }

// Take returns an op that takes one token.
func Take(name, limit string) tb.Op {
	parsed, err := tb.ParseLimit(limit)
	if err != nil {
		panic(err) // a mistake in a test
	}
	return tb.Op{Kind: tb.Take, Key: Key(name), Limit: parsed, Cost: 1}
}

// Window returns an op that takes one token of so many in any window.
func Window(name string, count int64, window time.Duration) tb.Op {
	limit, err := tb.NewWindow(count, window)
	if err != nil {
		panic(err) // a mistake in a test
	}
	return tb.Op{Kind: tb.Take, Key: Key(name), Limit: limit, Cost: 1}
}

// Quota returns an op that takes one token of a quota.
func Quota(name, quota string) tb.Op {
	limit, err := tb.ParseQuota(quota)
	if err != nil {
		panic(err) // a mistake in a test
	}
	return tb.Op{Kind: tb.Take, Key: Key(name), Limit: limit, Cost: 1}
}

func stamped(stamp int64, op tb.Op) tb.Op {
	op.Stamp = stamp
	return op
}

func as(kind tb.Kind, op tb.Op) tb.Op {
	op.Kind = kind
	return op
}

func costing(cost float64, op tb.Op) tb.Op {
	op.Cost = cost
	return op
}

func banning(d time.Duration, op tb.Op) tb.Op {
	op.Ban = d
	return op
}

func borrowing(d time.Duration, op tb.Op) tb.Op {
	op.MaxWait = d
	return op
}

func permit(kind tb.Kind, holder uint64) tb.Op {
	return tb.Op{Kind: kind, Key: Key("permits"), Permits: 2, Holder: holder}
}

func (s *scene) apply(ops ...tb.Op) []tb.Result {
	s.t.Helper()
	results := make([]tb.Result, len(ops))
	if err := s.store.Apply(s.t.Context(), ops, results); err != nil {
		s.t.Fatal(err)
	}
	return results
}

// expect applies op alone. Used may differ by rounding, and the Standing is left out.
func (s *scene) expect(op tb.Op, want tb.Result) {
	s.t.Helper()
	got := s.apply(op)[0]
	if math.Abs(got.Used-want.Used) < 1e-6 {
		got.Used = want.Used
	}
	got.Standing = tb.Standing{}
	if got != want {
		s.t.Fatalf("got %+v, want %+v", got, want)
	}
}

func (s *scene) expectVerdicts(ops []tb.Op, want ...tb.Verdict) {
	s.t.Helper()
	for i, got := range s.apply(ops...) {
		if got.Verdict != want[i] {
			s.t.Fatalf("op %d: got %v, want %v", i, got.Verdict, want[i])
		}
	}
}

func (s *scene) expectUsed(op tb.Op, used float64) {
	s.t.Helper()
	s.expect(as(tb.Peek, op), tb.Result{Verdict: tb.Granted, Used: used})
}

// expectGranted sends op so many times, and counts.
func (s *scene) expectGranted(op tb.Op, sent, want int) {
	s.t.Helper()
	granted := 0
	for range sent {
		if s.apply(op)[0].Verdict == tb.Granted {
			granted++
		}
	}
	if granted != want {
		s.t.Fatalf("%d of %d granted, want %d", granted, sent, want)
	}
}

// inParallel has so many callers send op at once. It returns how many were granted, and
// the sum of what those were told remains.
func (s *scene) inParallel(op tb.Op, callers int) (granted, remainders int64) {
	results := make([]tb.Result, callers)
	var running sync.WaitGroup
	for i := range results {
		running.Go(func() {
			if err := s.store.Apply(s.t.Context(), []tb.Op{op}, results[i:i+1]); err != nil {
				s.t.Error(err)
			}
		})
	}
	running.Wait()
	for _, result := range results {
		if result.Verdict == tb.Granted {
			granted++
			remainders += result.Remaining
		}
	}
	return granted, remainders
}
