package limiter

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/testbed"
	tb "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

func TestAResetVoidsWhatCouldNotBeSentAheadOfIt(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("10/d"), Ban: time.Hour}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		n.set(down)
		admitted(t, z, 11)
		n.on(tb.Repay, turnAway)
		n.set(fair)
		_, err := z.Reset(z.ID(alice), tb.Limit{})
		testbed.Check(t, err)
		n.off(tb.Repay)
		time.Sleep(time.Second)
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromRedis, 9)
	})
}

// viewOf returns the entries of alice's window, as the instance sees them.
func viewOf(z *Zone) tb.Entries {
	return z.limiter.buckets.Ledger(new(z.opFor(z.ID(alice), Terms{}))).Used
}

func TestAWindowNoLongerThanTheTimeoutHoldsWhileRedisIsFrozen(t *testing.T) {
	script(t, Policy{Name: "a", Limit: window(2, simTimeout)}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		n.set(frozen)
		var got atomic.Int64
		var clients sync.WaitGroup
		for range 10 {
			clients.Go(func() { got.Add(int64(admitted(t, z, 1))) })
		}
		clients.Wait()
		if got.Load() != 2 {
			t.Errorf("%d admitted", got.Load())
		}
	})
}

// The view dates a lost take up to a timeout later than Redis. Once Redis has dropped
// that take, a floor that still counted it would have the next one repaid twice.
func TestDoubtThatWasRepaidStaysOutOfLaterFloorsUntilTheViewIsReplaced(t *testing.T) {
	for _, firstRepayment := range []string{"in flight", "answered late", "answered"} {
		script(t, Policy{Name: "a", Limit: window(5, time.Minute)}, func(t *testing.T, s *server, n *scripted, z *Zone) {
			n.on(tb.Take, func(c *simCall) {
				s.run(c.ops)
				time.AfterFunc(simTimeout/2, func() { c.report(tb.Unknown, nil, errLost) })
			})
			hold := n.stallNext
			if firstRepayment == "answered late" {
				hold = n.delayNext
			}
			answer := hold(tb.Repay)
			admitted(t, z, 1)
			time.Sleep(time.Minute - simTimeout*3/4)
			admitted(t, z, 1) // Redis drops the first meanwhile
			if firstRepayment == "in flight" {
				defer answer()
			} else {
				answer()
			}
			if state, err := z.Inspect(z.ID(alice), tb.Limit{}); err != nil || state.Used != 1 {
				t.Errorf("%s: %+v, %v", firstRepayment, state, err)
			}
		})
	}
}

func TestAReportThatFollowsALostTakeStillReplacesTheView(t *testing.T) {
	policy := Policy{Name: "a", Limit: limit("3/d"), Ban: time.Hour}
	script(t, policy, func(t *testing.T, s *server, n *scripted, z *Zone) {
		admitted(t, newZone(t, open(t, newNetwork(s, 1)), policy), 4)
		n.loseNext(func() { expect(t, z.Allow(t.Context(), alice), Banned, FromRedis, 0) })
		admitted(t, z, 1)
		n.set(down)
		if got := admitted(t, z, 1); got != 0 {
			t.Error("the ban is forgotten")
		}
	})
}

func TestATakeThatIsJudgedAgainKeepsRedissDate(t *testing.T) {
	script(t, Policy{Name: "a", Limit: window(2, time.Minute)}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		n.on(tb.Repay, turnAway)
		n.set(down)
		admitted(t, z, 1)
		want := append(viewOf(z), tb.Entry{Stamp: time.Now().Add(simLatency).UnixMicro(), Tokens: 1})
		n.set(slowAnswer)
		time.AfterFunc(simTimeout/2, func() { n.set(fair) })
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromRedis, 0)
		if got := viewOf(z); !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

// The report can come between the fallback's decision and the start of the lease.
func TestALateReportOnAPermitWithNoLeaseYetOwesNothing(t *testing.T) {
	simulate(t, func(t *testing.T, _ *server, _ *network, l *Limiter) {
		q := question{zone: newZone(t, l, Policy{Name: "a", MaxConcurrent: 1}), op: tb.Op{Kind: tb.Acquire}, overdue: true, abandoned: true}
		ex := &exchange{outbox: l.outbox, questions: []question{q}}
		ex.Receive(0, tb.Report{Fate: tb.Answered, Result: tb.Result{Verdict: tb.Granted}})
		if stats := l.Stats(); stats.Outbox != 0 {
			t.Errorf("got %+v", stats)
		}
	})
}

func TestLiftingABanIsTriedAgainOnceARound(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("1/d"), Ban: time.Hour, Fallback: FallbackDeny}, func(t *testing.T, s *server, n *scripted, z *Zone) {
		admitted(t, z, 1)
		startBan := n.delayNext(tb.Take)
		expect(t, z.Allow(t.Context(), alice), Unavailable, FromFallback, 0)
		var tries atomic.Int64
		n.on(tb.Ban, func(c *simCall) {
			if tries.Add(1) == 5 {
				n.off(tb.Ban)
			}
			turnAway(c)
		})
		startBan()
		time.Sleep(2*roundEvery + roundEvery/2)
		if tries.Load() != 3 || s.state(z, alice).BanLeft == 0 {
			t.Errorf("after two rounds and %d tries: %+v", tries.Load(), s.state(z, alice))
		}
		time.Sleep(time.Second)
		if state := s.state(z, alice); state.BanLeft != 0 || z.limiter.Stats().Outbox != 0 {
			t.Errorf("in the end: %+v, and %+v", state, z.limiter.Stats())
		}
	})
}

func TestARefusedRequestLeavesNoDoubt(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("10/d")}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		deny := newZone(t, z.limiter, Policy{Name: "deny", Limit: limit("10/d"), Fallback: FallbackDeny})
		admitted(t, z, 3)
		n.on(tb.Take, func(c *simCall) { c.report(tb.Unknown, nil, errLost) })
		expect(t, decide(t, z, deny)[0], NoObjection, FromFallback, 7)
		if stats := z.limiter.Stats(); stats.Outbox != 0 {
			t.Errorf("got %+v", stats)
		}
	})
}
