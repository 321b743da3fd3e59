package limiter

import "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"

// Clear gives back all that the key of an admitted request has used in a zone, as
// after a successful login. The request then costs nothing there, whatever Count
// or SetCost say later. Clear lifts no ban, and brings the decisions from Decide up to date.
//
// It does nothing in a quota, or if the request has claimed several keys in the zone:
// only one of them can have been proved. What other instances charge meanwhile stays.
func (r Request) Clear(z *Zone) {
	if r.isOpen() {
		r.state.clearKey(z)
	}
}

func (r *request) clearKey(z *Zone) {
	i, found := r.onlyChargeIn(z)
	if !found || !r.isAdmitted() || isQuota(r.ops[i].Limit) {
		return
	}
	c := &r.claims[i]
	if c.state != granted && c.state != counted {
		return
	}
	c.state = counted
	r.refundAll(i)
	r.deliver()
	r.summarize()
}

// onlyChargeIn returns the request's claim on a bucket of z, if it has exactly one.
func (r *request) onlyChargeIn(z *Zone) (at int, found bool) {
	count := 0
	for i := range r.claims {
		if r.claims[i].zone == z && isCharge(r.ops[i].Kind) {
			at = i
			count++
		}
	}
	return at, count == 1
}

// refundAll gives back what this process knows claim i's key to have used: here at
// once, and in Redis through the outbox. Call deliver afterwards.
//
// It reads and refunds under one lock. Two refunds of the same use would wait in the
// outbox as a credit, and cancel later charges.
//
// A view dates from when its op was sent, so it has refilled a little more than Redis's
// bucket. The difference stays in Redis, and refills within that op's round trip.
func (r *request) refundAll(i int) {
	op, o := &r.ops[i], r.limiter.outbox
	shard := o.shardOf(op.Key.ID)
	shard.mu.Lock()
	defer shard.mu.Unlock()
	refund := tokenbucket.Op{Kind: tokenbucket.Add, Key: op.Key, Limit: op.Limit, MaxWait: op.MaxWait}
	var a *account
	for _, use := range o.useOf(refund) {
		refund.Stamp, refund.Cost = use.Stamp, -use.Tokens
		r.results[i].Standing = doHere(o.buckets, refund).Standing
		if r.isShared(i) {
			a = o.open(r.claims[i].zone, op)
			a.owe(&refund, refund.Cost, o.now())
		}
	}
	if a != nil {
		r.shipLater(a)
	}
}

// useOf returns what op's key has used, by its view: a window's entries, or one with no date for a bucket.
func (o *outbox) useOf(op tokenbucket.Op) tokenbucket.Entries {
	op.Kind = tokenbucket.Peek
	switch used := doHere(o.buckets, op).Used; {
	case used == 0:
		return nil
	case op.Limit.HasLedger():
		return o.buckets.Ledger(&op).Used
	default:
		return tokenbucket.Entries{{Tokens: used}}
	}
}
