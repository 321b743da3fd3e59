package redisstore

import (
	"errors"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// This file reads the script's reply. script.lua and step.lua describe it.

const clockSize, storedSize, fullAnswerSize = 8, 17, 28

// The first byte of an answer says which form it has.
const (
	fullAnswer  = 0
	usualBucket = 1 // the stored value, which starts with its version
	usualLedger = 2
)

var (
	errGarbled = errors.New("the reply is not one that the script gives")
	errExpired = errors.New("the script came to run after its deadline")
)

// readResults fills in the results of the calls that a script run carried, and
// returns the script's clock, in microseconds. With errExpired, it returns only that.
func readResults(reply string, calls []*call) (clock int64, err error) {
	if len(reply) < clockSize {
		return 0, errGarbled
	}
	now, reply, valid := readClock(reply)
	if !valid {
		return 0, errGarbled
	} else if reply == "" {
		return int64(now), errExpired
	}
	for len(calls) > 0 {
		same := calls[:1+calls[0].repeats]
		for i := range same[0].ops {
			reply, valid = readOp(reply, same, i, int64(now))
			if !valid {
				return 0, errGarbled
			}
		}
		calls = calls[len(same):]
	}
	if reply != "" {
		return 0, errGarbled
	}
	return int64(now), nil
}

// readClock returns the clock of a reply that is long enough to have one, and the reply's answers.
func readClock(reply string) (now float64, answers string, ok bool) {
	if len(reply) == storedSize { // a lone take's answer, which ends in the clock
		now, ok = readNumber(reply[storedSize-clockSize:])
		return now, reply, ok
	}
	now, ok = readNumber(reply)
	return now, reply[clockSize:], ok
}

// readOp fills in result i of calls that are the same, and returns the rest of the reply.
func readOp(reply string, same []*call, i int, now int64) (rest string, ok bool) {
	a, rest, ok := readAnswer(reply, len(same))
	op := &same[0].ops[i]
	if !ok || a.taken > len(same) || reply[0] == usualLedger && !hasLedger(op) {
		return "", false
	}
	if hasLedger(op) {
		var ledger tokenbucket.Ledger
		ledger, rest, ok = readLedger(rest, op.Limit, now)
		a.fillLedgerResults(same, i, ledger, now)
		return rest, ok
	}
	for turn, c := range same {
		c.results[i] = a.result(&c.ops[i], turn, now)
	}
	return rest, true
}

// An answer is the script's word on one op.
type answer struct {
	verdict tokenbucket.Verdict
	taken   int
	bucket  tokenbucket.Bucket
}

// readAnswer reads the answer to an op that came so many times, and returns the rest of
// the reply. It refuses any value that the arithmetic could not safely take.
func readAnswer(reply string, times int) (a answer, rest string, ok bool) {
	var numbers string
	switch {
	case len(reply) >= storedSize && reply[0] == usualBucket:
		a.verdict, a.taken = tokenbucket.Granted, times
		numbers, rest = reply[1:storedSize], reply[storedSize:]
	case len(reply) > 0 && reply[0] == usualLedger:
		return answer{verdict: tokenbucket.Granted, taken: times}, reply[1:], true
	case len(reply) >= fullAnswerSize && reply[0] == fullAnswer:
		a.verdict, a.taken = tokenbucket.Verdict(reply[1]), int(reply[2])|int(reply[3])<<8
		numbers, rest = reply[4:fullAnswerSize], reply[fullAnswerSize:]
	}
	var state [3]float64
	for i := range len(numbers) / 8 {
		state[i], ok = readNumber(numbers[8*i:])
		if !ok {
			return a, "", false
		}
	}
	a.bucket = tokenbucket.Bucket{Used: state[0], At: int64(state[1]), BanFor: int64(state[2])}
	return a, rest, a.verdict >= tokenbucket.Granted && a.verdict <= tokenbucket.TooCostly
}

func readNumber(reply string) (n float64, ok bool) {
	n = readFloat(reply)
	return n, n >= 0 && n < 1<<53
}

// result returns the result of one of several identical ops. turn is its place among them, from 0.
func (a *answer) result(op *tokenbucket.Op, turn int, now int64) tokenbucket.Result {
	switch {
	case op.Kind.OnPermits():
		return tokenbucket.Result{Verdict: a.verdict, Used: a.bucket.Used}
	case turn < a.taken:
		later := float64(a.taken-1-turn) * op.Cost
		return op.Result(tokenbucket.Granted, tokenbucket.Bucket{Used: max(0, a.bucket.Used-later), At: a.bucket.At}, now)
	default:
		return op.Result(a.verdict, a.bucket, now)
	}
}
