package tokenbucket

import "time"

// An origin says where an entry's state came from, and so how far it is believed.
type origin uint8

const (
	// decidedHere is the state after an op of this store's own. In front of a remote
	// store, it is a guess, good for a fallback and for nothing else.
	decidedHere origin = iota
	// reported is a remote store's word, as of the bucket's At.
	reported
	// refreshing is reported too, and one request has been sent to ask again.
	refreshing
)

// How long a reported state is believed, in microseconds. One request goes to
// ask a little earlier, so that a flood does not all go at once.
const (
	trustFor     = 1_000_000
	refreshAfter = 800_000
)

// Unreported is what a remote store had yet to hear about a key when it answered.
type Unreported struct {
	Debt Debt
	// Sent is a debt that has gone to the remote store apart from Debt. It is not repaid
	// again, but what was in doubt in it is no surer than before.
	Sent Debt
	// Ban says that the remote store had not heard of the key's ban in this one.
	Ban bool
	// Lag is how much earlier than this store the remote one may have dated the same request.
	Lag time.Duration
}

// Remember records the state that a remote store answered op with, plus what it
// had yet to hear. Later calls of [Memory.Apply] carry on from that, and
// [Memory.Recall] believes it for a second.
//
// It returns how many tokens in doubt were needed to keep the bucket as used as it was.
func (m *Memory) Remember(op *Op, report Report, unreported Unreported) (doubtUsed float64) {
	f := m.fingerprint(&op.Key)
	shard := m.shard(f)
	var added int
	shard.mu.Lock()
	if op.Limit.HasLedger() {
		doubtUsed, added = m.rememberLedger(op, f, &report, unreported)
	} else {
		doubtUsed, added = m.rememberBucket(op, f, &report, unreported)
	}
	shard.mu.Unlock()
	m.addHeld(added)
	return doubtUsed
}

// rememberBucket is Remember for a token bucket. It also returns the change in buckets
// held. It needs the key's shard.
func (m *Memory) rememberBucket(op *Op, f fingerprint, report *Report, unreported Unreported) (doubtUsed float64, added int) {
	shard := m.shard(f)
	found, now := shard.buckets.find(f), m.now()
	// The state dates from when op was sent. Any later, and Recall could refuse
	// what the remote store would admit.
	bucket := Bucket{Used: report.Result.Used, At: now - report.Age.Microseconds(), BanFor: report.Result.BanLeft.Microseconds()}
	if unreported.Debt.doubt > 0 {
		bucket.At = now // the view is to be a floor, which an earlier date would wear down
	}
	if unreported != (Unreported{}) {
		bucket, doubtUsed = op.withUnreported(op.at(bucket, now), op.at(found.state(), now), unreported)
	}
	return doubtUsed, shard.keep(f, found, op, bucket, reported)
}

// withUnreported returns the remote bucket as it will be once it has heard all,
// given the local one at the same instant.
func (op *Op) withUnreported(remote, local Bucket, unreported Unreported) (b Bucket, doubtUsed float64) {
	debt := unreported.Debt
	b = remote
	b.Used = max(0, repaid(remote.Used, debt.tokens, debt.doubt, local.Used))
	if unreported.Ban {
		b.BanFor = max(remote.BanFor, local.BanFor)
	}
	return b, b.Used - max(0, remote.Used+debt.tokens)
}

// Repayment turns op into the Repay of its key's debt, with a floor from what m knows the key to have used.
func (m *Memory) Repayment(op Op, unreported Unreported) Op {
	f := m.fingerprint(&op.Key)
	shard := m.shard(f)
	shard.mu.Lock()
	defer shard.mu.Unlock()
	now, debt := m.now(), unreported.Debt
	op.Kind = Repay
	if op.Limit.HasLedger() {
		frame := op.Limit.frameAt(now + m.ledgerSkew(now))
		op.parts = new(frame.partsOf(unreported, shard.buckets.ledgerOf(f, op.Limit)))
	} else {
		op.Cost, op.Doubt, op.Floor = debt.tokens, debt.doubt, op.at(shard.buckets.find(f).state(), now).Used
	}
	return op
}

// Recall answers ops from what is known here, and takes nothing. It reports
// whether that is enough to refuse the request without asking the remote store.
// It never is when the refusal would start a ban, which every instance must see.
func (m *Memory) Recall(ops []Op, results []Result) (refused bool) {
	var room [8]fingerprint
	prints, locked := m.lock(ops, room[:0])
	defer m.unlock(locked)
	now := m.now()

	startsBan := false
	for i := range ops {
		op := &ops[i]
		results[i] = m.rehearse(op, prints[i], now)
		startsBan = startsBan || results[i].Verdict == TooEarly && op.Ban > 0
		if refused || op.DryRun {
			continue
		}
		switch verdict := results[i].Verdict; {
		case verdict == NoPermit, verdict == TooCostly && op.Limit.algorithm != CalendarQuota:
			refused = true // the permits held here are held there too
		case verdict >= TooEarly: // a grant can make room in a quota for any cost
			refused = m.shard(prints[i]).buckets.find(prints[i]).consult(now)
		}
	}
	return refused && !startsBan
}

// consult reports whether e, which may be nil, is a report that is recent enough to refuse by. When
// it is about to be too old, one caller is told no, so that it asks again.
func (e *entry) consult(now int64) bool {
	if e == nil {
		return false
	}
	age := now - e.bucket.At
	if e.origin == reported && age >= refreshAfter {
		e.origin = refreshing
		return false
	}
	return e.origin != decidedHere && age < trustFor
}
