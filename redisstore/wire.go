package redisstore

import (
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// scriptSource describes the layouts that this file writes and reads.
//
//go:embed script.lua
var scriptSource string

const (
	clockSize  = 8
	answerSize = 25
	slotOpPad  = 16
)

var errGarbled = errors.New("the reply is not one that the script gives")

// A redisKey is a bucket's key in Redis, or that of its slots.
type redisKey struct {
	tokenbucket.Key
	slots bool
}

func keyOf(op *tokenbucket.Op) redisKey { return redisKey{op.Key, op.Kind.OnSlots()} }

// appendTo makes the ID the hash tag, so that zones with equal keys share a cluster slot.
func (k *redisKey) appendTo(b []byte, prefix string) []byte {
	b = append(append(append(b, prefix...), k.Zone...), ":{"...)
	b, _ = k.ID.AppendText(b) // never fails
	b = append(b, '}')
	if k.slots {
		b = append(b, ":slots"...)
	}
	return b
}

func appendFloats(b []byte, values ...float64) []byte {
	for _, v := range values {
		b = binary.LittleEndian.AppendUint64(b, math.Float64bits(v))
	}
	return b
}

func appendUint16(b []byte, n int) []byte { return append(b, byte(n), byte(n>>8)) }

// appendOp takes the key's index as Lua counts, from 1.
func appendOp(b []byte, op *tokenbucket.Op, keyIndex int) []byte {
	var dryRun byte
	if op.DryRun {
		dryRun = 1
	}
	b = appendUint16(append(b, byte(op.Kind), dryRun), keyIndex)
	if op.Kind.OnSlots() {
		b = appendFloats(b, float64(op.Slots), float64(tokenbucket.Lease.Microseconds()))
		return append(fmt.Appendf(b, "%016x", op.Holder), make([]byte, slotOpPad)...)
	}
	limit := op.Limit
	return appendFloats(b, op.Cost, float64(limit.Burst()), float64(limit.Count()), limit.PeriodMicros(),
		op.Slack(), float64(op.Ban.Microseconds()))
}

// readReply fills in the results of the calls that a script run carried.
func readReply(reply string, calls []*call) error {
	if len(reply) != clockSize+answerSize*countOps(calls) {
		return errGarbled
	}
	r := replyReader{rest: reply}
	now := int64(r.number())
	for _, c := range calls {
		for i := range c.ops {
			verdict := r.verdict()
			bucket := tokenbucket.Bucket{Used: r.number(), At: int64(r.number()), BanFor: int64(r.number())}
			switch op := &c.ops[i]; {
			case r.garbled:
				return errGarbled
			case op.Kind.OnSlots():
				c.results[i] = tokenbucket.Result{Verdict: verdict, Used: bucket.Used}
			default:
				c.results[i] = op.Result(verdict, bucket, now)
			}
		}
	}
	return nil
}

// A replyReader notes any value that the arithmetic could not safely take.
type replyReader struct {
	rest    string
	garbled bool
}

func (r *replyReader) verdict() tokenbucket.Verdict {
	v := tokenbucket.Verdict(r.rest[0])
	r.rest = r.rest[1:]
	r.garbled = r.garbled || v < tokenbucket.Granted || v > tokenbucket.TooCostly
	return v
}

func (r *replyReader) number() float64 {
	n := math.Float64frombits(binary.LittleEndian.Uint64([]byte(r.rest[:8])))
	r.rest = r.rest[8:]
	r.garbled = r.garbled || math.IsNaN(n) || n < 0 || n >= 1<<53
	return n
}
