package limiter

import (
	"slices"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// ask gets an answer to every claim from the nearest party that can give it.
// Parties do not know of each other, so a refusal needs giveBack.
func (r *request) ask() {
	for i := range r.claims {
		r.claims[i].state, r.claims[i].question = undecided, nil
	}
	if r.store == nil || !slices.ContainsFunc(r.claims, func(c claim) bool { return !c.zone.policy.Local }) {
		r.askEmbedded()
		return
	}
	if r.recallRefusal() {
		return
	}
	r.askHere()
	if r.isRefused() {
		r.withholdUndecided()
		return
	}
	r.askExact()
}

// record notes who answered claim i, and takes its state from its result.
func (r *request) record(i int, source Source) {
	c, verdict := &r.claims[i], r.results[i].Verdict
	c.source, c.charged, c.stamp = source, 0, r.results[i].Stamp
	switch {
	case verdict.Refused():
		c.state = refused
	case verdict == tokenbucket.Withheld:
		c.state = withheld
	default:
		c.state = granted
		if r.ops[i].Kind == tokenbucket.Take {
			c.charged = r.ops[i].Cost
		}
	}
}

func (r *request) askEmbedded() {
	applyHere(r.limiter.buckets, r.ops, r.results)
	for i := range r.claims {
		r.record(i, FromMemory)
	}
}

// recallRefusal refuses the request if this process knows enough to, and reports
// whether it did. Either way, it leaves what is known in the results.
func (r *request) recallRefusal() bool {
	if !r.limiter.buckets.Recall(r.ops, r.results) {
		return false
	}
	for i := range r.claims {
		if r.results[i].Verdict == tokenbucket.NoPermit && r.failsOpen(i) {
			return false
		}
	}
	r.withholdUndecided()
	return true
}

// withholdUndecided answers the remaining claims of a refused request from what was recalled.
func (r *request) withholdUndecided() {
	for i := range r.claims {
		switch c := &r.claims[i]; {
		case c.state != undecided:
		case c.zone.policy.Local:
			r.record(i, FromMemory)
		default:
			r.record(i, FromCache)
		}
	}
}

// failsOpen reports whether claim i is sure to be admitted by FallbackAllow, so
// that what this process counts by itself must not hold it back.
func (r *request) failsOpen(i int) bool {
	return r.claims[i].zone.policy.Fallback == FallbackAllow && r.isShared(i) && !r.store.Up(r.ops[i].Key.ID)
}

// isShared reports whether Redis is to know of claim i.
func (r *request) isShared(i int) bool { return r.store != nil && !r.claims[i].zone.policy.Local }

// askHere decides the claims of local and eventual zones in this process. While an
// eventual zone's node is down, its fallback applies instead.
func (r *request) askHere() {
	s := r.pick(func(i int) bool {
		return !r.isShared(i) || r.claims[i].zone.policy.Eventual && r.store.Up(r.ops[i].Key.ID)
	})
	if len(s.ops) == 0 {
		return
	}
	o := r.limiter.outbox
	locked := o.lock(s.ops)
	applyHere(o.buckets, s.ops, s.results)
	for j, i := range s.claims {
		r.results[i] = s.results[j]
		r.record(i, FromMemory)
		if r.isShared(i) {
			o.oweEventual(r.claims[i].zone, &r.ops[i], r.results[i])
		}
	}
	o.unlock(locked)
}

// askExact asks Redis about the undecided claims. It ignores the request's
// context: a client that hangs up must not turn a decision into a fallback.
func (r *request) askExact() {
	s := r.pick(func(i int) bool { return r.claims[i].state == undecided })
	if len(s.ops) == 0 {
		return
	}
	for _, i := range s.claims {
		r.limiter.outbox.flush(r.store, r.claims[i].zone, r.ops[i].Key.ID)
	}
	ex := r.newExchange()
	for _, i := range s.claims {
		ex.add(r.claims[i].zone, &r.ops[i])
	}
	for j, i := range s.claims {
		r.claims[i].question = &ex.questions[j]
	}
	ex.ask(r.store, s.ops)
	// If the store had its answer in time and the wait was longer, this process lost the time.
	// That does not count against the timeout.
	waited := time.Since(ex.sent)
	if waited <= r.store.Timeout() || ex.incomplete.Load() {
		r.waited += waited
	}

	if !ex.incomplete.Load() {
		r.takeAnswers()
		return
	}
	ex.conclude()
	r.exchange = nil // late answers may still come to this one
}

// takeAnswers records the answers that Redis has given by now.
func (r *request) takeAnswers() {
	for i := range r.claims {
		if q := r.claims[i].question; q != nil && q.fate == tokenbucket.Answered {
			r.results[i] = q.result
			r.record(i, FromRedis)
		}
	}
}

// A subset is some of a request's ops, side by side as a store takes them.
type subset struct {
	claims  []int
	ops     []tokenbucket.Op
	results []tokenbucket.Result
}

// pick returns the wanted claims. The subset is valid until the next pick.
func (r *request) pick(wanted func(i int) bool) *subset {
	s := &r.subset
	s.claims, s.ops, s.results = s.claims[:0], s.ops[:0], s.results[:0]
	for i := range r.ops {
		if wanted(i) {
			s.claims = append(s.claims, i)
			s.ops = append(s.ops, r.ops[i])
			s.results = append(s.results, tokenbucket.Result{})
		}
	}
	return s
}
