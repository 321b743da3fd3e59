package tokenbucket

import "slices"

// A LedgerStep is what an op on a window or a quota has done.
type LedgerStep struct {
	Verdict Verdict
	// Bucket holds the key's ban.
	Bucket Bucket
	// Ledger is as the op sees it afterwards. It is to be kept only if Changed.
	Ledger  Ledger
	Changed bool
}

// StepLedger is [Op.Step] for a window or a quota. If it changes l, it may reuse l's memory.
func (op *Op) StepLedger(b Bucket, l Ledger, now int64, admitted bool) LedgerStep {
	if b.At > now+maxAhead {
		b.At = now
	}
	f, current := op.Limit.frameAt(now), op.at(b, now)
	used, mended := f.mend(l.Used, current.Used, b.At)
	l.Used = used
	step := LedgerStep{Verdict: Granted, Bucket: b, Ledger: l}
	write := func(l Ledger) { step.Ledger, step.Changed = f.trim(l), true }
	ban := func() { step.Bucket = b.bannedFor(op.Ban.Microseconds(), current.At) }

	switch op.Kind {
	case Take, Check, CheckBan:
		step.Verdict = op.judgeLedger(&f, l, current.BanFor > 0)
		switch {
		case step.Verdict == TooEarly && op.Ban > 0:
			step.Verdict = Banned
			ban()
		case step.Verdict != Granted:
		case !admitted:
			step.Verdict = Withheld
		case op.Kind == Take:
			write(Ledger{l.Used.plus(f.stamp, op.Cost), l.Extra})
		}
		// A refusal keeps what was mended, or its wait would not hold.
		step.Changed = step.Changed || mended && step.Verdict.Refused() && step.Verdict != TooCostly
	case Grant:
		write(Ledger{l.Used, l.Extra.plus(f.stamp, op.Cost)})
	case Add, Repay:
		parts := op.Parts()
		if len(parts) > 0 {
			l.Used, _ = f.amend(l.Used, parts)
			write(l)
		}
		// A refund that empties a window empties the bucket too, or the window would start from it again.
		refunded := slices.ContainsFunc(parts, func(p Part) bool { return p.Cost < 0 })
		if f.period == nil && refunded && current.Used > 0 && len(step.Ledger.Used) == 0 {
			b = Bucket{At: current.At, BanFor: current.BanFor}
			step.Bucket = b
		}
		if op.Kind == Repay && op.Ban.Microseconds() > current.BanFor {
			ban()
		}
	case Ban:
		ban()
	case Reset:
		step.Bucket = Bucket{At: current.At}
		if op.Limit.algorithm == SlidingWindow { // a quota's count stays, since someone bills by it
			write(Ledger{})
		}
	}
	return step
}

// judgeLedger answers a Take, a Check or a CheckBan.
func (op *Op) judgeLedger(f *frame, l Ledger, banned bool) Verdict {
	wanted, allowed := f.counted(l.Used).sum()+op.Cost, op.Limit.allowance(f.counted(l.Extra).sum())
	switch {
	case !op.CanFit() && wanted > allowed:
		return TooCostly
	case banned:
		return Banned
	case op.Kind == CheckBan || wanted <= allowed-op.Pending:
		return Granted
	case wanted <= allowed:
		return Crowded
	default:
		return TooEarly
	}
}

// allowance returns what a window admits, or a quota's period with this much extra.
func (l Limit) allowance(extra float64) float64 { return max(0, float64(l.count)+extra) }

// LedgerResult is [Op.Result] for a window or a quota.
func (op *Op) LedgerResult(step LedgerStep, now int64) Result {
	f, l := op.Limit.frameAt(now), step.Ledger
	if op.Kind == Peek && f.period != nil {
		l, f.stamp = f.trim(l), f.dated(op.Stamp)
		f.first, f.last = f.stamp, f.stamp
	}
	r := Result{Verdict: step.Verdict, Used: f.counted(l.Used).sum(), Extra: f.counted(l.Extra).sum(), BanLeft: step.Bucket.banLeft(now)}
	allowed := op.Limit.allowance(r.Extra)
	switch r.Verdict {
	case TooCostly:
		r.Wait = Never
	case Crowded:
		r.Wait = f.untilWithin(l.Used, op.Cost, allowed-op.Pending)
	case TooEarly, Banned:
		r.Wait = r.BanLeft
		if op.Kind != CheckBan {
			r.Wait = max(r.Wait, f.untilWithin(l.Used, op.Cost, allowed))
		}
	}

	r.Stamp, r.Remaining = f.stamp, int64(max(0, allowed-r.Used))
	if r.Used > 0 || allowed < 1 {
		r.UntilMore = f.untilWithin(l.Used, min(float64(r.Remaining+1), max(1, allowed)), allowed)
		r.UntilFull = f.untilWithin(l.Used, 0, 0)
	}
	return r.boundedByWait()
}
