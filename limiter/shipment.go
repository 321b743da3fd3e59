package limiter

import (
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// A shipment is what was taken from an account to be sent, and its receiver. Once
// sent, it is under the key's shard of the outbox.
type shipment struct {
	outbox  *outbox
	account *account
	ops     []tokenbucket.Op
	// leases go with the ops on permits, which come first.
	leases []*lease
	// debt is what the last op carries, which was owed from since.
	debt  tokenbucket.Debt
	since time.Duration

	// unreported counts the ops whose report has yet to come.
	unreported      int
	failed, overdue bool
	// arrived is called once, when all ops are reported or one is overdue. It may be nil.
	arrived func()

	room [1]tokenbucket.Op
}

// flush sends what a key's account has, so that it reaches Redis before the caller's own op.
func (o *outbox) flush(store tokenbucket.Remote, z *Zone, id tokenbucket.ID) {
	if o.keys.Load() == 0 {
		return
	}
	var s *shipment
	shard := o.shardOf(id)
	shard.mu.Lock()
	if a := o.find(z, id); a != nil && store.Up(id) {
		s = o.ship(a)
	}
	shard.mu.Unlock()
	if s != nil {
		store.Send(s.ops, s)
	}
}

// ship takes from a all that can be sent, or returns nil if that is nothing. The
// caller sends it, after it has unlocked the key's shard.
func (o *outbox) ship(a *account) *shipment {
	view := o.expire(a)
	if len(a.permits) == 0 && !a.owesBucket() {
		o.review(a)
		return nil
	}
	s := &shipment{outbox: o, account: a}
	s.ops = s.room[:0]
	for l := range a.permits {
		s.leases = append(s.leases, l)
		s.ops = append(s.ops, l.op())
		l.inRedis = true
	}
	a.permits = nil
	if a.owesBucket() {
		s.takeBucket(view)
	}
	s.unreported = len(s.ops)
	a.shipments++
	a.leaveLine()
	return s
}

// takeBucket adds the ops on the account's bucket, given its view.
func (s *shipment) takeBucket(view tokenbucket.Result) {
	a := s.account
	if a.unban {
		s.ops = append(s.ops, a.op(tokenbucket.Ban)) // a ban for no time lifts one
	}
	op := a.op(tokenbucket.Peek)
	if !a.debt.IsZero() || a.ban {
		op = s.outbox.buckets.Repayment(op, tokenbucket.Unreported{Debt: a.debt, Sent: a.inFlight, Lag: s.outbox.lag()})
		op.Age = s.outbox.now() - a.since
	}
	if a.ban {
		op.Ban = view.BanLeft
	}
	s.ops = append(s.ops, op)
	s.since = a.since
	s.debt, a.inFlight = a.debt, a.inFlight.Plus(a.debt)
	a.debt, a.delayed, a.poll = tokenbucket.Debt{}, false, false
}

// work returns what the shipment costs Redis: see [tokenbucket.Op.Work].
func (s *shipment) work() (work int64) {
	for i := range s.ops {
		work += int64(s.ops[i].Work())
	}
	return work
}

// Overdue implements tokenbucket.Receiver.
func (s *shipment) Overdue(int, error) {
	shard := s.outbox.shardOf(s.account.id)
	shard.mu.Lock()
	defer shard.mu.Unlock()
	s.overdue, s.account.delayed = true, true
	if s.debt.IsRefund() {
		s.account.markRefundLate(s.since)
	}
	for _, l := range s.leases {
		s.account.setLate(l, l.released)
	}
	s.arrive()
}

// markLate marks the refund and the releases in s as late, if none of s is reported yet.
// It is for a request that has stopped waiting for s. The client's next op may reach Redis
// first, since a store can send an op again behind later ones, and its refusal would be stale.
// A release is harmless to repeat, so that op carries it once more.
func (s *shipment) markLate() {
	o, a := s.outbox, s.account
	shard := o.shardOf(a.id)
	shard.mu.Lock()
	defer shard.mu.Unlock()
	if s.unreported < len(s.ops) {
		return
	}
	if s.debt.IsRefund() {
		a.markRefundLate(o.now())
	}
	for _, l := range s.leases {
		if _, late := a.lateReleases[l]; l.released && !late && !l.repeated {
			l.releasedAt, l.repeated = o.now(), true
			a.setLate(l, true)
			a.addPermit(l)
		}
	}
}

// Receive implements tokenbucket.Receiver.
func (s *shipment) Receive(i int, report tokenbucket.Report) {
	o, a := s.outbox, s.account
	shard := o.shardOf(a.id)
	shard.mu.Lock()
	defer shard.mu.Unlock()

	answered := report.Fate == tokenbucket.Answered
	s.failed = s.failed || !answered
	op := &s.ops[i]
	switch {
	case op.Kind.OnPermits():
		a.settlePermit(s.leases[i], op.Kind, report.Fate)
	case op.Kind == tokenbucket.Ban:
		a.unban = a.unban && !answered
	default:
		s.settleDebt(op, report)
	}

	s.unreported--
	if s.unreported > 0 {
		return
	}
	a.shipments--
	if a.shipments == 0 {
		a.inFlight = tokenbucket.Debt{} // sums of fractions leave dust
	}
	if s.failed {
		shard.resting.push(a) // to try again at once would spin
	} else {
		o.review(a)
	}
	s.arrive()
}

// settleDebt handles the report on the op that carried the debt.
func (s *shipment) settleDebt(op *tokenbucket.Op, report tokenbucket.Report) {
	o, a := s.outbox, s.account
	a.inFlight = a.inFlight.Minus(s.debt)
	switch report.Fate {
	case tokenbucket.NotSent:
		s.takeBack(s.debt)
		return
	case tokenbucket.Unknown:
		s.takeBack(s.debt.InDoubt())
		return
	}
	a.ban = a.ban && op.Ban == 0
	a.refundIsLate = a.refundIsLate && a.debt.IsRefund()
	if !s.overdue {
		o.rememberRepaid(a, op, report, s.debt)
		return
	}
	// Nobody knows when a late answer was true, so the view stays as it is. It may then date
	// a token in doubt later than Redis does, which no floor must take for certain.
	if doubt := s.debt.DatedDoubt(); !doubt.IsZero() {
		s.takeBack(doubt)
	}
}

// takeBack returns some of the shipment's debt to its account, to be sent again.
func (s *shipment) takeBack(back tokenbucket.Debt) {
	o, a := s.outbox, s.account
	a.touch(o.now())
	a.debt, a.delayed = a.debt.Plus(back), true
	a.since = min(a.since, s.since)
	if back.IsRefund() {
		a.markRefundLate(s.since)
	}
}

// arrive calls s.arrived, the first time only.
func (s *shipment) arrive() {
	if s.arrived != nil {
		s.arrived()
		s.arrived = nil
	}
}
