package limiter

import (
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// urgentShare is the share of a burst at which a debt is sent at once, not at the next
// round. It is about what each further instance adds to an eventual zone's overshoot.
const urgentShare = 0.02

// An account is all that this process owes Redis for one key. It exists until
// Redis has heard all of it, and is under the key's shard of the outbox.
type account struct {
	zone *Zone
	id   tokenbucket.ID
	// limit is that of the key's latest request.
	limit tokenbucket.Limit

	// debt has yet to be sent. inFlight has been sent, and has no report so far.
	debt, inFlight tokenbucket.Debt
	// since is when the oldest part of debt arose, and refilled when it was last
	// brought up to date. Both are on the outbox's clock.
	since, refilled time.Duration
	// permits are the leases whose state Redis has yet to be told.
	permits map[*lease]struct{}

	// shipments counts those in flight.
	shipments int32
	// abandoned counts the ops in flight whose requests were decided without them. The
	// debt stays here until their reports have said what Redis has taken.
	abandoned int32

	// delayed says that the debt is reaching Redis late, so the refill meanwhile comes
	// off it. An eventual zone's debt is not delayed while Redis is up: Redis's bucket
	// refills too, and each instance would get the whole rate.
	delayed bool
	// ban says that Redis is to start the ban in the view, and unban that it is to lift one
	// which a late op started. Both stay set until Redis confirms, since a repeat is harmless.
	ban, unban bool
	// poll asks for Redis's state, though nothing is owed.
	poll bool
	// refundIsLate says that Redis still counts tokens which it should have had back by refundDue.
	// lateReleases are such permits. Both make its refusals stale: see [account.isStale].
	refundIsLate bool
	refundDue    time.Duration
	lateReleases map[*lease]struct{}

	// The account is in at most one of its shard's lines.
	line       *line
	prev, next *account
}

func (a *account) key() tokenbucket.Key { return tokenbucket.Key{Zone: a.zone.policy.Name, ID: a.id} }

// op returns an op on the account's bucket.
func (a *account) op(kind tokenbucket.Kind) tokenbucket.Op {
	return tokenbucket.Op{Kind: kind, Key: a.key(), Limit: a.limit, MaxWait: a.zone.policy.Delay}
}

// owe adds tokens to the debt, or if they are negative, a refund. In a window or a
// quota, op must have their Stamp.
func (a *account) owe(op *tokenbucket.Op, tokens float64, now time.Duration) {
	a.touch(now)
	a.debt.Add(op, tokens)
}

// touch brings the debt up to date before a change. If nothing is owed, its age starts now.
func (a *account) touch(now time.Duration) {
	if a.debt.IsZero() && !a.ban {
		a.since, a.refilled = now, now
	}
	a.refill(now)
}

// refill brings a delayed debt up to date.
func (a *account) refill(now time.Duration) {
	if a.delayed {
		a.debt.Refill(a.limit, now-a.refilled)
		a.refilled = now
	}
}

// reset drops what a Reset makes void: any ban, and the debt, unless it is a quota's.
func (a *account) reset() {
	a.ban, a.unban = false, false
	if !isQuota(a.limit) {
		a.debt = tokenbucket.Debt{}
	}
}

// hasUnreportedUse reports whether Redis may know of less use, or less of a ban, than there is.
func (a *account) hasUnreportedUse() bool {
	all := a.debt.Plus(a.inFlight)
	return a.ban || all.MayCharge() || all.Doubt() > 0
}

// markRefundLate notes that Redis should have had some tokens back by due.
func (a *account) markRefundLate(due time.Duration) {
	if !a.refundIsLate || due < a.refundDue {
		a.refundIsLate, a.refundDue = true, due
	}
}

// isStale reports whether Redis may have refused an op only for what it should have had back
// when that op was sent. What fell due after that does not count, since it was rightly in use.
func (a *account) isStale(kind tokenbucket.Kind, sent time.Duration) bool {
	if !kind.OnPermits() {
		return a.unban || a.refundIsLate && a.refundDue <= sent
	}
	for l := range a.lateReleases {
		if l.releasedAt <= sent {
			return true
		}
	}
	return false
}

// owesBucket reports whether anything about the bucket can be sent now.
func (a *account) owesBucket() bool {
	// A charge in flight may come back. A refund that overtook it would find nothing to undo.
	mustWait := a.abandoned > 0 || a.debt.IsRefund() && a.inFlight.MayCharge()
	return !mustWait && (!a.debt.IsZero() || a.ban || a.unban || a.poll)
}

// isAwaited reports whether a report that concerns the account is still to come.
func (a *account) isAwaited() bool { return a.shipments > 0 || a.abandoned > 0 }

// isUrgent reports whether the account must not wait for the next round, since other
// instances would wrongly refuse or admit requests meanwhile.
func (a *account) isUrgent() bool {
	return len(a.permits) > 0 || a.ban || a.unban || a.refundIsLate || !a.delayed && a.debt.Share(a.limit) >= urgentShare
}
