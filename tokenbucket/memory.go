package tokenbucket

import (
	"context"
	"encoding/binary"
	"hash/maphash"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"
)

// Memory is a [Store] in this process. It holds at most a set number of
// buckets, and the price of that bound is exactness: past it, buckets are
// dropped, and a dropped bucket is a full one. They go from the zone that has
// most, those nearest to full first and banned ones last, roughly. So a spray of
// new keys frees neither a drained one, nor another zone's.
//
// A key of a window or a quota counts as a bucket here, but takes more memory: about
// 200 bytes, and for a window, 16 more for each of up to 70 entries.
//
// It can also stand in front of a remote store: see [Memory.Remember].
type Memory struct {
	shards [shardCount]shard
	seed   maphash.Seed
	now    func() int64
	// ledgerClock is that of windows and quotas, or nil if they go by now.
	ledgerClock atomic.Pointer[func() time.Time]

	maxKeys atomic.Int64
	held    atomic.Int64
	evicted atomic.Uint64
	stop    context.CancelFunc
}

// A shardSet has a bit for each shard.
type shardSet uint64

const shardCount = 64

// A shard holds some of the keys. Its mu covers both its buckets and its permits.
type shard struct {
	mu      sync.Mutex
	buckets table
	permits map[Key]leases
	_       [8]byte // a cache line to each shard
}

// DefaultMaxKeys is the bound of a [Memory] that is given none.
const DefaultMaxKeys = 1_000_000

// NewMemory returns a store of at most maxKeys buckets, or if that is not above
// zero, [DefaultMaxKeys]. Close it when done.
func NewMemory(maxKeys int) *Memory {
	// Counting from the start keeps steps of the wall clock out.
	start := time.Now()
	epoch := start.UnixMicro()
	return newMemory(maxKeys, func() int64 { return epoch + time.Since(start).Microseconds() })
}

func newMemory(maxKeys int, now func() int64) *Memory {
	ctx, stop := context.WithCancel(context.Background())
	m := &Memory{seed: maphash.MakeSeed(), now: now, stop: stop}
	m.SetMaxKeys(maxKeys)
	go m.sweepUntil(ctx.Done())
	return m
}

// Close stops the goroutine that frees expired buckets.
func (m *Memory) Close() { m.stop() }

// Len returns the number of buckets held.
func (m *Memory) Len() int { return int(m.held.Load()) }

// Apply implements [Store]. It fails only if [Validate] does.
func (m *Memory) Apply(_ context.Context, ops []Op, results []Result) error {
	if err := Validate(ops, results); err != nil {
		clear(results)
		return err
	}
	var room [8]fingerprint
	prints, locked := m.lock(ops, room[:0])
	now := m.now()

	admitted := true
	for i := 0; i < len(ops) && len(ops) > 1 && admitted; i++ {
		admitted = !m.wouldRefuse(&ops[i], prints[i], now)
	}
	added := 0
	for i := range ops {
		op, shard := &ops[i], m.shard(prints[i])
		if op.Kind.OnPermits() {
			results[i] = shard.applyToPermits(op, now, admitted)
			continue
		}
		if op.Limit.HasLedger() {
			result, more := m.applyToLedger(op, prints[i], now, admitted)
			results[i], added = result, added+more
			continue
		}
		found := shard.buckets.find(prints[i])
		bucket, verdict := op.Step(found.state(), now, admitted)
		if bucket != found.state() {
			added += shard.keep(prints[i], found, op, bucket, decidedHere)
		}
		results[i] = op.Result(verdict, bucket, now)
	}
	m.unlock(locked)
	m.addHeld(added)
	return nil
}

// wouldRefuse reports whether op would refuse its request, and changes nothing.
func (m *Memory) wouldRefuse(op *Op, f fingerprint, now int64) bool {
	if op.Kind > CheckBan || op.Limit.HasLedger() { // only for buckets does it pay to skip the result
		return m.rehearse(op, f, now).Refuses(op)
	}
	_, verdict := op.Step(m.shard(f).buckets.find(f).state(), now, false)
	return verdict.Refused() && !op.DryRun
}

// rehearse answers op as if its request were refused, and changes nothing: it
// starts no ban.
func (m *Memory) rehearse(op *Op, f fingerprint, now int64) Result {
	shard := m.shard(f)
	switch op.Kind {
	case Acquire:
		return shard.applyToPermits(op, now, false)
	case Take, Check, CheckBan:
		harmless := *op
		harmless.Ban = 0
		if op.Limit.HasLedger() {
			_, result, _ := shard.stepLedger(&harmless, f, now, m.ledgerSkew(now), false)
			return result
		}
		bucket, verdict := harmless.Step(shard.buckets.find(f).state(), now, false)
		return op.Result(verdict, bucket, now)
	default:
		return Result{Verdict: Withheld}
	}
}

// state returns e's bucket, which for a nil entry is a full one.
func (e *entry) state() Bucket {
	if e == nil {
		return Bucket{}
	}
	return e.bucket
}

// keep stores b in place of found, which may be nil, and returns the change in
// buckets held. A full bucket is not stored.
func (s *shard) keep(f fingerprint, found *entry, op *Op, b Bucket, from origin) (added int) {
	if b.Used == 0 && b.BanFor == 0 {
		return s.drop(f)
	}
	if found == nil {
		found, added = s.buckets.insert(f), 1
	}
	if added == 0 && b.Used == found.bucket.Used && b.At == found.bucket.At {
		// Only the ban has changed, and op's limit may not be the one that the bucket refills by.
		found.expires = max(found.expires, b.At+b.BanFor)
	} else {
		found.expires, found.share = op.expiry(b), shareOf(b.Used, op.Limit)
	}
	found.bucket, found.origin = b, from
	return added
}

// drop removes f's entry if there is one, and returns the change in buckets held.
func (s *shard) drop(f fingerprint) (added int) {
	if s.buckets.remove(f) {
		return -1
	}
	return 0
}

// fingerprint returns what stands for key in the table. One bit of the hash is
// always set, so that it is never freeHash.
func (m *Memory) fingerprint(key *Key) fingerprint {
	zone := maphash.String(m.seed, key.Zone)
	return fingerprint{
		hash:  zone ^ maphash.Bytes(m.seed, key.ID[:]) | shardCount,
		check: binary.LittleEndian.Uint32(key.ID[:]),
		zone:  uint8(zone),
	}
}

// shard returns f's shard. It uses the hash's low bits, and a table its high ones.
func (m *Memory) shard(f fingerprint) *shard { return &m.shards[f.hash%shardCount] }

// lock appends the fingerprints of ops to prints, and locks their shards, in
// ascending order so that two requests cannot deadlock.
func (m *Memory) lock(ops []Op, prints []fingerprint) ([]fingerprint, shardSet) {
	var set shardSet
	for i := range ops {
		f := m.fingerprint(&ops[i].Key)
		prints = append(prints, f)
		set |= 1 << (f.hash % shardCount)
	}
	for rest := uint64(set); rest != 0; rest &= rest - 1 {
		m.shards[bits.TrailingZeros64(rest)].mu.Lock()
	}
	return prints, set
}

func (m *Memory) unlock(set shardSet) {
	for rest := uint64(set); rest != 0; rest &= rest - 1 {
		m.shards[bits.TrailingZeros64(rest)].mu.Unlock()
	}
}

var _ Store = (*Memory)(nil)
