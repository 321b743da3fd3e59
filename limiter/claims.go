package limiter

import (
	"context"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// retrySoon is the wait after a refusal whose end nobody can foresee.
const retrySoon = time.Second

// A request is the state behind a [Request].
type request struct {
	generation atomic.Uint64

	limiter *Limiter
	// store is the limiter's when the request was made, or nil.
	store tokenbucket.Remote

	// These three run in parallel, and a zone's claims are adjacent.
	claims  []claim
	ops     []tokenbucket.Op
	results []tokenbucket.Result

	decisions []Decision
	// misused says that a claim came too late, or named a zone that is not the limiter's.
	misused bool
	// unfinished says that the request counts in limiter.unfinished.
	unfinished bool
	// shipments have been taken from the outbox, for deliver to send.
	shipments []*shipment
	// waited is the time spent on Redis, which the timeout bounds for the whole request.
	waited time.Duration

	// These are kept from request to request, for their buffers.
	subset   subset
	exchange *exchange
}

// A claim is what a request asks of one bucket, or of one key's permits.
type claim struct {
	zone   *Zone
	state  claimState
	source Source
	// charged is the tokens that the bucket has taken so far.
	charged float64
	// stamp is their date in a window or a quota. Those that a window took later have
	// their own dates, in topUps.
	stamp  int64
	topUps tokenbucket.Entries
	// unmetered says that a quota counts the request, but does not limit it.
	unmetered bool
	// question is where the claim is in the request's exchange, if it went to Redis.
	question *question

	place *place // while the claim has passed a gate, and is not yet counted
	lease *lease // while the claim holds a permit
}

type claimState uint8

const (
	undecided claimState = iota
	granted              // and it holds what it asked for
	uncounted            // admitted by FallbackAllow, which counts only in a quota
	withheld             // it would be granted, but another claim is not
	refused              // for the reason in its result
	denied               // by FallbackDeny
	canceled             // while the request waited
	counted              // granted under CountLater, and since then charged or let off
)

func (r *request) claim(z *Zone, id tokenbucket.ID, terms Terms) {
	if !z.isValid() || z.limiter != r.limiter || len(r.decisions) > 0 {
		r.misused = true
		return
	}
	r.add(z, z.opFor(id, terms))
	r.claims[len(r.claims)-1].unmetered = terms.Unlimited && !terms.Blocked
	if p := &z.policy; p.MaxConcurrent > 0 {
		r.add(z, tokenbucket.Op{
			Kind: tokenbucket.Acquire, Key: tokenbucket.Key{Zone: p.Name, ID: id}, DryRun: p.DryRun,
			Permits: p.MaxConcurrent - max(0, terms.Reserved), Holder: rand.Uint64(),
		})
	}
}

// opFor returns the op that asks a bucket for these terms.
func (z *Zone) opFor(id tokenbucket.ID, terms Terms) tokenbucket.Op {
	p := &z.policy
	op := tokenbucket.Op{
		Kind: tokenbucket.Take, Key: tokenbucket.Key{Zone: p.Name, ID: id}, DryRun: p.DryRun,
		Limit: p.Limit.Like(terms.Limit), Cost: 1, MaxWait: p.Delay, Ban: p.Ban,
	}
	if terms.Cost > 0 {
		op.Cost = min(terms.Cost, math.MaxFloat64)
	}
	if terms.willRetry {
		op.MaxWait, op.Ban = 0, 0
	}
	if p.DryRun {
		op.Ban = 0
	}
	switch {
	case terms.Blocked:
		op.Limit = tokenbucket.Limit{}
		return op
	case terms.Unlimited && isQuota(p.Limit):
		op.Limit = p.Limit.Boundless()
	case terms.Unlimited || op.Limit == tokenbucket.Limit{}:
		op.Kind, op.Cost = tokenbucket.CheckBan, 0
		return op
	}
	if p.CountLater {
		op.Kind = tokenbucket.Check
	}
	return op
}

func (r *request) add(z *Zone, op tokenbucket.Op) {
	r.claims = append(r.claims, claim{zone: z})
	r.ops = append(r.ops, op)
	r.results = append(r.results, tokenbucket.Result{})
}

func (r *request) decide(ctx context.Context) []Decision {
	if len(r.claims) == 0 || len(r.decisions) > 0 {
		return r.decisions
	}
	r.askThroughGates(ctx)
	r.applyTrialBans()
	slowest, delayed := r.reserveDelay()
	if r.isRefused() {
		r.giveBack()
	} else {
		r.commit()
		r.deliver()
	}
	if delayed {
		r.serveDelay(ctx, slowest)
	}
	r.summarize()
	return r.decisions
}

// isRefused reports whether any claim keeps the request from being served.
func (r *request) isRefused() bool {
	for i := range r.claims {
		if r.blocks(i) {
			return true
		}
	}
	return false
}

// blocks reports whether claim i keeps the request from being served.
func (r *request) blocks(i int) bool {
	state := r.claims[i].state
	return !r.ops[i].DryRun && (state == refused || state == denied || state == canceled)
}

// commit starts the leases of an admitted request, and notes if it may need Redis again.
func (r *request) commit() {
	for i := range r.claims {
		c, kind := &r.claims[i], r.ops[i].Kind
		if kind == tokenbucket.Acquire {
			r.keepPermit(i)
		}
		if kind == tokenbucket.Take && c.state == refused && r.isCharged(i) {
			r.chargeUpTo(i, r.ops[i].Cost)
		}
		if (c.lease != nil || kind == tokenbucket.Check) && !r.unfinished {
			r.unfinished = true
			r.limiter.unfinished.Add(1)
		}
	}
}

// isCharged reports whether claim i of an admitted request pays. A quota in a dry run charges
// even past its limit, since the request is served.
func (r *request) isCharged(i int) bool {
	state := r.claims[i].state
	return state == granted || state == refused && r.ops[i].DryRun && isQuota(r.ops[i].Limit)
}

// summarize makes one decision of each zone's claims.
func (r *request) summarize() {
	r.decisions = r.decisions[:0]
	for i := range r.claims {
		next := r.decisionOf(i)
		if i == 0 || r.claims[i].zone != r.claims[i-1].zone {
			r.decisions = append(r.decisions, next)
			continue
		}
		zone := &r.decisions[len(r.decisions)-1]
		tightest := zone
		if next.isTighterThan(zone) {
			tightest = &next
		}
		limit, standing := tightest.Limit, tightest.Standing
		if next.Outweighs(zone) {
			*zone = next
		}
		zone.Limit, zone.Standing = limit, standing
		if zone.RetryAfter > 0 {
			zone.UntilMore = min(zone.UntilMore, zone.RetryAfter)
		}
	}
}

func (r *request) decisionOf(i int) Decision {
	c, op, result := &r.claims[i], &r.ops[i], &r.results[i]
	d := Decision{OK: !r.blocks(i), Reason: NoObjection, Zone: op.Key.Zone, ID: op.Key.ID, DryRun: op.DryRun, Source: c.source, BanLeft: result.BanLeft}
	switch c.state {
	case granted:
		if !op.DryRun {
			d.Delay = result.Wait
		}
	case refused:
		d.Reason = reasonFor(result.Verdict)
		if d.Reason == TooCostly && op.Limit == (tokenbucket.Limit{}) {
			d.Reason = Blocked
		}
	case denied:
		d.Reason = Unavailable
	case canceled:
		d.Reason = Canceled
	}
	switch d.Reason {
	case TooEarly, Banned:
		d.RetryAfter = result.Wait
	case NoPermit, Crowded, Unavailable:
		d.RetryAfter = retrySoon
	}
	if isCharge(op.Kind) && result.Verdict != tokenbucket.Unanswered && !c.unmetered {
		d.Limit, d.Standing = op.Limit.During(*result), result.Standing
	}
	return d
}

// finish gives up all that the request holds, however it went, and puts it back into the pool.
func (r *request) finish() {
	l := r.limiter
	if r.unfinished {
		r.countLater(func(*Zone) bool { return true })
		r.leaveGates()
		r.releasePermits()
		r.deliver()
		l.unfinished.Add(-1)
	}
	clear(r.claims)
	r.claims, r.ops, r.results, r.decisions = r.claims[:0], r.ops[:0], r.results[:0], r.decisions[:0]
	r.store, r.misused, r.unfinished, r.waited = nil, false, false, 0
	r.generation.Add(1)
	l.requests.Put(r)
}
