package tokenbucket

import "slices"

// maxExactDebts bounds the entries with exact dates in a window's debt. Further ones are
// dated at the end of their slice.
const maxExactDebts = 2 * exactUpTo

// A datedDebt is the debt of a window or a quota. It never changes, so that a Debt
// can be copied. It is nil if nothing is owed.
type datedDebt struct {
	tokens Entries // negative for a refund
	doubt  Entries // never negative
}

func newDatedDebt(stamp int64, tokens, doubt float64) *datedDebt {
	return datedDebt{Entries{}.plus(stamp, tokens), Entries{}.plus(stamp, doubt)}.orNil()
}

// orNil returns a pointer to d, or nil if d is empty. get is its inverse.
func (d datedDebt) orNil() *datedDebt {
	if len(d.tokens) == 0 && len(d.doubt) == 0 {
		return nil
	}
	return &d
}

func (d *datedDebt) get() datedDebt {
	if d == nil {
		return datedDebt{}
	}
	return *d
}

// with returns d with more tokens and doubt, of op's date. It drops what had expired by then.
func (d *datedDebt) with(op *Op, tokens, doubt float64) *datedDebt {
	if tokens == 0 && doubt == 0 {
		return d
	}
	d = d.since(op.Limit.oldestKept(op.Stamp))
	stamp := op.Stamp
	if op.Limit.algorithm == SlidingWindow && tokens+doubt > 0 && len(d.get().tokens)+len(d.get().doubt) > maxExactDebts {
		stamp = roundUp(stamp, op.Limit.slice())
	}
	return d.plus(newDatedDebt(stamp, tokens, doubt), 1)
}

// plus returns d plus other, or with a sign of -1, minus it.
func (d *datedDebt) plus(other *datedDebt, sign float64) *datedDebt {
	if other == nil {
		return d
	}
	sum := datedDebt{slices.Clone(d.get().tokens), slices.Clone(d.get().doubt)}
	for _, e := range other.tokens {
		sum.tokens = sum.tokens.plus(e.Stamp, sign*e.Tokens)
	}
	for _, e := range other.doubt {
		sum.doubt = sum.doubt.plus(e.Stamp, sign*e.Tokens)
	}
	sum.doubt = slices.DeleteFunc(sum.doubt, func(e Entry) bool { return e.Tokens < 0 })
	return sum.orNil()
}

// since returns d without what is dated before this stamp.
func (d *datedDebt) since(oldest int64) *datedDebt {
	tokens, _ := d.get().tokens.search(oldest)
	doubt, _ := d.get().doubt.search(oldest)
	if tokens == 0 && doubt == 0 {
		return d
	}
	return datedDebt{d.tokens[tokens:], d.doubt[doubt:]}.orNil()
}

// oldestKept returns the oldest stamp that a store may still keep, when this is the present one.
func (l Limit) oldestKept(stamp int64) int64 {
	switch l.algorithm {
	case CalendarQuota:
		return stamp - 1
	case SlidingWindow:
		return stamp - l.slice() - l.span()
	default:
		return 0
	}
}
