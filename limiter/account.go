package limiter

import (
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// urgentShare of a burst is sent at once, without waiting for the next round. It
// is about what each further instance adds to an eventual zone's overshoot.
const urgentShare = 0.02

// An account is all that this process owes Redis for one key. It exists until
// Redis has heard all of it, and is under the key's shard of the outbox.
type account struct {
	zone *Zone
	id   tokenbucket.ID
	// limit is that of the key's latest request.
	limit tokenbucket.Limit

	// debt is yet to be sent, and inFlight has been, with no report so far.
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

	// delayed says that Redis is hearing of the debt late, so that it shrinks by
	// the refill meanwhile. An eventual zone's must not, as a rule: Redis's bucket
	// refills too, and each instance would get the whole rate.
	delayed bool
	// ban says that Redis is to start the ban in the view, and unban that it is to lift one
	// which a late op started. Both stay set until Redis confirms, since a repeat is harmless.
	ban, unban bool
	// poll asks for Redis's state, though nothing is owed.
	poll bool
	// refundIsLate says that Redis counts tokens which it should have had back by now,
	// and lateReleases is how many permits it does. Its refusals are then stale.
	refundIsLate bool
	lateReleases int32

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

// touch gets the debt ready for a change at this instant.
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

// reset drops what a reset has wiped out, which is never a quota's use.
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

// owesBucket reports whether anything about the bucket can be sent now.
func (a *account) owesBucket() bool {
	// A charge in flight may come back. A refund that overtook it would find nothing to undo.
	mustWait := a.abandoned > 0 || a.debt.IsRefund() && a.inFlight.MayCharge()
	return !mustWait && (!a.debt.IsZero() || a.ban || a.unban || a.poll)
}

// isAwaited reports whether a report that concerns the account is still to come.
func (a *account) isAwaited() bool { return a.shipments > 0 || a.abandoned > 0 }

// isUrgent reports whether others are held up, or let through, for as long as Redis has not heard.
func (a *account) isUrgent() bool {
	return len(a.permits) > 0 || a.ban || a.unban || a.refundIsLate || !a.delayed && a.debt.Share(a.limit) >= urgentShare
}
