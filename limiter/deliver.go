package limiter

import (
	"cmp"
	"time"
)

// This file sends what a request has put into the outbox, without waiting for the drain.

// shipLater has the next deliver send a changed account. It leaves the account to the
// drain if its zone is eventual, or its server is down. It needs the key's shard of the outbox.
func (r *request) shipLater(a *account) {
	o := r.limiter.outbox
	switch {
	case a.zone.policy.Eventual:
		o.review(a)
	case !r.isUp(a):
		a.delayed, a.refundIsLate, a.refundDue = true, a.debt.IsRefund(), a.since
		o.review(a)
	default:
		if s := o.ship(a); s != nil {
			r.shipments = append(r.shipments, s)
		}
	}
}

// isUp reports whether a's key has a server that is thought to work.
func (r *request) isUp(a *account) bool {
	store := r.limiter.store()
	return store != nil && store.Up(a.id)
}

// deliver sends the request's shipments. It waits for them for what is left of
// the request's timeout, so that the client's next request, on any instance,
// usually finds them in Redis.
//
// It spends the timeout in ticks, and a tick that comes late counts as one. So time
// that this process loses does not cut the wait short.
func (r *request) deliver() {
	if len(r.shipments) == 0 {
		return
	}
	store := cmp.Or(r.limiter.store(), r.store)
	arrived := make(chan struct{}, len(r.shipments))
	for _, s := range r.shipments {
		s.arrived = func() { arrived <- struct{}{} }
		store.Send(s.ops, s)
	}
	tick := max(store.Timeout()/10, time.Millisecond)
	ticks := time.NewTicker(tick)
	defer ticks.Stop()
	waiting := len(r.shipments)
	for waiting > 0 && r.waited+tick <= store.Timeout() {
		select {
		case <-arrived:
			waiting--
		case <-ticks.C:
			r.waited += tick
		}
	}
	if waiting > 0 {
		for _, s := range r.shipments {
			s.markLate()
		}
	}
	r.shipments = nil
}
