package limiter

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	tb "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// These tests are about ops that are in flight when a connection breaks.

func lose(c *simCall) { c.report(tb.Unknown, nil, errLost) }

// onTwoNodes splits a call of two ops, as a Cluster does.
func onTwoNodes(c *simCall) (first, second *simCall) {
	first, second = newSimCall(c.receiver, 0), newSimCall(c.receiver, 1)
	first.ops, second.ops = c.ops[:1], c.ops[1:]
	return first, second
}

func TestALostTakeIsChargedOnceThoughAReportComesBeforeTheFallback(t *testing.T) {
	for _, p := range []Policy{
		{Name: "a", Limit: limit("3/d")}, {Name: "a", Limit: window(3, time.Hour)},
		{Name: "a", Limit: quota("3/day")}, {Name: "a", Limit: quota("3/day"), Fallback: FallbackAllow},
	} {
		script(t, p, func(t *testing.T, s *server, n *scripted, z *Zone) {
			n.loseNext(func() { expect(t, z.Allow(t.Context(), alice), NoObjection, FromRedis, 1) })
			d := z.Allow(t.Context(), alice)
			time.Sleep(time.Second)
			if limited := d.Limit != (tb.Limit{}); !d.OK || d.Source != FromFallback || limited == (p.Fallback == FallbackAllow) {
				t.Errorf("%v: got %+v", p.Limit, d)
			}
			if used := s.used(z, alice); used != 2 || z.limiter.Stats().Outbox != 0 {
				t.Errorf("%v: %d used, and %+v", p.Limit, used, z.limiter.Stats())
			}
		})
	}
}

func TestALostTakeIsChargedOnceInEachOfARequestsZones(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("3/d")}, func(t *testing.T, s *server, n *scripted, z *Zone) {
		other := newZone(t, z.limiter, Policy{Name: "b", Limit: window(3, time.Hour)})
		n.loseNext(func() { expect(t, decide(t, z, other)[1], NoObjection, FromRedis, 1) })
		expect(t, decide(t, z, other)[1], NoObjection, FromFallback, 2)
		time.Sleep(time.Second)
		if a, b := s.used(z, alice), s.used(other, alice); a != 2 || b != 2 {
			t.Errorf("%d and %d used", a, b)
		}
	})
}

func TestALostTakeIsChargedOnceWhicheverNodeReportsLast(t *testing.T) {
	for order, report := range map[string]func(n *scripted, lost, other *simCall){
		"answered, lost":          func(n *scripted, lost, other *simCall) { n.answer(other); lose(lost) },
		"lost, answered":          func(n *scripted, lost, other *simCall) { lose(lost); n.answer(other) },
		"overdue, answered, lost": func(n *scripted, lost, other *simCall) { lost.overdue(); n.answer(other); lose(lost) },
	} {
		script(t, Policy{Name: "a", Limit: limit("3/d")}, func(t *testing.T, s *server, n *scripted, z *Zone) {
			n.on(tb.Take, func(c *simCall) {
				n.off(tb.Take)
				lost, other := onTwoNodes(c)
				s.run(lost.ops)
				report(n, lost, other)
				admitted(t, z, 1) // before the first request's goroutine can go on
			})
			decide(t, z, newZone(t, z.limiter, Policy{Name: "b", Limit: limit("9/d")}))
			time.Sleep(time.Second)
			if used := s.used(z, alice); used != 2 {
				t.Errorf("%s: %d used", order, used)
			}
		})
	}
}

func TestALostRequestThatIsRefusedKeepsNoPermitFromTheNext(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("9/d"), MaxConcurrent: 1}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		deny := newZone(t, z.limiter, Policy{Name: "b", Limit: limit("9/d"), Fallback: FallbackDeny})
		n.loseNext(func() {
			n.on(tb.Take, lose)
			expect(t, z.Allow(t.Context(), alice), NoObjection, FromFallback, 8)
		})
		expect(t, decide(t, z, deny)[1], Unavailable, FromFallback, 0)
	})
}

// Three requests are on a connection that breaks. Another limit refuses all but one, or all.
func TestRequestsThatAreLostTogetherAndRefusedStartNoBan(t *testing.T) {
	for name, c := range map[string]struct {
		other Policy
		used  int
	}{
		"a tighter zone": {Policy{Name: "b", Limit: limit("1/d")}, 1},
		"one permit":     {Policy{Name: "b", MaxConcurrent: 1}, 1},
		"fallback deny":  {Policy{Name: "b", Limit: limit("9/d"), Fallback: FallbackDeny}, 0},
	} {
		script(t, Policy{Name: "a", Limit: limit("2/d"), Ban: time.Hour}, func(t *testing.T, s *server, n *scripted, z *Zone) {
			other := newZone(t, z.limiter, c.other)
			inFlight := make(chan *simCall, 3)
			n.on(tb.Take, func(c *simCall) { inFlight <- c })
			for range 3 {
				go func() {
					r, _ := begin(t.Context(), z, other)
					time.Sleep(time.Second)
					r.Finish()
				}()
			}
			synctest.Wait()
			for range 3 {
				lose(<-inFlight)
			}
			time.Sleep(2 * time.Second)
			if state := s.state(z, alice); state.BanLeft > 0 || s.used(z, alice) != c.used {
				t.Errorf("%s: %+v", name, state)
			}
		})
	}
}

// On a Cluster, one node loses a take that it never ran. The other refuses after the drain's next round.
func TestALostTakeIsNotChargedIfAnotherNodeRefusesLater(t *testing.T) {
	spent := Policy{Name: "b", Limit: limit("1/d")}
	for _, l := range []tb.Limit{limit("10/d"), window(10, time.Hour), quota("10/day")} {
		script(t, Policy{Name: "a", Limit: l}, func(t *testing.T, s *server, n *scripted, z *Zone) {
			admitted(t, newZone(t, open(t, newNetwork(s, 1)), spent), 1)
			time.Sleep(roundEvery * 3 / 4)
			n.on(tb.Take, func(c *simCall) {
				lost, slow := onTwoNodes(c)
				lose(lost)
				time.AfterFunc(simTimeout/2, func() { n.answer(slow) })
			})
			expect(t, decide(t, z, newZone(t, z.limiter, spent))[1], TooEarly, FromRedis, 0)
			time.Sleep(time.Second)
			if used := s.used(z, alice); used != 0 {
				t.Errorf("%v: %d used", l, used)
			}
		})
	}
}

func TestACommandWhoseAnswerIsLostSaysSo(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("10/d")}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		n.on(tb.Reset, lose)
		if _, err := z.Reset(z.ID(alice), tb.Limit{}); !errors.Is(err, tb.ErrFateUnknown) {
			t.Errorf("got %v", err)
		}
	})
}
