package limiter

import (
	"sync/atomic"
	"testing"
	"time"

	tb "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// These tests are about refusals that Redis gives while it is due to get something back.

func TestAClientIsNotRefusedForARefundThatWasNotSent(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("1/d")}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		n.on(tb.Repay, turnAway)
		r, _ := begin(t.Context(), z)
		r.SetCost(z, 0)
		r.Finish()
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromFallback, 0)
	})
}

func TestAClientIsNotRefusedForAReleaseThatIsOverdue(t *testing.T) {
	script(t, Policy{Name: "a", MaxConcurrent: 1}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		n.delayNext(tb.Release)
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromRedis, 0)
		if d := z.Allow(t.Context(), alice); !d.OK {
			t.Errorf("got %+v", d)
		}
	})
}

func TestRedisDecidesARequestThatOvertakesTheLastOnesRelease(t *testing.T) {
	script(t, Policy{Name: "a", MaxConcurrent: 1}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		release := n.stallNext(tb.Release)
		defer release()
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromRedis, 0)
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromRedis, 0)
	})
}

func TestARefusalStandsIfWhatCausedItFellDueOnlyAfterItWasSent(t *testing.T) {
	for _, c := range []struct {
		policy      Policy
		asks, gives tb.Kind
		want        Reason
	}{
		{Policy{Name: "a", MaxConcurrent: 2}, tb.CheckBan, tb.Release, NoPermit},
		{Policy{Name: "a", Limit: limit("2/d")}, tb.Take, tb.Repay, TooEarly},
	} {
		script(t, c.policy, func(t *testing.T, s *server, n *scripted, z *Zone) {
			first, _ := begin(t.Context(), z)
			elsewhere, _ := begin(t.Context(), newZone(t, open(t, newNetwork(s, 1)), c.policy))
			defer elsewhere.Finish()

			// The next request is sent while the first still waits for Redis to take back what it had.
			answer, giveBack := n.stallNext(c.asks), n.stallNext(c.gives)
			defer giveBack()
			decided := make(chan Decision)
			time.AfterFunc(simTimeout/2, func() { decided <- z.Allow(t.Context(), alice) })
			first.SetCost(z, 0)
			first.Finish()
			answer()
			expect(t, <-decided, c.want, FromRedis, 0)
		})
	}
}

func TestAClientIsNotRefusedForARefundThatIsOverdue(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("1/d")}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		refund := n.delayNext(tb.Repay)
		defer refund()
		r, _ := begin(t.Context(), z)
		r.SetCost(z, 0)
		r.Finish()
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromFallback, 0)
	})
}

func TestAClientIsNotRefusedForATakeThatRedisGrantedLate(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("1/d"), Fallback: FallbackDeny}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		grant := n.delayNext(tb.Take)
		expect(t, z.Allow(t.Context(), alice), Unavailable, FromFallback, 0)
		answer := n.stallNext(tb.Take)
		time.AfterFunc(simTimeout/2, func() {
			grant()
			answer()
		})
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromFallback, 0)
	})
}

func TestASlowReleaseIsRepeatedOnlyOnce(t *testing.T) {
	script(t, Policy{Name: "a", MaxConcurrent: 9}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		var requests []Request
		for range 4 {
			r, _ := begin(t.Context(), z)
			requests = append(requests, r)
		}
		var releases atomic.Int64
		n.on(tb.Release, func(c *simCall) {
			releases.Add(int64(len(c.ops)))
			time.AfterFunc(simTimeout*3/2, func() { n.answer(c) })
		})
		for _, r := range requests {
			r.Finish() // it carries the last one's repeat, which is then slow too
		}
		time.Sleep(time.Second)
		if releases.Load() != 8 {
			t.Errorf("4 permits took %d releases", releases.Load())
		}
	})
}

