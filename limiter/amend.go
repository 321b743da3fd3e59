package limiter

import (
	"math"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// This file changes what a request is charged, after it has been decided.

func (r *request) count(counts func(*Zone) bool) {
	r.countLater(counts)
	r.deliver()
	if r.isAdmitted() {
		r.summarize()
	}
}

// countLater charges the CountLater claims that count, and lets the others off. Call deliver afterwards.
func (r *request) countLater(counts func(*Zone) bool) {
	if !r.isAdmitted() {
		return
	}
	for i := range r.claims {
		c := &r.claims[i]
		if r.ops[i].Kind != tokenbucket.Check || !r.isCharged(i) {
			continue
		}
		if counts(c.zone) {
			r.chargeUpTo(i, r.ops[i].Cost)
		}
		c.state = counted
	}
	r.leaveGates()
}

func (r *request) setCost(z *Zone, cost float64) {
	if !r.isAdmitted() || !(cost >= 0) {
		return
	}
	for i := range r.claims {
		if r.claims[i].zone == z && r.isCharged(i) && r.ops[i].Kind == tokenbucket.Take {
			r.chargeUpTo(i, min(cost, math.MaxFloat64))
		}
	}
	r.deliver()
}

func (r *request) isAdmitted() bool { return len(r.decisions) > 0 && !r.isRefused() }

// giveBack undoes what a refused request was granted.
func (r *request) giveBack() {
	r.leaveGates()
	for i := range r.claims {
		c, op := &r.claims[i], &r.ops[i]
		switch {
		case op.Kind == tokenbucket.Acquire:
			r.dropPermit(i)
		case c.charged > 0 && c.source == FromFallback:
			shard := r.limiter.outbox.shardOf(op.Key.ID)
			shard.mu.Lock()
			r.refundFallback(i)
			shard.mu.Unlock()
		case c.charged > 0:
			r.chargeUpTo(i, 0)
		}
		if c.state == granted {
			c.state, r.results[i] = withheld, r.results[i].Undone(op)
		}
	}
	r.deliver()
}

// chargeUpTo brings the tokens that claim i has taken to cost: here at once, and
// in Redis through the outbox. Call deliver afterwards.
func (r *request) chargeUpTo(i int, cost float64) {
	c, o := &r.claims[i], r.limiter.outbox
	tokens := cost - c.charged
	if tokens == 0 {
		return
	}
	shard := o.shardOf(r.ops[i].Key.ID)
	shard.mu.Lock()
	defer shard.mu.Unlock()
	var a *account
	if r.isShared(i) {
		a = o.open(c.zone, &r.ops[i])
	}
	var after tokenbucket.Result
	for tokens != 0 {
		add := r.correction(i, tokens)
		after = r.addToView(i, &add)
		tokens -= add.Cost
		if a != nil {
			a.owe(&add, add.Cost, o.now())
		}
	}
	banned := false
	if r.ops[i].Kind == tokenbucket.Check {
		r.results[i].Standing = after.Standing
		banned = !c.unmetered && r.banIfSpent(i)
	}
	if a == nil {
		return
	}
	a.ban = a.ban || banned
	r.shipLater(a)
}

// correction returns the Add that charges claim i more tokens. Negative tokens are a refund.
// An Add has only one date, so it may be for only a part of that.
//
// A quota dates it when the request was admitted. A window dates a further charge
// now, or a long request would cost nothing, and gives the newest back first.
func (r *request) correction(i int, tokens float64) tokenbucket.Op {
	c, add := &r.claims[i], r.ops[i]
	add.Kind, add.Cost, add.Pending, add.Stamp = tokenbucket.Add, tokens, 0, c.stamp
	last := len(c.topUps) - 1
	switch {
	case tokens > 0 && add.Limit.Algorithm() == tokenbucket.SlidingWindow:
		add.Stamp = 0
	case tokens < 0 && last >= 0:
		newest := &c.topUps[last]
		add.Stamp, add.Cost = newest.Stamp, max(tokens, -newest.Tokens)
		newest.Tokens += add.Cost
		if newest.Tokens == 0 {
			c.topUps = c.topUps[:last]
		}
	}
	return add
}

// banIfSpent starts the zone's ban in this process if claim i, which has just been
// counted, has left too few tokens for another like it. It reports whether it did.
func (r *request) banIfSpent(i int) bool {
	next := r.ops[i]
	next.Pending = 0
	result := doHere(r.limiter.buckets, next)
	if result.Verdict == tokenbucket.TooEarly && r.hasTrialBans(i) {
		doHere(r.limiter.buckets, r.trialBan(i, tokenbucket.Ban))
	}
	if result.Verdict == tokenbucket.Banned {
		r.results[i].Standing, r.results[i].BanLeft = result.Standing, result.BanLeft
	}
	return startedBan(&next, result)
}

// addToView applies a correction of claim i in this process, gives it a date if it
// needs one, and returns the view afterwards. It needs the key's shard of the outbox.
func (r *request) addToView(i int, add *tokenbucket.Op) tokenbucket.Result {
	c, after := &r.claims[i], doHere(r.limiter.buckets, *add)
	c.charged += add.Cost
	if add.Stamp != 0 || !add.Limit.HasLedger() {
		return after
	}
	add.Stamp = after.Stamp
	if last := len(c.topUps) - 1; last >= 0 && c.topUps[last].Stamp == add.Stamp {
		c.topUps[last].Tokens += add.Cost
	} else {
		c.topUps = append(c.topUps, tokenbucket.Entry{Stamp: add.Stamp, Tokens: add.Cost})
	}
	return after
}
