package redisstore

import (
	"math"
	"testing"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

func FuzzReadReply(f *testing.F) {
	reply := func(now float64, verdict tokenbucket.Verdict, used, at, ban float64) []byte {
		return appendFloats(append(appendFloats(nil, now), 0, byte(verdict), 0, 0), used, at, ban)
	}
	const now = 1.79e15
	for _, seed := range [][]byte{
		nil, []byte("OK"), appendFloats(append(appendFloats(nil, now), 1), 1, now), reply(now, tokenbucket.Granted, 1, now, 0), reply(now, tokenbucket.TooEarly, 1e15, now, 0),
		reply(now, tokenbucket.Banned, 0, 9e15, 9e15), reply(0, tokenbucket.TooEarly, 10, 9e15, 0), reply(now, tokenbucket.TooEarly, 0, now, 0),
		reply(now, 0, 1, now, 0), reply(now, 99, 1, now, 0), reply(math.NaN(), tokenbucket.Granted, 1, now, 0),
		reply(now, tokenbucket.TooEarly, math.Inf(1), now, 0), reply(now, tokenbucket.Crowded, -1, now, 0),
	} {
		f.Add(seed)
	}
	limit, _ := tokenbucket.NewLimit(10, time.Hour, 10)
	f.Fuzz(func(t *testing.T, reply []byte) {
		var c call
		c.add(&tokenbucket.Op{Limit: limit, Cost: 1}, 0)
		if readReply(string(reply), []*call{&c}) != nil {
			return
		}
		got := c.results[0]
		if got.Verdict.String() == "unanswered" || math.IsNaN(got.Used) || got.Used < 0 || got.Used > 20 || got.Wait < 0 || got.BanLeft < 0 {
			t.Errorf("%x reads as %+v", reply, got)
		}
	})
}
