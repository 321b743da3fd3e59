package limiter

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// maxGateWait is how long a request waits for those before it to be decided.
const maxGateWait = 10 * time.Second

var errCrowded = errors.New("too many requests are undecided")

// A gate serves count_status, which charges a request only once its response is
// known. It lets through as many undecided requests of one key as there are
// tokens, so that parallel guesses cannot all pass one check.
type gate struct {
	key tokenbucket.Key
	// turn is held by the request at the head of the line.
	turn    chan struct{}
	decided chan struct{}

	// These are under gates.mu.
	users     int // in line or undecided
	undecided int
	pending   float64 // the cost of the undecided
}

type gates struct {
	mu   sync.Mutex
	open map[tokenbucket.Key]*gate
}

// askThroughGates asks once the request has passed its gates, if it has any.
func (r *Request) askThroughGates(ctx context.Context) error {
	gated := r.gatedClaims()
	if len(gated) == 0 {
		r.ask()
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, maxGateWait)
	defer cancel()
	for {
		for _, i := range gated {
			var err error
			if r.claims[i].gate, err = r.limiter.local.passGate(limited, &r.ops[i]); err != nil {
				r.refuseAsCrowded(i)
				return ctx.Err()
			}
		}
		r.ask()
		if !r.onlyCrowded() || limited.Err() != nil {
			return nil
		}
		// The store knew of fewer tokens than this process did. Now it knows too.
		r.giveBack()
	}
}

// gatedClaims gives one order to all requests, so that none waits for another in a circle.
func (r *Request) gatedClaims() (gated []int) {
	for i := range r.ops {
		// A cost that can never fit is refused anyway, and a huge one would swamp the sum of the pending.
		op := &r.ops[i]
		if op.Kind == tokenbucket.Check && !op.DryRun && op.Cost > 0 && op.Cost <= float64(op.Limit.Burst()) && !r.failsOpen(i) {
			gated = append(gated, i)
		}
	}
	if len(gated) > 1 {
		slices.SortFunc(gated, func(i, j int) int {
			a, b := &r.ops[i].Key, &r.ops[j].Key
			return cmp.Or(cmp.Compare(a.Zone, b.Zone), bytes.Compare(a.ID[:], b.ID[:]))
		})
	}
	return gated
}

func (r *Request) onlyCrowded() bool {
	for i := range r.ops {
		if r.blocks(i) && r.results[i].Verdict != tokenbucket.Crowded {
			return false
		}
	}
	return r.refused()
}

func (r *Request) refuseAsCrowded(crowded int) {
	r.limiter.local.Buckets.Recall(r.ops, r.results)
	r.results[crowded].Verdict = tokenbucket.Crowded
	for i := range r.claims {
		r.claims[i].source = FromMemory
	}
}

// passGate waits until the tokens known here cover check on top of the undecided
// requests, or cannot cover it at all, which is for the store to refuse. It
// sets check.Pending to the cost of those ahead.
func (l *Local) passGate(ctx context.Context, check *tokenbucket.Op) (*gate, error) {
	g, passed := l.joinGate(check)
	if passed {
		return g, nil
	}
	if err := l.waitAtGate(ctx, g, check); err != nil {
		l.gates.mu.Lock()
		defer l.gates.mu.Unlock()
		l.gates.drop(g)
		return nil, err
	}
	return g, nil
}

func (l *Local) joinGate(check *tokenbucket.Op) (g *gate, passed bool) {
	l.gates.mu.Lock()
	defer l.gates.mu.Unlock()
	if g = l.gates.open[check.Key]; g == nil {
		g = &gate{key: check.Key, turn: make(chan struct{}, 1), decided: make(chan struct{}, 1)}
		l.gates.open[check.Key] = g
	}
	nobodyInLine := g.users == g.undecided
	g.users++
	return g, nobodyInLine && l.tryGate(g, check) == 0
}

func (l *Local) waitAtGate(ctx context.Context, g *gate, check *tokenbucket.Op) error {
	if !l.admitWaiter() {
		return errCrowded
	}
	defer l.dismissWaiter()
	select {
	case g.turn <- struct{}{}:
		defer func() { <-g.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	for {
		l.gates.mu.Lock()
		untilRefill := l.tryGate(g, check)
		l.gates.mu.Unlock()
		if untilRefill == 0 {
			return nil
		}
		select {
		case <-g.decided:
		case <-time.After(untilRefill):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// tryGate lets check through and returns 0, or returns the time until the refill
// alone makes room. It needs gates.mu.
func (l *Local) tryGate(g *gate, check *tokenbucket.Op) time.Duration {
	check.Pending = g.pending
	trial := *check
	trial.Ban = 0
	if result := l.do(trial); result.Verdict == tokenbucket.Crowded {
		return result.Wait
	}
	g.undecided++
	g.pending += check.Cost
	return 0
}

// leave says that a request is decided, and if it counted, already charged.
func (gs *gates) leave(g *gate, cost float64) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	g.pending = max(0, g.pending-cost)
	if g.undecided--; g.undecided == 0 {
		g.pending = 0 // fractional costs leave dust
	}
	gs.drop(g)
	select {
	case g.decided <- struct{}{}:
	default:
	}
}

// drop needs gs.mu.
func (gs *gates) drop(g *gate) {
	if g.users--; g.users == 0 {
		delete(gs.open, g.key)
	}
}

func (r *Request) leaveGates() {
	for i := range r.claims {
		if c := &r.claims[i]; c.gate != nil {
			r.limiter.local.gates.leave(c.gate, r.ops[i].Cost)
			c.gate = nil
		}
	}
}
