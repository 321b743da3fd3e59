package tokenbucket

import (
	"math"
	"slices"
	"time"
)

// The Redis script repeats this file and StepLedger in ledger.lua, operation for
// operation. Change them together.

// exactUpTo is the highest count at which a window dates each event. Above it, the
// window is cut into so many slices, and an event is dated at the end of its slice.
const exactUpTo = 64

// periodsKept is how long after a quota's period its use is kept, in periods: safely past the end of the next.
const periodsKept = 1.5

// A frame is a window or a quota at one instant. It says what stamps mean there.
type frame struct {
	limit Limit
	now   int64
	// stamp is the date of what is used now. Entries from first to last count.
	stamp, first, last int64
	// period is a quota's present one, and nil for a window.
	period *Period
}

func (l Limit) frameAt(now int64) frame {
	if l.algorithm == CalendarQuota {
		p := l.calendar.at(now)
		return frame{limit: l, now: now, stamp: p.Number, first: p.Number, last: p.Number, period: p}
	}
	return frame{limit: l, now: now, stamp: roundUp(now, l.grain()), first: now - l.span() + 1, last: roundUp(now, l.slice())}
}

// span returns the length of a window, and slice that of one of its slices, in microseconds.
func (l Limit) span() int64  { return int64(math.Ceil(l.PeriodMicros())) }
func (l Limit) slice() int64 { return max(1, l.span()/exactUpTo) }

// grain returns the step between the dates that a window gives, in microseconds.
func (l Limit) grain() int64 {
	if l.count <= exactUpTo {
		return 1
	}
	return l.slice()
}

// dated returns the date of an op with this Stamp: the present, unless it names an earlier one.
func (f *frame) dated(stamp int64) int64 {
	switch {
	case stamp <= 0 || stamp >= f.stamp:
		return f.stamp
	case f.period != nil:
		return stamp
	default:
		return roundUp(stamp, f.limit.grain())
	}
}

// counted returns the entries that count against the limit.
func (f *frame) counted(es Entries) Entries { return es.between(f.first, f.last) }

// usedWith returns the tokens that count along with use of this date: those of its
// period, or of the whole window.
func (f *frame) usedWith(es Entries, stamp int64) float64 {
	if f.period != nil {
		return es.between(stamp, stamp).sum()
	}
	return f.counted(es).sum()
}

// mend returns a window's entries as they should be read, and whether that differs
// from es, which it leaves alone.
//
// Entries from the future, after a clock has stepped back, move to the present. A window
// with no use of its own starts from bucketUsed, which it dates at usedAt. That is what the
// key still has in use from when the zone was a bucket.
func (f *frame) mend(es Entries, bucketUsed float64, usedAt int64) (Entries, bool) {
	if f.period != nil {
		return es, false
	}
	if ahead, _ := es.search(f.last + 1); ahead < len(es) {
		return append(Entries{}, es[:ahead]...).plus(f.stamp, es[ahead:].sum()), true
	}
	if bucketUsed > 0 && len(f.counted(es)) == 0 && f.dated(usedAt) >= f.first {
		return append(Entries{}, es...).plus(f.dated(usedAt), math.Ceil(bucketUsed)), true
	}
	return es, false
}

// charge adds tokens of a date to es, or if they are negative, gives back tokens of that date.
func (f *frame) charge(es Entries, stamp int64, tokens float64) Entries {
	switch {
	case tokens >= 0:
		return es.plus(stamp, tokens)
	case f.period == nil && stamp < f.first: // they have expired
		return es
	default:
		return f.limit.refund(es, stamp, -tokens)
	}
}

// refund takes tokens of a date from es. A window may have moved them to the end of their slice.
func (l Limit) refund(es Entries, stamp int64, tokens float64) Entries {
	if l.algorithm == SlidingWindow {
		return es.minus(stamp, roundUp(stamp, l.slice()), tokens)
	}
	return es.minus(stamp, stamp, tokens)
}

// amend applies the parts of an Add or a Repay to es. It also returns how many tokens in doubt it added.
func (f *frame) amend(es Entries, parts []Part) (amended Entries, doubtUsed float64) {
	expired := 0.0 // of the tokens that the floors count
	for _, p := range parts {
		stamp := f.dated(p.Stamp)
		es = f.charge(es, stamp, p.Cost)
		if p.Doubt > 0 {
			needed := max(0, min(p.Doubt, p.Floor-expired-f.usedWith(es, stamp)))
			es, doubtUsed = es.plus(stamp, needed), doubtUsed+needed
		} else if stamp < f.first {
			expired += p.Floor
		}
	}
	return es, doubtUsed
}

// trim bounds l. A window keeps what counts, in slices if it is not exact. A quota
// keeps two periods: the present one and the one before, or if a clock has stepped
// back over the turn, the one after.
func (f *frame) trim(l Ledger) Ledger {
	if f.period == nil {
		l.Used = f.counted(l.Used)
		if f.limit.count > exactUpTo || len(l.Used) > exactUpTo {
			l.Used = l.Used.roundedUp(f.limit.slice())
		}
		return l
	}
	newest := f.stamp
	if len(l.Used.between(newest+1, newest+1))+len(l.Extra.between(newest+1, newest+1)) > 0 {
		newest++
	}
	return Ledger{l.Used.between(newest-1, newest), l.Extra.between(newest-1, newest)}
}

// untilWithin returns the time until cost, on top of what es counts, is within level.
// For a quota, that is until it renews.
func (f *frame) untilWithin(es Entries, cost, level float64) time.Duration {
	es = f.counted(es)
	if f.period != nil {
		if es.sum()+cost <= level {
			return 0
		}
		return micros(f.period.End.UnixMicro() - f.now)
	}
	if cost > level {
		return Never
	}
	newer := 0.0
	for _, e := range slices.Backward(es) {
		newer += e.Tokens
		if newer+cost > level {
			return micros(e.Stamp + f.limit.span() - f.now)
		}
	}
	return 0
}

// expiry returns the instant from which l need not be kept.
func (f *frame) expiry(l Ledger) int64 {
	switch {
	case l.isEmpty():
		return 0
	case f.period != nil:
		return f.period.End.UnixMicro() + int64(float64(f.limit.span())*periodsKept)
	default:
		return l.Used[len(l.Used)-1].Stamp + f.limit.span()
	}
}
