package limiter

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// maxGateWait is how long a request waits for those before it to be counted.
const maxGateWait = 10 * time.Second

// A gate serves CountLater, which charges a request only afterwards. It lets
// through as many uncounted requests of one key as there are tokens, so that
// parallel guesses cannot all pass one check. It exists while any request uses it.
type gate struct {
	key   tokenbucket.Key
	shard *gateShard
	// turn is held by the request at the head of the line, which waits on left.
	turn chan struct{}
	left chan struct{}

	// These are under the shard's mu.
	inLine  int
	passed  int
	pending float64 // the cost of those that have passed
}

type gates [shardCount]gateShard

type gateShard struct {
	mu   sync.Mutex
	open map[tokenbucket.Key]*gate
}

// askThroughGates asks once the request has passed its gates, if it has any.
func (r *request) askThroughGates(ctx context.Context) {
	gated := r.gatedClaims()
	if len(gated) == 0 {
		r.ask()
		return
	}
	bounded, cancel := context.WithTimeout(ctx, maxGateWait)
	defer cancel()
	for {
		for _, i := range gated {
			g := r.claims[i].zone.passGate(bounded, &r.ops[i])
			if g == nil {
				r.stopAtGate(i, ctx.Err() != nil)
				return
			}
			r.claims[i].place = &place{gate: g, cost: r.ops[i].Cost}
		}
		r.ask()
		if !r.isOnlyCrowded() || bounded.Err() != nil {
			return
		}
		// The store knew of fewer tokens than this process did. Now it knows too.
		r.giveBack()
	}
}

// isOnlyCrowded reports whether the request is refused, but only for tokens that are pending.
func (r *request) isOnlyCrowded() bool {
	for i := range r.claims {
		if r.blocks(i) && r.results[i].Verdict != tokenbucket.Crowded {
			return false
		}
	}
	return r.isRefused()
}

// gatedClaims returns the claims that must pass a gate, in one order for all
// requests, so that none waits for another in a circle.
func (r *request) gatedClaims() (gated []int) {
	for i := range r.ops {
		// A cost that can never fit is refused anyway, and a huge one would swamp the sum of the pending.
		op := &r.ops[i]
		if op.Kind == tokenbucket.Check && !op.DryRun && op.CanFit() && !r.failsOpen(i) {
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

// stopAtGate refuses a request that did not get through the gate of claim i.
func (r *request) stopAtGate(i int, gone bool) {
	r.limiter.buckets.Recall(r.ops, r.results)
	r.results[i].Verdict = tokenbucket.Crowded
	for j := range r.claims {
		r.record(j, FromMemory)
	}
	if gone {
		r.claims[i].state = canceled
	}
}

// passGate waits until the tokens known here cover check on top of the requests
// that have passed, or cannot cover it at all, which is for the store to refuse.
// It sets check.Pending to the cost of those requests. It returns nil if ctx ends
// first, or there is no room to wait.
func (z *Zone) passGate(ctx context.Context, check *tokenbucket.Op) *gate {
	l := z.limiter
	shard := &l.gates[shardIndex(check.Key.ID)]
	shard.mu.Lock()
	g := shard.gateOf(check.Key)
	passed := g.inLine == 0 && g.try(l.buckets, check) == 0
	if !passed {
		g.inLine++
	}
	shard.mu.Unlock()
	if passed {
		return g
	}

	passed = z.waitAtGate(ctx, g, check)
	shard.mu.Lock()
	defer shard.mu.Unlock()
	g.inLine--
	if !passed {
		g.closeIfUnused()
		return nil
	}
	return g
}

// gateOf returns a key's gate, making one if need be. It needs shard.mu.
func (shard *gateShard) gateOf(key tokenbucket.Key) *gate {
	g := shard.open[key]
	if g == nil {
		if shard.open == nil {
			shard.open = map[tokenbucket.Key]*gate{}
		}
		g = &gate{key: key, shard: shard, turn: make(chan struct{}, 1), left: make(chan struct{}, 1)}
		shard.open[key] = g
	}
	return g
}

// waitAtGate waits in line, and reports whether check has passed.
func (z *Zone) waitAtGate(ctx context.Context, g *gate, check *tokenbucket.Op) bool {
	l := z.limiter
	if !l.waiting.enter(z, g.key) {
		return false
	}
	defer l.waiting.leave(z, g.key)
	select {
	case g.turn <- struct{}{}:
		defer func() { <-g.turn }()
	case <-ctx.Done():
		return false
	}
	for {
		g.shard.mu.Lock()
		untilRefill := g.try(l.buckets, check)
		g.shard.mu.Unlock()
		if untilRefill == 0 {
			return true
		}
		select {
		case <-g.left:
		case <-time.After(untilRefill):
		case <-ctx.Done():
			return false
		}
	}
}

// try lets check through and returns 0, or returns the time until the refill alone
// makes room. It needs the shard's mu.
func (g *gate) try(buckets *tokenbucket.Memory, check *tokenbucket.Op) time.Duration {
	check.Pending = g.pending
	trial := *check
	trial.Ban = 0
	if result := doHere(buckets, trial); result.Verdict == tokenbucket.Crowded {
		return result.Wait
	}
	g.passed++
	g.pending += check.Cost
	return 0
}

// A place is that of one request which has passed a gate.
type place struct {
	gate *gate
	cost float64
	left bool // under the shard's mu
}

// leave gives the place to the next in line. It may be called again, from any goroutine.
func (p *place) leave() {
	g := p.gate
	g.shard.mu.Lock()
	defer g.shard.mu.Unlock()
	if p.left {
		return
	}
	p.left = true
	g.passed--
	g.pending = max(0, g.pending-p.cost)
	if g.passed == 0 {
		g.pending = 0 // fractional costs leave dust
	}
	g.closeIfUnused()
	select {
	case g.left <- struct{}{}:
	default:
	}
}

// closeIfUnused needs the shard's mu.
func (g *gate) closeIfUnused() {
	if g.inLine == 0 && g.passed == 0 {
		delete(g.shard.open, g.key)
	}
}

func (r *request) leaveGates() {
	for i := range r.claims {
		if c := &r.claims[i]; c.place != nil {
			c.place.leave()
			c.place = nil
		}
	}
}

func (r *request) yielder() (yield func()) {
	var places []*place
	for i := range r.claims {
		if p := r.claims[i].place; p != nil {
			places = append(places, p)
		}
	}
	return func() {
		for _, p := range places {
			p.leave()
		}
	}
}
