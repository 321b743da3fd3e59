package redisstore

import (
	"encoding/binary"
	"math"
	"slices"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// This file reads ledgers, as ledger.lua stores them.

// readLedger reads the ledger that follows an answer, and returns the rest of the
// reply. It refuses any value that the arithmetic could not safely take.
func readLedger(reply string, limit tokenbucket.Limit, now int64) (l tokenbucket.Ledger, rest string, ok bool) {
	if len(reply) < 2 {
		return l, "", false
	}
	end := 2 + int(binary.LittleEndian.Uint16([]byte(reply[:2])))
	if len(reply) < end {
		return l, "", false
	}
	value, calendar := reply[2:end], limit.Calendar()
	switch {
	case value == "":
		ok = true
	case calendar != nil:
		l, ok = readQuota(value, calendar.At(time.UnixMicro(now)).Number)
	default:
		l.Used, ok = readWindow(value)
	}
	return l, reply[end:], ok
}

func readWindow(value string) (used tokenbucket.Entries, ok bool) {
	size := len(value) / 8
	if size < 3 {
		return nil, false
	}
	number := func(i int) float64 { return readFloat(value[8*i:]) }
	grain, step, latest := number(0), 1, 0.0
	if grain == 0 {
		step = 2
	}
	used = make(tokenbucket.Entries, 0, (size-1)/step)
	for i := 2; i < size; i += step {
		stamp, tokens := number(i-1), number(i)
		if grain != 0 {
			stamp = number(1) + float64(i-2)*grain
		}
		if tokens == 0 {
			continue
		}
		if !(stamp >= latest+1 && stamp < 1<<53 && tokens > 0 && tokens <= tokenbucket.MaxCount) {
			return nil, false
		}
		used, latest = append(used, tokenbucket.Entry{Stamp: int64(stamp), Tokens: tokens}), stamp
	}
	return used, true
}

// readQuota reads a quota's value, whose period is the one nearest to present that
// has the stored byte as its number modulo 256.
func readQuota(value string, present int64) (l tokenbucket.Ledger, ok bool) {
	if len(value) != 17 && len(value) != 33 {
		return l, false
	}
	newer := present + int64(int8(value[0]-byte(present)))
	l.Used, ok = readPeriods(value[1:17], newer, 0)
	if ok && len(value) > 17 {
		l.Extra, ok = readPeriods(value[17:], newer, -tokenbucket.MaxCount)
	}
	return l, ok
}

// readPeriods reads the tokens of the period newer and of the one before. It refuses any below least.
func readPeriods(value string, newer int64, least float64) (es tokenbucket.Entries, ok bool) {
	for _, e := range []tokenbucket.Entry{{Stamp: newer - 1, Tokens: readFloat(value[8:])}, {Stamp: newer, Tokens: readFloat(value)}} {
		if !(e.Tokens >= least && e.Tokens <= tokenbucket.MaxCount) {
			return nil, false
		}
		if e.Tokens != 0 {
			es = append(es, e)
		}
	}
	return es, true
}

func readFloat(reply string) float64 {
	return math.Float64frombits(binary.LittleEndian.Uint64([]byte(reply[:8])))
}

// fillLedgerResults gives op i of calls that are the same its result and its ledger.
func (a *answer) fillLedgerResults(same []*call, i int, l tokenbucket.Ledger, now int64) {
	op := &same[0].ops[i]
	result := op.LedgerResult(tokenbucket.LedgerStep{Verdict: a.verdict, Bucket: a.bucket, Ledger: l}, now)
	for turn, c := range slices.Backward(same) {
		switch {
		case turn == a.taken-1 && a.taken < len(same):
			result = op.LedgerResult(tokenbucket.LedgerStep{Verdict: tokenbucket.Granted, Ledger: l}, now)
		case turn < a.taken-1:
			result = result.Undone(op)
			result.Verdict = tokenbucket.Granted
		}
		c.results[i] = result
		c.setLedger(i, l)
	}
}
