package limiter

import (
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// This file keeps a key's outbox and its view right, whatever becomes of a request's
// op. Each function needs the key's shard of the outbox.
//
// The rule is simple. What this process admits by itself, it owes. What Redis
// grants to a request that was decided without it, Redis is given back. For an
// admitted request the two cancel, but for what has refilled in between.
//
// An example, at 10/s with a burst of 50. A key has used all 50, and Redis is away for
// 10 s, in which the fallback admits the refill: 100. Redis's bucket has refilled to 0,
// and so has the debt, which leaves 100 in doubt. The view still says 50, so the
// repayment is "add 0, and up to 100 more to reach 50". Had a take of 1 reached Redis
// just before, it would add only 49, and the take would be lost in the floor. So that
// take is judged again on the view, and 1 stays in doubt for the next repayment.
//
// A window or a quota has no refill. Its debts keep the date of their use instead.

// takeAnswer brings the key's view up to date with an answer that its request will use.
// It may change q's result, or mark it as stale.
func (o *outbox) takeAnswer(q *question, sent time.Time, report tokenbucket.Report) {
	op, verdict := &q.op, report.Result.Verdict
	a := o.find(q.zone, op.Key.ID)
	stale := verdict.Refused() && a != nil && a.isStale(op.Kind, sent.Sub(o.started))
	if op.Kind.OnPermits() {
		q.stale = stale
		return
	}
	if op.Kind == tokenbucket.Ban {
		doHere(o.buckets, *op)
	}
	// These may be under another limit than the key's own, so their reports would distort the view.
	if op.Kind == tokenbucket.Ban || op.Kind == tokenbucket.Peek || verdict == tokenbucket.TooCostly && !isQuota(op.Limit) {
		return
	}
	if a == nil {
		o.buckets.Remember(op, report, tokenbucket.Unreported{})
		return
	}
	switch {
	case op.Kind == tokenbucket.Reset:
		a.reset()
		o.remember(a, op, report)
	case verdict == tokenbucket.Granted && isCharge(op.Kind) && a.hasUnreportedUse():
		q.result = o.judgeAgain(a, op, report)
	case stale:
		q.stale = true
		a.unban = a.unban || startedBan(op, report.Result)
		o.remember(a, op, report)
	default:
		o.remember(a, op, report)
	}
	o.review(a)
}

// judgeAgain decides an op that Redis granted before it had heard all of the
// key's outbox. Without this, a token that the fallback had just spent would be
// spent again.
func (o *outbox) judgeAgain(a *account, op *tokenbucket.Op, report tokenbucket.Report) tokenbucket.Result {
	inRedis := took(op, report.Result)
	doubtUsed := o.remember(a, op, report.Undone(op))
	result := doHere(o.buckets, *op)
	o.redate(*op, result, report.Result.Stamp) // the tokens are those that Redis took
	result.Stamp = report.Result.Stamp

	here := took(op, result)
	a.owe(stamped(op, result), here-inRedis, o.now())
	a.debt.KeepDoubt(op, min(inRedis, doubtUsed), a.inFlight)
	a.ban = a.ban || startedBan(op, result)
	return result
}

// redate moves what op took here, by its result, to another date.
func (o *outbox) redate(op tokenbucket.Op, result tokenbucket.Result, to int64) {
	tokens := took(&op, result)
	if tokens == 0 || to == result.Stamp {
		return
	}
	op.Kind, op.Cost, op.Stamp = tokenbucket.Add, -tokens, result.Stamp
	doHere(o.buckets, op)
	op.Cost, op.Stamp = tokens, to
	doHere(o.buckets, op)
}

// abandon notes that q's request is being decided without Redis's answer.
func (o *outbox) abandon(q *question) {
	q.abandoned = true
	if q.fate == tokenbucket.InFlight && !q.op.Kind.OnPermits() {
		a := o.open(q.zone, &q.op)
		a.abandoned++
		o.review(a)
	}
}

// takeLateReport handles the report on an op whose request was decided without it.
// It leaves the view alone: nobody knows when a late answer was true.
func (o *outbox) takeLateReport(q *question, report tokenbucket.Report) {
	op := &q.op
	if op.Kind.OnPermits() {
		// The release may have overtaken this op, on the way to another store.
		if l := q.lease; l != nil && l.released && report.Fate != tokenbucket.NotSent {
			l.overtaken = true
			a := o.owePermit(l)
			a.setLate(l, true)
			o.review(a)
		}
		return
	}
	a := o.open(q.zone, op)
	a.abandoned--
	if q.owed && report.Fate == tokenbucket.Unknown {
		a.owe(op, -op.Cost, o.now())
		a.debt.AddDoubt(op, op.Cost)
	}
	if report.Fate == tokenbucket.Answered {
		// The client may only have been retrying its 503s. If it earned the ban, the fallback has started one.
		a.unban = a.unban || startedBan(op, report.Result)
		if tokens := took(op, report.Result); tokens > 0 {
			a.touch(o.now())
			a.debt.Refund(stamped(op, report.Result), tokens, report.Age)
			a.debt.KeepDoubt(op, tokens, a.inFlight)
			a.markRefundLate(0) // these tokens were never rightly in use
		}
	}
	o.review(a)
}

// oweFallback notes what the local fallback decided on q, which Redis has not answered.
func (o *outbox) oweFallback(q *question, result tokenbucket.Result) {
	op := &q.op
	tokens, banned := took(op, result), startedBan(op, result)
	if tokens == 0 && !banned {
		return
	}
	op.Stamp = result.Stamp
	a := o.open(q.zone, op)
	a.delayed, a.ban = true, a.ban || banned
	switch q.fate {
	case tokenbucket.NotSent:
		a.owe(op, tokens, o.now())
	case tokenbucket.Unknown:
		a.debt.AddDoubt(op, tokens)
	case tokenbucket.InFlight:
		a.owe(op, tokens, o.now())
		q.owed = tokens > 0
	}
	o.review(a)
}

// oweEventual notes what an eventual zone took. A refusal is noted too, at no
// cost, so that Redis's answer brings news of a reset.
func (o *outbox) oweEventual(z *Zone, op *tokenbucket.Op, result tokenbucket.Result) {
	a := o.open(z, op)
	a.owe(stamped(op, result), took(op, result), o.now())
	a.poll = true
	o.review(a)
}

// refundFallback undoes oweFallback, for a request that another zone refuses.
func (o *outbox) refundFallback(q *question) {
	op := &q.op
	a := o.open(q.zone, op)
	q.owed = false
	if q.fate == tokenbucket.Unknown {
		a.debt.AddDoubt(op, -op.Cost)
	} else {
		a.owe(op, -op.Cost, o.now())
	}
	o.review(a)
}

// remember makes the view of a's key a report plus what Redis had yet to hear.
// It returns how many tokens in doubt were needed to keep the view as used as it was.
func (o *outbox) remember(a *account, op *tokenbucket.Op, report tokenbucket.Report) (doubtUsed float64) {
	return o.rememberRepaid(a, op, report, tokenbucket.Debt{})
}

// rememberRepaid is remember for an op that has carried a debt.
func (o *outbox) rememberRepaid(a *account, op *tokenbucket.Op, report tokenbucket.Report, repaid tokenbucket.Debt) (doubtUsed float64) {
	if a.unban {
		report.Result.BanLeft = 0
	}
	a.refill(o.now())
	return o.buckets.Remember(op, report, tokenbucket.Unreported{Debt: a.debt.Plus(a.inFlight), Sent: repaid, Ban: a.ban, Lag: o.lag()})
}
