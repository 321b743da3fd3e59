package tokenbucket

import (
	"slices"
	"time"
)

// A Debt is use of a limit that a [Remote] has yet to hear of. The zero Debt is none.
//
// Some of it can be in doubt: the store may have counted it already, or it may have
// refilled. Such tokens are repaid only as far as the store's count is below what
// this process knows to be used. That makes it harmless to repay them twice.
//
// A bucket's debt is two sums. That of a window or a quota has dates, which the
// methods take from their op's Stamp.
type Debt struct {
	tokens float64 // negative for a refund
	doubt  float64 // never negative
	dated  *datedDebt
}

// IsZero reports whether nothing is owed.
func (d Debt) IsZero() bool { return d == Debt{} }

// Doubt returns the tokens in doubt.
func (d Debt) Doubt() float64 { return d.doubt + d.dated.get().doubt.sum() }

// IsRefund reports whether repaying d gives any tokens back.
func (d Debt) IsRefund() bool {
	return d.tokens < 0 || slices.ContainsFunc(d.dated.get().tokens, func(e Entry) bool { return e.Tokens < 0 })
}

// MayCharge reports whether repaying d can raise what the store counts as used.
func (d Debt) MayCharge() bool {
	dated := d.dated.get()
	return d.tokens+d.doubt > 0 || len(dated.doubt) > 0 || slices.ContainsFunc(dated.tokens, func(e Entry) bool { return e.Tokens > 0 })
}

// Share returns the most that d can charge, in bursts. It is negative for a refund.
func (d Debt) Share(limit Limit) float64 {
	return (d.tokens + d.dated.get().tokens.sum() + d.Doubt()) / max(1, float64(limit.burst))
}

// Add adds tokens to the debt. Negative tokens are a refund. A bucket's debt is capped, as its use is.
func (d *Debt) Add(op *Op, tokens float64) {
	if op.Limit.HasLedger() {
		d.dated = d.dated.with(op, tokens, 0)
		return
	}
	d.tokens = max(-op.ceiling(), min(d.tokens+tokens, op.ceiling()))
}

// Refund gives back tokens that the store took within the last age. What a bucket may
// have refilled since then comes into doubt, or the refund would undo other use.
func (d *Debt) Refund(op *Op, tokens float64, age time.Duration) {
	d.Add(op, -tokens)
	if !op.Limit.HasLedger() {
		// All of a key's tokens share one refill.
		d.doubt = max(d.doubt, min(d.doubt+tokens, op.Limit.refill(age.Microseconds())))
	}
}

// AddDoubt adds tokens that the store may or may not have counted, or takes them away.
func (d *Debt) AddDoubt(op *Op, tokens float64) {
	if op.Limit.HasLedger() {
		d.dated = d.dated.with(op, 0, tokens)
		return
	}
	d.doubt = max(0, min(d.doubt+tokens, op.ceiling()))
}

// KeepDoubt puts some of the doubt of a repayment in flight back into d, after the store has
// taken tokens just ahead of that repayment. Those tokens brought the store's count nearer
// to the floor, so the repayment will leave as much of its doubt unused.
//
// A window or a quota gets all of the doubt back, with its own dates.
func (d *Debt) KeepDoubt(op *Op, tokens float64, inFlight Debt) {
	switch {
	case !op.Limit.HasLedger():
		d.AddDoubt(op, min(tokens, inFlight.doubt))
	case tokens > 0:
		*d = d.Plus(inFlight.DatedDoubt())
	}
}

// Refill lets time pass for a bucket. Used tokens that would have refilled come into
// doubt, since the store's bucket may have used the same refill. A refund lapses
// with the use that it would undo.
func (d *Debt) Refill(limit Limit, elapsed time.Duration) {
	refill := limit.refill(max(0, elapsed.Microseconds()))
	if d.tokens < 0 {
		d.tokens = min(0, d.tokens+refill)
		return
	}
	refill = min(refill, d.tokens)
	d.tokens -= refill
	d.doubt += refill
}

// InDoubt returns what is left to repay after a repayment of d that may or may not have run.
func (d Debt) InDoubt() Debt {
	dated := d.dated.get()
	doubt := &datedDebt{doubt: dated.doubt}
	return Debt{doubt: max(0, d.tokens+d.doubt), dated: doubt.plus(&datedDebt{doubt: dated.tokens}, 1)}
}

// DatedDoubt returns the part of d that is in doubt in a window or a quota.
func (d Debt) DatedDoubt() Debt { return Debt{dated: datedDebt{doubt: d.dated.get().doubt}.orNil()} }

// Plus returns the sum of two debts.
func (d Debt) Plus(other Debt) Debt {
	return Debt{d.tokens + other.tokens, d.doubt + other.doubt, d.dated.plus(other.dated, 1)}
}

// Minus returns d without a part of it.
func (d Debt) Minus(part Debt) Debt {
	return Debt{d.tokens - part.tokens, max(0, d.doubt-part.doubt), d.dated.plus(part.dated, -1)}
}

// DropNeedless forgets what repaying could not change, given the key as this process
// sees it: doubt that the view does not bear out, and dated use that has expired.
func (d *Debt) DropNeedless(limit Limit, view Result) {
	if view.Used <= max(0, d.tokens) {
		d.doubt = 0
	}
	d.dated = d.dated.since(limit.oldestKept(view.Stamp))
}

// repaid returns the tokens that a bucket has used after a repayment. The Redis script repeats it.
func repaid(used, tokens, doubt, floor float64) float64 {
	used += tokens
	return max(used, min(floor, used+doubt))
}
