package limiter

import (
	"context"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// This file runs ops in this process, and reads ops and their results.

// applyHere runs ops on the buckets in this process. That fails only for an
// invalid op, and this package builds none.
func applyHere(buckets *tokenbucket.Memory, ops []tokenbucket.Op, results []tokenbucket.Result) {
	_ = buckets.Apply(context.Background(), ops, results)
}

// doHere is applyHere for one op.
func doHere(buckets *tokenbucket.Memory, op tokenbucket.Op) tokenbucket.Result {
	var result [1]tokenbucket.Result
	applyHere(buckets, []tokenbucket.Op{op}, result[:])
	return result[0]
}

// isCharge reports whether an op of this kind has a cost, now or later.
func isCharge(kind tokenbucket.Kind) bool {
	return kind == tokenbucket.Take || kind == tokenbucket.Check
}

func isQuota(limit tokenbucket.Limit) bool { return limit.Algorithm() == tokenbucket.CalendarQuota }

// took returns the tokens that op has taken, given its result.
func took(op *tokenbucket.Op, result tokenbucket.Result) float64 {
	if op.Kind == tokenbucket.Take && result.Verdict == tokenbucket.Granted {
		return op.Cost
	}
	return 0
}

// startedBan reports whether op began the ban in its result, which then has all its time left.
func startedBan(op *tokenbucket.Op, result tokenbucket.Result) bool {
	return result.Verdict == tokenbucket.Banned && result.BanLeft == op.Ban.Truncate(time.Microsecond)
}

// stamped returns op with the date that a result has given to its tokens.
func stamped(op *tokenbucket.Op, result tokenbucket.Result) *tokenbucket.Op {
	withDate := *op
	withDate.Stamp = result.Stamp
	return &withDate
}
