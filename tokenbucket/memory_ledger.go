package tokenbucket

import (
	"slices"
	"time"
)

// A heldLedger is a ledger in a table, with what its stamps mean.
type heldLedger struct {
	Ledger
	unit   Unit // of a quota's periods
	window bool // says that it is a window's, and unit means nothing
}

func (l Limit) emptyLedger() heldLedger {
	if l.calendar == nil {
		return heldLedger{window: true}
	}
	return heldLedger{unit: l.calendar.unit}
}

// ledgerOf returns what a key has used under this kind of limit.
func (t *table) ledgerOf(f fingerprint, limit Limit) Ledger {
	held, kind := t.ledgers[f], limit.emptyLedger()
	if held.unit != kind.unit || held.window != kind.window {
		return Ledger{}
	}
	return held.Ledger
}

// SetLedgerClock makes windows and quotas go by another clock, such as [Remote.Now].
// Their stamps then mean the same here and there.
func (m *Memory) SetLedgerClock(now func() time.Time) { m.ledgerClock.Store(&now) }

// ledgerSkew returns how far the ledgers' clock is ahead of m's own, which shows now.
func (m *Memory) ledgerSkew(now int64) int64 {
	clock := m.ledgerClock.Load()
	if clock == nil {
		return 0
	}
	return (*clock)().UnixMicro() - now
}

// Ledger returns a copy of what op's key has used, in a window or a quota.
func (m *Memory) Ledger(op *Op) Ledger {
	f := m.fingerprint(&op.Key)
	shard := m.shard(f)
	shard.mu.Lock()
	defer shard.mu.Unlock()
	return shard.buckets.ledgerOf(f, op.Limit).clone()
}

// The rest of this file needs the key's shard.

// stepLedger runs an op on a window or a quota. It returns the bucket on m's own
// clock, and whether there is anything to keep.
func (s *shard) stepLedger(op *Op, f fingerprint, now, skew int64, admitted bool) (step LedgerStep, result Result, changed bool) {
	before := s.buckets.find(f).state()
	before.At += skew
	step = op.StepLedger(before, s.buckets.ledgerOf(f, op.Limit), now+skew, admitted)
	result, changed = op.LedgerResult(step, now+skew), step.Changed || step.Bucket != before
	step.Bucket.At -= skew
	return step, result, changed
}

// applyToLedger runs an op on a window or a quota, and returns the change in buckets held.
func (m *Memory) applyToLedger(op *Op, f fingerprint, now int64, admitted bool) (result Result, added int) {
	shard, skew := m.shard(f), m.ledgerSkew(now)
	step, result, changed := shard.stepLedger(op, f, now, skew, admitted)
	if !changed {
		return result, 0
	}
	if !step.Changed {
		step.Ledger = shard.buckets.ledgerOf(f, op.Limit)
	}
	if step.Bucket.Used == 0 {
		step.Bucket = op.at(step.Bucket, now) // an eviction goes by when the entry last changed
	}
	return result, shard.keepLedger(op, f, step.Bucket, step.Ledger, op.Limit.frameAt(now+skew), now, decidedHere)
}

// keepLedger is keep for a window or a quota. frame is at the instant now, on the ledgers' clock.
func (s *shard) keepLedger(op *Op, f fingerprint, b Bucket, l Ledger, frame frame, now int64, from origin) (added int) {
	// A report is kept even if it is empty: it can refuse a cost that needs a grant.
	if l.isEmpty() && b.Used == 0 && b.BanFor == 0 && from == decidedHere {
		return s.drop(f)
	}
	found := s.buckets.find(f)
	if found == nil {
		found, added = s.buckets.insert(f), 1
	}
	found.bucket, found.origin, found.share = b, from, shareOf(frame.counted(l.Used).sum(), op.Limit)
	// The time never gets shorter, since op's limit may not be the key's own.
	found.expires = max(found.expires, frame.expiry(l)-frame.now+now, b.At+b.BanFor, now+trustFor)

	held := op.Limit.emptyLedger()
	held.Ledger = l
	if s.buckets.ledgers == nil {
		s.buckets.ledgers = map[fingerprint]heldLedger{}
	}
	s.buckets.ledgers[f] = held
	return added
}

// rememberLedger is Remember for a window or a quota. It also returns the change in buckets held.
func (m *Memory) rememberLedger(op *Op, f fingerprint, report *Report, unreported Unreported) (doubtUsed float64, added int) {
	shard, now := m.shard(f), m.now()
	frame := op.Limit.frameAt(now + m.ledgerSkew(now))
	b := Bucket{At: now - report.Age.Microseconds(), BanFor: report.Result.BanLeft.Microseconds()}
	if unreported.Ban {
		b = op.at(b, now)
		b.BanFor = max(b.BanFor, op.at(shard.buckets.find(f).state(), now).BanFor)
	}
	l := report.Ledger.clone()
	if unreported.Debt.dated != nil {
		l.Used, doubtUsed = frame.amend(l.Used, frame.partsOf(unreported, shard.buckets.ledgerOf(f, op.Limit)))
		l = frame.trim(l)
	}
	return doubtUsed, shard.keepLedger(op, f, b, l, frame, now, reported)
}

// partsOf returns the parts that repay a dated debt, given the ledger as this process sees it.
//
// Tokens in doubt come last, newest first. So if only some are needed, none expires too early.
//
// A window's floor leaves out the doubt that is about to expire. If the store did count those
// tokens, it dated them earlier and may have dropped them by now, so they would be repaid twice.
// Other use in the floor can expire on the way to the store, so it goes along with its dates.
func (f *frame) partsOf(unreported Unreported, local Ledger) (parts []Part) {
	debt, expiring := unreported.Debt.dated.get(), 0.0
	if f.period == nil && len(debt.doubt) > 0 {
		soon := f.first + unreported.Lag.Microseconds() + f.limit.grain()
		oldest, doubt := local.Used.between(f.first, soon), unreported.Debt.Plus(unreported.Sent).dated.get().doubt
		expiring = min(doubt.between(f.first, soon).sum(), oldest.sum()) // a token can be in doubt twice
		for _, e := range oldest {
			if certain := e.Tokens - doubt.between(e.Stamp, e.Stamp).sum(); certain > 0 {
				parts = append(parts, Part{Stamp: e.Stamp, Floor: certain})
			}
		}
	}
	for _, e := range debt.tokens {
		parts = append(parts, Part{Stamp: e.Stamp, Cost: e.Tokens})
	}
	for _, e := range slices.Backward(debt.doubt) {
		parts = append(parts, Part{Stamp: e.Stamp, Doubt: e.Tokens, Floor: max(0, f.usedWith(local.Used, f.dated(e.Stamp))-expiring)})
	}
	return parts
}
