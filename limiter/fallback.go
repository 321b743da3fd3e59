package limiter

import (
	"errors"

	"github.com/caddy-redis-ratelimit/ratelimit/redisstore"
	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// This file decides a request for which some of Redis's answers are missing.

// decideIncomplete records the answers that Redis has given, and lets the fallback decide
// the rest. It holds the keys' shards of the outbox throughout. So no late answer comes in
// between, and no other request, nor Redis, sees what the fallback took for a refused one.
func (r *request) decideIncomplete() {
	locked := r.limiter.outbox.lock(r.ops)
	defer r.limiter.outbox.unlock(locked)
	r.exchange.discardStaleAnswers()
	r.takeAnswers()
	r.fallBack()
	if !r.isRefused() {
		return
	}
	for i := range r.claims {
		switch c, op := &r.claims[i], &r.ops[i]; {
		case c.source != FromFallback || c.state != granted:
		case op.Kind == tokenbucket.Acquire: // giveBack tells Redis
			doHere(r.limiter.buckets, tokenbucket.Op{Kind: tokenbucket.Release, Key: op.Key, Holder: op.Holder})
		case c.charged > 0:
			r.refundFallback(i)
		}
	}
}

// fallBack decides the claims that Redis has not answered. It needs their keys' shards of the outbox.
func (r *request) fallBack() {
	var cause error
	for i := range r.claims {
		c := &r.claims[i]
		if c.state != undecided {
			continue
		}
		cause = c.question.cause
		r.limiter.outbox.abandon(c.question)
		c.source, c.charged, r.results[i] = FromFallback, 0, tokenbucket.Result{}
		switch fallback := c.zone.policy.Fallback; {
		case isOverload(cause):
		case fallback == FallbackAllow && isQuota(r.ops[i].Limit) && isCharge(r.ops[i].Kind):
			r.admitAndCount(i)
		case fallback == FallbackAllow:
			c.state = uncounted
		case fallback == FallbackDeny:
			c.state = denied
		}
	}
	if cause == nil {
		return
	}
	r.limiter.fallbacks.Add(cause)

	local := r.pick(func(i int) bool { return r.claims[i].state == undecided })
	applyHere(r.limiter.buckets, local.ops, local.results)
	for j, i := range local.claims {
		r.results[i] = local.results[j]
		r.record(i, FromFallback)
		r.limiter.outbox.oweFallback(r.claims[i].question, r.results[i])
	}
}

// admitAndCount admits claim i and charges it, whatever is left. FallbackAllow does so in a
// quota, whose use someone bills by. It needs the key's shard of the outbox.
func (r *request) admitAndCount(i int) {
	c := &r.claims[i]
	add := r.ops[i]
	add.Kind, add.Cost = tokenbucket.Add, took(&add, tokenbucket.Result{Verdict: tokenbucket.Granted})
	r.results[i], c.unmetered = doHere(r.limiter.buckets, add), true
	r.record(i, FromFallback)
	r.limiter.outbox.oweFallback(c.question, r.results[i])
}

// refundFallback gives back what the fallback took for claim i. It needs the key's shard of the outbox.
func (r *request) refundFallback(i int) {
	c := &r.claims[i]
	r.addToView(i, new(r.correction(i, -c.charged)))
	r.limiter.outbox.refundFallback(c.question)
}

// isOverload reports whether Redis went unasked through no fault of its own. That
// may be an attack, so it is neither let through nor held against other clients.
func isOverload(cause error) bool {
	return errors.Is(cause, redisstore.ErrBusy) || errors.Is(cause, redisstore.ErrClosed)
}