func TestASlowReleaseLeavesAnEarlierOneLate(t *testing.T) {
	script(t, Policy{Name: "a", MaxConcurrent: 2}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		first, _ := begin(t.Context(), z)
		second, _ := begin(t.Context(), z)
		n.on(tb.Release, turnAway)
		first.Finish()

		answer := n.stallNext(tb.CheckBan)
		decided := make(chan Decision)
		go func() { decided <- z.Allow(t.Context(), alice) }()
		time.Sleep(time.Millisecond)
		release := n.stallNext(tb.Release) // it carries the first's too
		defer release()
		second.Finish()
		answer()
		if d := <-decided; !d.OK {
			t.Errorf("got %+v", d)
		}
	})
}

func TestAPermitThatIsGrantedAfterItsReleaseRefusesNobodyAndIsFreed(t *testing.T) {
	script(t, Policy{Name: "a", MaxConcurrent: 1}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		grant := n.delayNext(tb.CheckBan) // which comes before the Acquire
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromFallback, 0)
		time.Sleep(time.Second)

		n.on(tb.Release, func(c *simCall) { time.AfterFunc(simTimeout/2, func() { n.answer(c) }) })
		grant()
		time.Sleep(time.Millisecond)
		if d := z.Allow(t.Context(), alice); !d.OK {
			t.Errorf("got %+v", d)
		}
		time.Sleep(time.Second)
		if state, err := z.Inspect(z.ID(alice), tb.Limit{}); err != nil || state.InFlight != 0 {
			t.Errorf("got %+v, %v", state, err)
		}
	})
}

func TestAConfirmedReleaseIsNotLateWhenItsRepeatFails(t *testing.T) {
	policy := Policy{Name: "a", MaxConcurrent: 1}
	for _, repeat := range []string{"turned away", "overdue"} {
		script(t, policy, func(t *testing.T, s *server, n *scripted, z *Zone) {
			confirm := n.stallNext(tb.Release)
			admitted(t, z, 1)
			if repeat == "overdue" {
				defer n.delayNext(tb.Release)()
			} else {
				n.on(tb.Release, turnAway)
				defer n.off(tb.Release)
			}
			confirm()
			elsewhere, _ := begin(t.Context(), newZone(t, open(t, newNetwork(s, 1)), policy))
			defer elsewhere.Finish()
			expect(t, z.Allow(t.Context(), alice), NoPermit, FromRedis, 0)
		})
	}
}

// Two stores, as after a reload, can report a renewal and a release in any order.
func TestAConfirmedReleaseIsLateAgainOnlyIfARenewalMayHaveRunAfterIt(t *testing.T) {
	policy := Policy{Name: "a", MaxConcurrent: 1}
	for _, renewal := range []string{"reported last", "reported first", "not sent"} {
		script(t, policy, func(t *testing.T, s *server, n *scripted, z *Zone) {
			calls := make(chan *simCall, 2)
			n.on(tb.Hold, func(c *simCall) { calls <- c })
			n.on(tb.Release, func(c *simCall) { calls <- c })
			r, _ := begin(t.Context(), z)
			time.Sleep(renewEvery + time.Second)
			r.Finish()
			n.on(tb.Release, turnAway)
			defer n.off(tb.Release)

			hold, release := <-calls, <-calls
			reason, source := NoObjection, FromFallback
			switch renewal {
			case "reported last":
				n.answer(release)
				n.answer(hold)
			case "reported first":
				results, ledgers := s.runWithLedgers(release.ops)
				n.answer(hold)
				release.ledgers = ledgers
				release.report(tb.Answered, results, nil)
			case "not sent":
				n.answer(release)
				turnAway(hold)
				elsewhere, _ := begin(t.Context(), newZone(t, open(t, newNetwork(s, 1)), policy))
				defer elsewhere.Finish()
				reason, source = NoPermit, FromRedis
			}
			time.Sleep(time.Second)
			expect(t, z.Allow(t.Context(), alice), reason, source, 0)
		})
	}
}
