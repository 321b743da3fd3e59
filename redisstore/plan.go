package redisstore

import (
	"encoding/binary"
	"fmt"
	"math"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// This file writes the plan that tells the script what to do. script.lua describes it.

// noDeadline is later than any clock.
const noDeadline = math.MaxInt64

const (
	planHeadSize, termsSize = 20, 75
	// termsSearched bounds how many of a plan's latest terms an op is compared with.
	termsSearched = 16
)

// onSameTerms reports whether two ops have the same terms in a plan. The script
// reads those once, and is much the faster for it.
func onSameTerms(a, b *tokenbucket.Op) bool {
	return a.Kind == b.Kind && a.Limit == b.Limit && a.Cost == b.Cost && a.DryRun == b.DryRun &&
		a.MaxWait == b.MaxWait && a.Pending == b.Pending && a.Ban == b.Ban && a.Permits == b.Permits
}

func hasOnlyTakes(ops []tokenbucket.Op) bool {
	for i := range ops {
		if ops[i].Kind != tokenbucket.Take {
			return false
		}
	}
	return true
}

func isLoneTake(c *call) bool { return len(c.ops) == 1 && hasOnlyTakes(c.ops) }

// timesInARow counts the calls, from the first on, that are the very same take.
func timesInARow(calls []*call) int {
	if !isLoneTake(calls[0]) {
		return 1
	}
	n, first := 1, &calls[0].ops[0]
	for n < len(calls) && isLoneTake(calls[n]) && calls[n].ops[0].Key == first.Key && onSameTerms(first, &calls[n].ops[0]) {
		n++
	}
	return n
}

// makePlan fills in e.plan and e.keys for a run of calls. now is this process's clock.
func (e *encoder) makePlan(calls []*call, now time.Time, deadline int64) {
	e.keys, e.terms, e.ops = e.keys[:0], e.terms[:0], e.ops[:0]
	for len(calls) > 0 {
		times, ops := timesInARow(calls), calls[0].ops
		calls[0].repeats = times - 1
		onlyTakes := byteOf(hasOnlyTakes(ops))
		for i := range ops {
			e.ops = appendUint16(append(e.ops, onlyTakes), len(ops)-i)
			e.ops = e.appendOp(e.ops, &ops[i], times)
		}
		calls = calls[times:]
	}

	e.plan = appendFloats(e.plan[:0], float64(now.UnixMicro()), float64(deadline))
	e.plan = appendTermsPosition(e.plan, len(e.terms)) // the ops start where further terms would
	for _, op := range e.terms {
		e.plan = e.appendTerms(e.plan, op)
	}
	e.plan = append(e.plan, e.ops...)
}

// appendOp appends op's terms and keys, how often in a row it comes, and what else its kind needs.
func (e *encoder) appendOp(b []byte, op *tokenbucket.Op, times int) []byte {
	b = appendUint16(appendTermsPosition(b, e.termsOf(op)), e.indexOf(keyOf(op)))
	ledger := 0
	if hasLedger(op) {
		ledger = e.indexOf(ledgerOf(op))
	}
	b = appendUint16(appendUint16(b, ledger), times)

	if op.Kind.OnPermits() {
		return fmt.Appendf(b, "%016x", op.Holder)
	}
	if op.Kind == tokenbucket.Repay || op.Kind == tokenbucket.Reset {
		b = appendUint16(b, e.indexOf(redisKey{op.Key, resetPart}))
		b = appendFloats(b, float64(markSpan(op).Microseconds()), op.Doubt, op.Floor)
	}
	if hasLedger(op) && (op.Kind == tokenbucket.Add || op.Kind == tokenbucket.Repay) {
		parts := op.Parts()
		b = appendUint16(b, len(parts))
		for _, p := range parts {
			b = appendFloats(b, float64(p.Stamp), p.Cost, p.Doubt, p.Floor)
		}
	}
	return b
}

// termsOf returns the number of op's terms in the plan, adding them if they are new.
func (e *encoder) termsOf(op *tokenbucket.Op) int {
	for n := len(e.terms) - 1; n >= max(0, len(e.terms)-termsSearched); n-- {
		if onSameTerms(e.terms[n], op) {
			return n
		}
	}
	e.terms = append(e.terms, op)
	return len(e.terms) - 1
}

// indexOf returns a key's index in the run's KEYS, adding it if it is new. It
// counts as Lua does, from 1.
func (e *encoder) indexOf(key redisKey) int {
	index, seen := e.keyIndex[key]
	if !seen {
		e.keys = append(e.keys, key)
		index = len(e.keys)
		e.keyIndex[key] = index
	}
	return index
}

// appendTermsPosition appends where the terms with this number start, counting from 1.
func appendTermsPosition(b []byte, number int) []byte {
	return binary.LittleEndian.AppendUint32(b, uint32(1+planHeadSize+number*termsSize))
}

// appendTerms appends what an op asks.
func (e *encoder) appendTerms(b []byte, op *tokenbucket.Op) []byte {
	limit := op.Limit
	b = append(b, byte(op.Kind), byteOf(op.DryRun), byte(limit.Algorithm()))
	cost, period := op.Cost, limit.PeriodMicros()
	if op.Kind.OnPermits() {
		cost, period = float64(op.Permits), float64(tokenbucket.Lease.Microseconds())
	}
	b = appendFloats(b, cost, float64(limit.Burst()), float64(limit.Count()), period, op.Slack(), float64(op.Ban.Microseconds()))

	calendar := limit.Calendar()
	if calendar == nil {
		return appendFloats(b, 0, 0, 0)
	}
	p := calendar.At(e.store.Now()) // the script corrects the period if Redis's clock is in another
	return appendFloats(b, float64(p.Number), float64(p.Start.UnixMicro()), float64(p.End.Sub(p.Start).Microseconds()))
}

func hasLedger(op *tokenbucket.Op) bool { return op.Limit.HasLedger() && !op.Kind.OnPermits() }

// markSpan returns the age of a Repay's debt, or how long a Reset's mark lives. The mark voids
// older debts, so it lives until any of those has run out by itself. Of a quota's debt, it
// voids only the ban.
func markSpan(op *tokenbucket.Op) time.Duration {
	switch {
	case op.Kind == tokenbucket.Repay:
		return op.Age
	case op.Limit.Algorithm() == tokenbucket.CalendarQuota:
		return max(op.Ban, time.Minute)
	default:
		return max(op.Limit.TimeFor(2*float64(op.Limit.Burst()))+op.MaxWait, op.Ban, time.Minute)
	}
}

func appendFloats(b []byte, values ...float64) []byte {
	for _, v := range values {
		b = binary.LittleEndian.AppendUint64(b, math.Float64bits(v))
	}
	return b
}

func appendUint16(b []byte, n int) []byte { return append(b, byte(n), byte(n>>8)) }

func byteOf(flag bool) byte {
	if flag {
		return 1
	}
	return 0
}
