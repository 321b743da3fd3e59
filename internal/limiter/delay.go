package limiter

import (
	"context"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// reserveDelay returns how long the request must wait for its slowest zone, and
// takes a place among the waiters. If there is none, it refuses the request.
func (r *Request) reserveDelay() (delay time.Duration) {
	for i := range r.ops {
		if r.delayed(i) {
			delay = max(delay, r.results[i].Wait)
		}
	}
	if delay == 0 || r.refused() {
		return 0
	}
	if r.limiter.local.admitWaiter() {
		return delay
	}
	waits := make([]time.Duration, len(r.ops))
	for i := range r.ops {
		if r.delayed(i) {
			waits[i] = r.results[i].Wait
		}
	}
	r.giveBack()
	for i, wait := range waits {
		if wait > 0 {
			r.results[i].Verdict, r.results[i].Wait = tokenbucket.TooEarly, wait
		}
	}
	return 0
}

func (r *Request) delayed(i int) bool {
	return r.results[i].Verdict == tokenbucket.Granted && r.results[i].Wait > 0 && !r.ops[i].DryRun
}

// serveDelay gives no tokens back to a client that hangs up: those behind it
// have their times already, and a newcomer would share one of them.
func (r *Request) serveDelay(ctx context.Context, delay time.Duration) error {
	if delay == 0 {
		return nil
	}
	defer r.limiter.local.dismissWaiter()
	select {
	case <-time.After(delay):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
